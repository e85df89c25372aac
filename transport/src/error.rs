//! Why a connection ended ([`Disconnect`]), and why the caller cannot go on ([`Error`]).

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use crate::setting::{HOST, INSECURE, NICS, PORT, PORTS_NUM, RECONNECT_TIMEOUT, TOKEN_FILE};

/// Whether trying again can help after an error. Programs map each variant to an exit status, so no
/// variant will be added.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Severity {
    /// A restart may help.
    Transient,
    /// The options or the input are wrong.
    Usage,
    /// A restart cannot help.
    Fatal,
}

/// Why one connection ended or never opened. A [`Link`](crate::Link) dials again after any of
/// these but `Refused` and `Unavailable`.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Disconnect {
    /// The peer closed the connection.
    #[error("closed by the peer")]
    Closed,
    /// The system or the device reported a failure.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// A frame failed its checks, and was not used.
    #[error(transparent)]
    Damaged(#[from] Damage),
    /// Nothing arrived, not even a heartbeat.
    #[error("silent for {0:.1?}")]
    Silent(Duration),
    /// The connection or its handshake did not finish in time.
    #[error("no handshake within {0:.1?}")]
    NoHandshake(Duration),
    /// The peer sent a message that passed its checksums but breaks the protocol.
    #[error("protocol error: {0}")]
    Protocol(String),
    /// This side ended the connection, for the given reason.
    #[error("{0}")]
    Dropped(&'static str),
    /// The two sides differ in token, job, service, terms, version, transport or encryption.
    #[error("{0}")]
    Refused(String),
    /// This host lacks something that the transport needs. The text says how to get it.
    #[error("{0}")]
    Unavailable(String),
}

/// The check that a frame failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Damage {
    /// The magic number is wrong.
    #[error("not an Outrigger frame")]
    Magic,
    /// The header's checksum is wrong.
    #[error("a frame's header failed its CRC")]
    HeaderCrc,
    /// The payload's checksum is wrong.
    #[error("a frame's payload failed its CRC")]
    PayloadCrc,
    /// The header is intact, but of a version that this build does not know.
    #[error("the peer uses frame version {theirs}, and this build version {ours}")]
    Version {
        /// The peer's frame version.
        theirs: u8,
        /// This build's frame version.
        ours: u8,
    },
    /// An encrypted record was changed on its way.
    #[error("a TLS record failed its check")]
    Record,
    /// A whole frame went missing or came twice.
    #[error("a frame is out of sequence")]
    Sequence,
    /// The header is intact, but its kind or length is impossible here.
    #[error("a frame does not fit its message")]
    Misfit,
}

/// A failure that the caller has to report. Each error names the peer or address, the cause and a
/// remedy.
///
/// The remedies name Outrigger's options, each as a [`Setting`](crate::Setting). In
/// [`Options`](crate::Options), `reconnect_timeout` and `insecure` are the fields of those names,
/// `job_name` is `job`, and the token is `secret`.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A text does not parse as an [`Address`](crate::Address).
    #[error("{text:?} is not an address: {reason}; write HOST:PORT, or [IPV6]:PORT")]
    Address {
        /// The text as it was given.
        text: String,
        /// What is wrong with the text.
        reason: &'static str,
    },
    /// A server cannot listen on its address.
    #[error("cannot listen on {address}: {cause}; {}", listen_remedy(cause))]
    Listen {
        /// The address, with its port.
        address: String,
        /// The error of the resolver or the back end.
        cause: io::Error,
    },
    /// A server would listen beyond loopback with no token.
    #[error(
        "{address} is open to other hosts; give every process one token \
         (OUTRIGGER_TOKEN or {TOKEN_FILE}), or pass {INSECURE}"
    )]
    Unprotected {
        /// The first of the server's addresses that is beyond loopback.
        address: SocketAddr,
    },
    /// No connection came about within the `reconnect_timeout`.
    #[error(
        "{peer} unreachable for {waited:.1?}: {cause}; \
         start it, check its address, or raise {RECONNECT_TIMEOUT}"
    )]
    Unreachable {
        /// The peer's name, from [`Link::peer`](crate::Link::peer).
        peer: String,
        /// The time since the last connection ended, or since the first dial.
        waited: Duration,
        /// The first failure, and the last if it differs.
        cause: String,
    },
    /// The two sides differ in token, job, service, terms, version, transport or encryption.
    #[error("cannot use {peer}: {reason}")]
    Refused {
        /// The peer's name, from [`Link::peer`](crate::Link::peer).
        peer: String,
        /// How the two sides differ, and the remedy.
        reason: String,
    },
    /// A blocking client's connection ended. Its next call dials again.
    #[error("lost {peer}: {cause}; messages in flight may not have arrived")]
    Lost {
        /// The server's address.
        peer: String,
        /// Why the connection ended.
        cause: Disconnect,
    },
    /// A peer is connected, but kept a blocking call waiting for too long.
    #[error("{peer} did not {action} within {waited:.1?}; check that it is running")]
    TimedOut {
        /// The server's address.
        peer: String,
        /// What the peer did not do, such as `answer`.
        action: &'static str,
        /// How long the call waited.
        waited: Duration,
    },
    /// The build or the host lacks something that the transport needs.
    #[error("{0}")]
    Unavailable(String),
    /// A [`Pool`](crate::Pool) cannot grow.
    #[error("cannot allocate {bytes} bytes: {cause}; free some memory, or ask for less")]
    Memory {
        /// The size that was asked for.
        bytes: usize,
        /// The system's error.
        cause: io::Error,
    },
    /// A system call failed, outside of any connection.
    #[error("cannot {action}: {cause}")]
    System {
        /// What could not be done, such as `poll`.
        action: &'static str,
        /// The system's error.
        cause: io::Error,
    },
}

impl Error {
    /// Whether trying again can help.
    pub fn severity(&self) -> Severity {
        match self {
            Self::Address { .. }
            | Self::Listen { .. }
            | Self::Unprotected { .. }
            | Self::Refused { .. }
            | Self::Unavailable(_) => Severity::Usage,
            Self::Unreachable { .. }
            | Self::Lost { .. }
            | Self::TimedOut { .. }
            | Self::Memory { .. }
            | Self::System { .. } => Severity::Transient,
        }
    }

    pub(crate) fn system(action: &'static str) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::System { action, cause }
    }
}

fn listen_remedy(cause: &io::Error) -> String {
    if matches!(cause.raw_os_error(), Some(libc::EMFILE | libc::ENFILE)) {
        return format!("raise the limit on open files, or lower {PORTS_NUM}");
    }
    match cause.kind() {
        io::ErrorKind::AddrInUse => {
            format!("stop the process that holds the port, or choose another {PORT}")
        }
        // `Address::consecutive` found that the range of ports does not fit.
        io::ErrorKind::InvalidInput if cause.raw_os_error().is_none() => {
            format!("check {PORT} and {PORTS_NUM}")
        }
        io::ErrorKind::PermissionDenied => format!("choose a {PORT} above 1023"),
        _ => format!("give {HOST} one of this machine's addresses, or use {NICS}"),
    }
}
