//! An HTTP answer held whole in memory.

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, StatusCode, header};

use super::headers::remove_in_order;

#[derive(Clone, Debug, PartialEq)]
pub struct Answer {
    pub status: StatusCode,
    /// End-to-end headers only.
    pub headers: HeaderMap,
    pub body: Bytes,
}

impl Answer {
    pub fn drop_cookies(&mut self) {
        remove_in_order(&mut self.headers, &[header::SET_COOKIE]);
    }

    pub fn replace_body(&mut self, body: Bytes) {
        if let Some(length) = self.headers.get_mut(header::CONTENT_LENGTH) {
            *length = HeaderValue::from(body.len());
        }
        self.body = body;
    }
}
