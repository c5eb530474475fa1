//! From a name to a TCP connection. The name is resolved anew each time.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{BoxFuture, Shared, WeakShared};
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use parking_lot::Mutex;
use tokio::net::{TcpStream, lookup_host};
use tokio::time::timeout;

/// How long an address has to itself before the next is tried beside it (RFC 8305, section 5).
const HEAD_START: Duration = Duration::from_millis(250);

type LookUp = BoxFuture<'static, Result<Vec<SocketAddr>, Arc<io::Error>>>;

#[derive(Clone, Debug)]
pub struct Connector {
    pub host: String,
    port: u16,
    under_way: Arc<Mutex<Option<WeakShared<LookUp>>>>,
}

impl Connector {
    pub fn new(host: &str, port: u16) -> Connector {
        Connector { host: host.into(), port, under_way: Arc::default() }
    }

    pub async fn connect(&self) -> io::Result<TcpStream> {
        first_to_accept(self.look_up().await.map_err(io::Error::other)?.into_iter()).await
    }

    /// Those who dial together share one. A look-up cannot be cancelled, so while DNS hangs, one
    /// for each would take all the threads that large bodies and metrics need too.
    fn look_up(&self) -> Shared<LookUp> {
        let mut under_way = self.under_way.lock();
        under_way.as_ref().and_then(WeakShared::upgrade).unwrap_or_else(|| {
            let name = (self.host.clone(), self.port);
            let look_up = async { Ok(lookup_host(name).await?.collect()) }.boxed().shared();
            *under_way = look_up.downgrade();
            look_up
        })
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

/// Not through the binary, because a test cannot play the system's resolver.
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
    async fn a_look_up_is_shared_while_it_runs_and_not_kept() {
        let connector = Connector::new("localhost", 1);
        let (first, second) = (connector.look_up(), connector.look_up());
        assert!(first.ptr_eq(&second));
        assert!(first.await.unwrap()[0].ip().is_loopback());
        drop(second);
        assert!(connector.look_up().peek().is_none());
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
