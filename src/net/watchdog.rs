//! Noticing a client that is idle, or has stopped reading, at the cost of a few counters a request.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll};
use std::time::Duration;

use hyper::body::SizeHint;
use tokio::time::Instant;

use super::body::{Body, Polled};

/// What is happening on one connection.
#[derive(Default)]
pub struct Activity {
    /// Rises whenever a request arrives, or the client takes a piece of an answer.
    progress: AtomicUsize,
    /// Requests that have not been answered in full.
    open: AtomicUsize,
    /// Answers that are waiting for the client to read.
    unread: AtomicUsize,
    /// Answers that are event streams, and so may never end.
    endless: AtomicUsize,
}

impl Activity {
    /// Call on a request's arrival, and send the answer through what it returns.
    pub fn begin(self: &Arc<Self>) -> Watched {
        self.progress.fetch_add(1, Relaxed);
        self.open.fetch_add(1, Relaxed);
        Watched { activity: self.clone(), body: Body::empty(), unread: false, endless: false }
    }

    pub fn has_only_endless_answers(&self) -> bool {
        let open = self.open.load(Relaxed);
        open > 0 && open == self.endless.load(Relaxed)
    }
}

pub struct Watched {
    activity: Arc<Activity>,
    body: Body,
    unread: bool,
    endless: bool,
}

impl Watched {
    pub fn carrying(mut self, body: Body, endless: bool) -> Watched {
        self.body = body;
        set(&mut self.endless, &self.activity.endless, endless);
        self
    }
}

/// Keeps `count` equal to the number of flags that are set.
fn set(flag: &mut bool, count: &AtomicUsize, to: bool) {
    match (std::mem::replace(flag, to), to) {
        (false, true) => count.fetch_add(1, Relaxed),
        (true, false) => count.fetch_sub(1, Relaxed),
        _ => 0,
    };
}

impl hyper::body::Body for Watched {
    type Data = bytes::Bytes;
    type Error = super::body::BoxError;

    /// hyper asks for the next piece only when the client has made room for it.
    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Polled {
        let this = self.get_mut();
        let polled = Pin::new(&mut this.body).poll_frame(cx);
        let handed_over = matches!(polled, Poll::Ready(Some(_)));
        if handed_over {
            this.activity.progress.fetch_add(1, Relaxed);
        }
        set(&mut this.unread, &this.activity.unread, handed_over);
        polled
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

impl Drop for Watched {
    fn drop(&mut self) {
        set(&mut self.unread, &self.activity.unread, false);
        set(&mut self.endless, &self.activity.endless, false);
        self.activity.progress.fetch_add(1, Relaxed);
        self.activity.open.fetch_sub(1, Relaxed);
    }
}

/// Why a connection should close.
pub enum Silence {
    /// No request for a long time.
    Idle,
    /// No first request, or an answer that is not being read.
    Stalled,
}

impl Activity {
    pub async fn silence(&self, client_timeout: Duration, keep_alive: Duration) -> Silence {
        let (mut seen, mut since) = (self.progress.load(Relaxed), Instant::now());
        loop {
            tokio::time::sleep(client_timeout.min(keep_alive) / 4).await;
            let progress = self.progress.load(Relaxed);
            if progress != seen {
                (seen, since) = (progress, Instant::now());
            } else if progress == 0 || self.unread.load(Relaxed) > 0 {
                if since.elapsed() >= client_timeout {
                    return Silence::Stalled;
                }
            } else if self.open.load(Relaxed) == 0 && since.elapsed() >= keep_alive {
                return Silence::Idle;
            }
        }
    }
}
