//! The TCP back end: socket options, connecting and accepting. [`StreamChannel`] does the rest.

mod connection;
mod socket;
mod tls;
mod tls_config;

use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use mio::net::{TcpListener, TcpStream};
use socket2::{Domain, SockRef, Socket, TcpKeepalive, Type};

use crate::source::forward_source;
use crate::{Channel, Disconnect, Encrypt, Listener, StreamChannel, Transport};
pub(crate) use connection::TcpConnection;

/// The listen backlog is long, because every trainer of a large job dials at once. The kernel
/// lowers it to `somaxconn`.
const BACKLOG: i32 = 4096;

/// Detects a vanished host in about a minute, but only on a connection that has nothing in flight.
const KEEPALIVE: TcpKeepalive = TcpKeepalive::new()
    .with_time(Duration::from_secs(30))
    .with_interval(Duration::from_secs(5))
    .with_retries(6);

/// The errors of `accept` that concern only the new connection. The next connection in the backlog
/// may be sound.
const PER_CONNECTION_ERRORS: [i32; 9] = [
    libc::ECONNABORTED,
    libc::EHOSTDOWN,
    libc::EHOSTUNREACH,
    libc::ENETDOWN,
    libc::ENETUNREACH,
    libc::ENONET,
    libc::ENOPROTOOPT,
    libc::EOPNOTSUPP,
    libc::EPROTO,
];

/// The TCP back end.
#[derive(Debug)]
pub(crate) struct Tcp {
    pub encrypt: Encrypt,
}

impl Transport for Tcp {
    fn name(&self) -> &'static str {
        "tcp"
    }

    fn connect(&self, peer: SocketAddr) -> Result<Box<dyn Channel>, Disconnect> {
        let encrypts = self.requires_encryption(peer.ip()) == Some(true);
        let mut channel = StreamChannel::new(TcpConnection::dialled(dial(peer)?, encrypts)?);
        if !encrypts {
            // The listener can send nothing before a first byte has shown that this is not TLS.
            channel.heartbeat();
        }
        Ok(Box::new(channel))
    }

    fn listen(&self, address: SocketAddr) -> io::Result<Box<dyn Listener>> {
        Ok(Box::new(ListeningSocket::bind(address)?))
    }

    fn requires_encryption(&self, peer: IpAddr) -> Option<bool> {
        self.encrypt.requirement(peer)
    }
}

/// Starts to connect a socket.
pub(crate) fn dial(peer: SocketAddr) -> io::Result<TcpStream> {
    let socket = new_socket(peer)?;
    match socket.connect(&peer.into()) {
        Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => Err(error),
        _ => configure(TcpStream::from_std(socket.into())),
    }
}

/// A socket that will dial `address`, or listen there.
fn new_socket(address: SocketAddr) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
    if address.ip().is_loopback() {
        // Nothing is congested on loopback, where an algorithm that paces its packets, such as BBR,
        // only slows a stream. An open connection would keep its pacing, so choose Reno now. A host
        // that forbids Reno keeps its own choice.
        let _ = socket.set_tcp_congestion(b"reno");
    }
    Ok(socket)
}

fn configure(stream: TcpStream) -> io::Result<TcpStream> {
    stream.set_nodelay(true)?;
    SockRef::from(&stream).set_tcp_keepalive(&KEEPALIVE)?;
    Ok(stream)
}

/// The TCP back end's [`Listener`].
pub(crate) struct ListeningSocket {
    socket: TcpListener,
    address: SocketAddr,
}

impl ListeningSocket {
    pub fn bind(address: SocketAddr) -> io::Result<Self> {
        let socket = new_socket(address)?;
        // A restarted server must get its port back while old connections linger.
        socket.set_reuse_address(true)?;
        socket.bind(&address.into())?;
        socket.listen(BACKLOG)?;
        let socket = TcpListener::from_std(socket.into());
        Ok(Self { address: socket.local_addr()?, socket })
    }

    /// The next connection and its peer's address.
    pub fn accept_socket(&mut self) -> io::Result<Option<(TcpStream, SocketAddr)>> {
        loop {
            match self.socket.accept() {
                Ok((stream, peer)) => return Ok(Some((configure(stream)?, peer))),
                Err(error) => match error.kind() {
                    ErrorKind::WouldBlock => return Ok(None),
                    ErrorKind::Interrupted => {}
                    _ if error
                        .raw_os_error()
                        .is_some_and(|errno| PER_CONNECTION_ERRORS.contains(&errno)) => {}
                    _ => return Err(error),
                },
            }
        }
    }
}

impl Listener for ListeningSocket {
    fn accept(&mut self) -> io::Result<Option<(Box<dyn Channel>, SocketAddr)>> {
        let Some((socket, peer)) = self.accept_socket()? else { return Ok(None) };
        Ok(Some((Box::new(StreamChannel::new(TcpConnection::accepted(socket))), peer)))
    }

    fn address(&self) -> SocketAddr {
        self.address
    }
}

forward_source!(ListeningSocket, |listener, interest| (listener.socket, interest));

#[cfg(test)]
mod tests {
    use std::mem;
    use std::net::Ipv4Addr;

    use super::*;
    use crate::{Message, Pool};

    #[test]
    #[allow(unsafe_code)]
    fn writing_to_a_broken_connection_raises_no_sigpipe() {
        let listener = std::net::TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        let stream = std::net::TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        stream.shutdown(std::net::Shutdown::Write).unwrap();
        let mut channel = StreamChannel::new(TcpStream::from_std(stream));
        // A blocked SIGPIPE stays pending, although the process ignores the signal.
        // SAFETY: zeros are an empty set, and the mask is this thread's alone.
        let mut signals = unsafe {
            let mut signals = mem::zeroed();
            libc::sigaddset(&mut signals, libc::SIGPIPE);
            libc::pthread_sigmask(libc::SIG_BLOCK, &signals, std::ptr::null_mut());
            signals
        };

        let two_slices = vec![Pool::new().copy(&[0u8; 1000]).unwrap()];
        channel.send(Message::new(Vec::new(), two_slices)).unwrap();
        let failure = channel.flush().unwrap_err();
        assert!(matches!(failure, Disconnect::Io(error) if error.kind() == ErrorKind::BrokenPipe));
        // SAFETY: the set is ours to write.
        let is_pending = unsafe {
            libc::sigpending(&mut signals);
            libc::sigismember(&signals, libc::SIGPIPE)
        };
        assert_eq!(is_pending, 0);
    }

    #[test]
    fn a_socket_that_reached_itself_is_dropped_and_frees_the_port() {
        let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
        socket.bind(&SocketAddr::from((Ipv4Addr::LOCALHOST, 0)).into()).unwrap();
        let own = socket.local_addr().unwrap();
        socket.connect(&own).unwrap();
        socket.set_nonblocking(true).unwrap();

        let mut channel = StreamChannel::new(TcpStream::from_std(socket.into()));
        assert_eq!(channel.receive().unwrap_err().to_string(), "the socket reached itself");
        drop(channel);
        ListeningSocket::bind(own.as_socket().unwrap()).unwrap();
    }
}
