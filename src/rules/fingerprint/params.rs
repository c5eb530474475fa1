//! The canonical form of a query or a form body.

use std::borrow::Cow;

use percent_encoding::percent_decode;

use super::members::Canonical;

/// Empty when no parameter counts, and `None` when there are too many.
pub fn canonical(text: &[u8], ignored: &[String]) -> Option<Vec<u8>> {
    let mut out = Canonical::for_input(text.len());
    let group = out.begin_group();
    for pair in text.split(|&byte| byte == b'&').filter(|pair| !pair.is_empty()) {
        let mut halves = pair.splitn(2, |&byte| byte == b'=').map(decode);
        let name = halves.next().unwrap_or_default();
        if ignored.iter().any(|ignored| ignored.as_bytes() == &*name) {
            continue;
        }
        let start = out.bytes.len();
        out.text(&name);
        let value = out.bytes.len();
        out.text(&halves.next().unwrap_or_default());
        out.member(start, value)?;
    }
    if !out.bytes.is_empty() {
        out.end_group(group);
    }
    Some(out.bytes)
}

/// To bytes, not to a string: lossy UTF-8 would make different values equal.
fn decode(text: &[u8]) -> Cow<'_, [u8]> {
    if !text.contains(&b'+') {
        return percent_decode(text).into();
    }
    let spaced: Vec<u8> = text.iter().map(|&byte| if byte == b'+' { b' ' } else { byte }).collect();
    percent_decode(&spaced).collect()
}
