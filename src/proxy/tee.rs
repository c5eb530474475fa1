//! Copying a body as it streams past, without ever holding it up.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use hyper::body::{Body as _, SizeHint};
use tokio::sync::oneshot;

use super::budget::{Budget, Buffer};
use crate::net::body::{Body, BoxError, Polled};

pub enum Copied {
    Whole(Bytes),
    TooLarge,
    /// The budget had no room for it.
    NoRoom,
}

/// The receiver fails if the body breaks off, or is dropped before its end.
pub fn tee(body: Body, limit: usize, budget: &Arc<Budget>) -> (Body, oneshot::Receiver<Copied>) {
    let (sender, receiver) = oneshot::channel();
    match Buffer::new(budget, &body, limit) {
        Some(buffer) if !body.is_end_stream() => {
            return (Body::stream(Tee { body, copy: Some((buffer, sender)) }), receiver);
        }
        Some(_) => drop(sender.send(Copied::Whole(Bytes::new()))),
        None => drop(sender.send(Copied::TooLarge)),
    }
    (body, receiver)
}

struct Tee {
    body: Body,
    copy: Option<(Buffer, oneshot::Sender<Copied>)>,
}

impl hyper::body::Body for Tee {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Polled {
        let frame = ready!(Pin::new(&mut self.body).poll_frame(cx))
            .transpose()
            .inspect_err(|_| self.copy = None)?;
        if let Some((mut buffer, sender)) = self.copy.take() {
            let chunk =
                frame.as_ref().and_then(|frame| frame.data_ref()).map_or(&[][..], |chunk| chunk);
            match buffer.cost(chunk) {
                None => drop(sender.send(Copied::TooLarge)),
                Some(cost) if !buffer.lease.try_grow(cost) => drop(sender.send(Copied::NoRoom)),
                Some(_) => {
                    buffer.push(chunk);
                    match frame.is_none() || self.body.is_end_stream() {
                        true => drop(sender.send(Copied::Whole(buffer.finish()))),
                        false => self.copy = Some((buffer, sender)),
                    }
                }
            }
        }
        Poll::Ready(frame.map(Ok))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
