//! The TCP back end: socket options, connecting and accepting. [`StreamChannel`] does the rest.

use std::io::{self, ErrorKind, IoSlice};
use std::mem;
use std::net::SocketAddr;
use std::os::fd::AsRawFd;
use std::time::Duration;

use mio::net::{TcpListener, TcpStream};
use socket2::{Domain, SockRef, Socket, TcpKeepalive, Type};

use crate::source::forward_source;
use crate::{Channel, Disconnect, Listener, Segments, Stream, StreamChannel, Transport};

/// The listen backlog is long, because every trainer of a large job dials at once. The kernel
/// lowers it to `somaxconn`.
const BACKLOG: i32 = 4096;

/// Detects a vanished host in about a minute, but only on a connection that has nothing in flight.
const KEEPALIVE: TcpKeepalive = TcpKeepalive::new()
    .with_time(Duration::from_secs(30))
    .with_interval(Duration::from_secs(5))
    .with_retries(6);

/// A host has vanished if it has acknowledged nothing for this long, although it was sent data. The
/// kernel would try for a quarter of an hour. `TCP_USER_TIMEOUT` cannot shorten that, since it would
/// also disconnect a live peer that has stopped reading on purpose.
const MAX_UNACKNOWLEDGED: Duration = Duration::from_secs(60);
/// A live host acknowledges a segment well within this time.
const MAX_ANSWER_TIME: Duration = Duration::from_secs(2);
/// A live peer that is not reading answers each window probe, but the probes may be minutes apart. So
/// this many must have gone unanswered.
const MAX_UNANSWERED_PROBES: u8 = 3;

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
pub(crate) struct Tcp;

impl Transport for Tcp {
    fn name(&self) -> &'static str {
        "tcp"
    }

    fn connect(&self, peer: SocketAddr) -> Result<Box<dyn Channel>, Disconnect> {
        let socket = new_socket(peer)?;
        match socket.connect(&peer.into()) {
            Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => Err(error.into()),
            _ => Ok(channel(TcpStream::from_std(socket.into()))?),
        }
    }

    fn listen(&self, address: SocketAddr) -> io::Result<Box<dyn Listener>> {
        let socket = new_socket(address)?;
        // A restarted server must get its port back while old connections linger.
        socket.set_reuse_address(true)?;
        socket.bind(&address.into())?;
        socket.listen(BACKLOG)?;
        let socket = TcpListener::from_std(socket.into());
        Ok(Box::new(ListeningSocket { address: socket.local_addr()?, socket }))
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

fn channel(stream: TcpStream) -> io::Result<Box<dyn Channel>> {
    stream.set_nodelay(true)?;
    SockRef::from(&stream).set_tcp_keepalive(&KEEPALIVE)?;
    Ok(Box::new(StreamChannel::new(stream)))
}

impl Stream for TcpStream {
    fn is_connected(&mut self) -> io::Result<bool> {
        if let Some(error) = self.take_error()? {
            return Err(error);
        }
        match self.peer_addr() {
            // When a dead local port is dialled, the kernel can pick that same port as the source.
            // The socket then connects to itself, and the restarted server cannot bind. With no
            // linger time, closing the socket frees the port at once.
            Ok(peer) if peer == self.local_addr()? => {
                SockRef::from(&*self).set_linger(Some(Duration::ZERO))?;
                Err(io::Error::new(ErrorKind::ConnectionRefused, "the socket reached itself"))
            }
            Ok(_) => Ok(true),
            Err(error) if error.kind() == ErrorKind::NotConnected => Ok(false),
            Err(error) => Err(error),
        }
    }

    fn short_means_would_block(&self) -> bool {
        true
    }

    /// Uses `MSG_NOSIGNAL`, so that a peer that hangs up cannot kill a process that does not ignore
    /// `SIGPIPE`.
    fn write_slices(&mut self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        let socket = SockRef::from(&*self);
        match slices {
            [only] => socket.send_with_flags(only, libc::MSG_NOSIGNAL),
            _ => socket.send_vectored_with_flags(slices, libc::MSG_NOSIGNAL),
        }
    }

    fn check_peer(&self) -> io::Result<()> {
        let Some(info) = tcp_info(self) else { return Ok(()) };
        let silence = Duration::from_millis(info.tcpi_last_ack_recv.into());
        let since_sent = Duration::from_millis(info.tcpi_last_data_sent.into());
        // A live peer with a closed window answers each retransmission, but those may be minutes apart.
        let is_unanswered = since_sent >= MAX_ANSWER_TIME
            && since_sent + MAX_ANSWER_TIME < silence
            && info.tcpi_retransmits > 0;
        if (is_unanswered || info.tcpi_probes >= MAX_UNANSWERED_PROBES)
            && silence >= MAX_UNACKNOWLEDGED
        {
            let cause = format!("its host has acknowledged nothing for {silence:.0?}");
            return Err(io::Error::new(ErrorKind::TimedOut, cause));
        }
        Ok(())
    }

    fn segments(&self) -> Option<Segments> {
        tcp_info(self).map(|info| Segments {
            sent: info.tcpi_data_segs_out,
            resent: info.tcpi_total_retrans,
            spurious: info.tcpi_dsack_dups,
        })
    }
}

/// The kernel's record of a connection.
#[allow(unsafe_code)]
fn tcp_info(stream: &TcpStream) -> Option<libc::tcp_info> {
    // SAFETY: `tcp_info` holds only integers. A field that an older kernel lacks stays zero.
    let mut info: libc::tcp_info = unsafe { mem::zeroed() };
    let (socket, mut len) = (stream.as_raw_fd(), size_of_val(&info) as libc::socklen_t);
    // SAFETY: `info` is valid for writing `len` bytes throughout the call.
    let status = unsafe {
        libc::getsockopt(socket, libc::SOL_TCP, libc::TCP_INFO, (&raw mut info).cast(), &mut len)
    };
    (status == 0).then_some(info)
}

/// The TCP back end's [`Listener`].
struct ListeningSocket {
    socket: TcpListener,
    address: SocketAddr,
}

impl Listener for ListeningSocket {
    fn accept(&mut self) -> io::Result<Option<(Box<dyn Channel>, SocketAddr)>> {
        loop {
            match self.socket.accept() {
                Ok((stream, peer)) => return Ok(Some((channel(stream)?, peer))),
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

    fn address(&self) -> SocketAddr {
        self.address
    }
}

forward_source!(ListeningSocket, |listener, interest| (listener.socket, interest));

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use super::*;
    use crate::{Message, Pool};

    #[test]
    #[allow(unsafe_code)]
    fn writing_to_a_broken_connection_raises_no_sigpipe() {
        let listener = std::net::TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        let stream = std::net::TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        stream.shutdown(std::net::Shutdown::Write).unwrap();
        let mut channel = channel(TcpStream::from_std(stream)).unwrap();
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

        let mut channel = channel(TcpStream::from_std(socket.into())).unwrap();
        assert_eq!(channel.receive().unwrap_err().to_string(), "the socket reached itself");
        drop(channel);
        Tcp.listen(own.as_socket().unwrap()).unwrap();
    }
}
