//! From a name to a TCP connection. The name is resolved anew each time.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::net::{TcpStream, lookup_host};
use tokio::sync::Semaphore;
use tokio::time::timeout;

/// A look-up cannot be cancelled, and holds one of the threads that large bodies need too.
const MAX_LOOK_UPS: usize = 32;

/// How long an address has to itself before the next is tried beside it (RFC 8305, section 5).
const HEAD_START: Duration = Duration::from_millis(250);

#[derive(Clone, Debug)]
pub struct Connector {
    look_ups: Arc<Semaphore>,
}

impl Connector {
    pub fn new() -> Connector {
        Connector { look_ups: Arc::new(Semaphore::new(MAX_LOOK_UPS)) }
    }

    pub async fn connect(&self, host: &str, port: u16) -> io::Result<TcpStream> {
        let (turn, name) = (self.look_ups.clone().acquire_owned().await, (host.to_owned(), port));
        // A task of its own, so that the turn outlasts a caller who gives up.
        let looked_up = tokio::spawn(async move {
            let _turn = turn;
            lookup_host(name).await
        });
        first_to_accept(looked_up.await??).await
    }
}

async fn first_to_accept(mut addresses: impl Iterator<Item = SocketAddr>) -> io::Result<TcpStream> {
    let mut attempts = FuturesUnordered::new();
    let mut failure = io::Error::other("the name has no address");
    loop {
        attempts.extend(addresses.next().map(TcpStream::connect));
        match timeout(HEAD_START, attempts.next()).await {
            Ok(Some(Ok(stream))) => return Ok(stream),
            Ok(Some(Err(error))) => failure = error,
            Ok(None) => return Err(failure),
            Err(_still_trying) => {}
        }
    }
}

/// Not through the binary, because a test cannot give a name several addresses.
#[cfg(test)]
mod tests {
    use tokio::net::{TcpListener, TcpSocket};

    use super::*;

    fn bound() -> (SocketAddr, TcpSocket) {
        let socket = TcpSocket::new_v4().unwrap();
        socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
        (socket.local_addr().unwrap(), socket)
    }

    #[tokio::test]
    async fn a_silent_or_closed_address_does_not_hide_the_next() {
        let ((silent, socket), (closed, _not_listening)) = (bound(), bound());
        let (_full, mut backlog) = (socket.listen(1).unwrap(), Vec::new());
        while let Ok(queued) = timeout(HEAD_START, TcpStream::connect(silent)).await {
            backlog.push(queued.unwrap());
        }
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let healthy = listener.local_addr().unwrap();

        let connected = first_to_accept([silent, closed, healthy].into_iter());
        let stream = timeout(Duration::from_secs(30), connected).await.unwrap().unwrap();
        assert_eq!(stream.peer_addr().unwrap(), healthy);
        let refused = first_to_accept([closed].into_iter()).await.unwrap_err();
        assert_eq!(refused.kind(), io::ErrorKind::ConnectionRefused);
    }
}
