//! A bare TCP socket as a [`Stream`].

use std::io::{self, ErrorKind, IoSlice};
use std::mem;
use std::os::fd::AsRawFd;
use std::time::Duration;

use mio::net::TcpStream;
use socket2::SockRef;

use crate::{Segments, Stream};

/// A host has vanished if it has acknowledged nothing for this long, although it was sent data. The
/// kernel would try for a quarter of an hour. `TCP_USER_TIMEOUT` cannot shorten that, since it would
/// also disconnect a live peer that has stopped reading on purpose.
const MAX_UNACKNOWLEDGED: Duration = Duration::from_secs(60);
/// A live host acknowledges a segment well within this time.
const MAX_ANSWER_TIME: Duration = Duration::from_secs(2);
/// A live peer that is not reading answers each window probe, but the probes may be minutes apart. So
/// this many must have gone unanswered.
const MAX_UNANSWERED_PROBES: u8 = 3;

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
