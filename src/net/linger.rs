//! Closing a socket so that the client can still read its refusal.
//!
//! Closing with unread input sends a reset, which destroys the answer on its way. Most clients
//! finish their upload before they read, so the rest of it is discarded first.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::time::timeout;

const MAX_LINGER: Duration = Duration::from_secs(30);
const MAX_SILENCE: Duration = Duration::from_secs(2);

/// Lingers when dropped after an orderly shutdown, by which time hyper has freed its buffers.
/// `T` is kept until the socket has closed.
pub struct Lingering<T: Send + Unpin + 'static> {
    open: Option<(TcpStream, T)>,
    shut_down: bool,
}

impl<T: Send + Unpin + 'static> Lingering<T> {
    pub fn new(socket: TcpStream, keep: T) -> Self {
        Lingering { open: Some((socket, keep)), shut_down: false }
    }

    fn socket(&mut self) -> Pin<&mut TcpStream> {
        Pin::new(&mut self.open.as_mut().expect("the socket is only taken on drop").0)
    }
}

impl<T: Send + Unpin + 'static> Drop for Lingering<T> {
    fn drop(&mut self) {
        let Some((socket, keep)) = self.open.take_if(|_| self.shut_down) else { return };
        tokio::spawn(timeout(MAX_LINGER, async move {
            let _keep = keep;
            while let Ok(Ok(())) = timeout(MAX_SILENCE, socket.readable()).await {
                let discarded = socket.try_read(&mut [0; 32 * 1024]);
                match discarded {
                    Ok(1..) => tokio::task::coop::consume_budget().await,
                    Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                    Ok(0) | Err(_) => break,
                }
            }
        }));
    }
}

impl<T: Send + Unpin + 'static> AsyncRead for Lingering<T> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.socket().poll_read(cx, buffer)
    }
}

impl<T: Send + Unpin + 'static> AsyncWrite for Lingering<T> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.socket().poll_write(cx, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.socket().poll_write_vectored(cx, slices)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.socket().poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.shut_down = true;
        self.socket().poll_shutdown(cx)
    }
}
