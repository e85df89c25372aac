//! The settings that links and servers share.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use crate::accept_limiter::PendingCount;
use crate::secret::random_bytes;
use crate::{Error, Secret, Transport};

/// How to reach peers, whom to accept, and how long to wait. Start from [`Options::new`].
///
/// ```
/// use outrigger_transport::{Options, Secret, TransportKind};
///
/// let mut options = Options::new(TransportKind::Tcp.open()?, "ranking");
/// let everywhere = "0.0.0.0:7164".parse()?;
/// assert!(options.permit(everywhere).is_err());
/// options.secret = Some(Secret::new(Secret::random_token()));
/// assert!(options.permit(everywhere).is_ok());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// The back end.
    pub transport: Arc<dyn Transport>,
    /// The name of the protocol on the connection, such as `pserver`. Both sides must agree.
    pub service: String,
    /// The job's name, empty by default. Both sides must agree.
    pub job: String,
    /// A few named values that the handshake compares. Both sides must agree on each name that both
    /// give.
    pub terms: BTreeMap<String, String>,
    /// The token. Either both sides have the same token, or neither has one. [`Secret::by_default`]
    /// describes an exception.
    pub secret: Option<Secret>,
    /// Lets a server without a token listen beyond loopback.
    pub insecure: bool,
    /// Further addresses of this host at which a server listens, on the same port. None by default.
    pub more_hosts: Vec<IpAddr>,
    /// How long a peer may be unreachable before a link gives up. Ten minutes by default.
    pub reconnect_timeout: Duration,
    /// How often a server sends a heartbeat on an idle connection. One second by default.
    pub heartbeat: Duration,
    /// How long a link waits on a silent server before it dials again, and how long a handshake may
    /// take. Ten seconds by default.
    pub silence_timeout: Duration,
    /// How long a thread busy-polls for a reply before it sleeps, as long as replies do come that
    /// soon. Waking a core can take longer than a round trip. 500 µs by default; zero turns
    /// spinning off.
    pub spin: Duration,
    /// A number that tells this run of the process from earlier runs, and seeds the jitter of its
    /// redials. Random by default.
    pub incarnation: u64,
    /// Shared by all clones of these options, so that their servers have one limit on pending
    /// connections.
    pub(crate) pending_count: PendingCount,
}

impl Options {
    /// The defaults, for one service over one transport.
    pub fn new(transport: Arc<dyn Transport>, service: impl Into<String>) -> Self {
        Self {
            transport,
            service: service.into(),
            job: String::new(),
            terms: BTreeMap::new(),
            secret: None,
            insecure: false,
            more_hosts: Vec::new(),
            reconnect_timeout: Duration::from_secs(600),
            heartbeat: Duration::from_secs(1),
            silence_timeout: Duration::from_secs(10),
            spin: Duration::from_micros(500),
            incarnation: u64::from_le_bytes(random_bytes()),
            pending_count: PendingCount::default(),
        }
    }

    /// Checks that a server may listen on `address`. An address beyond loopback needs a token, or
    /// [`insecure`](Self::insecure). A [default](Secret::by_default) token is not enough.
    pub fn permit(&self, address: SocketAddr) -> Result<(), Error> {
        let has_own_token = self.secret.as_ref().is_some_and(|secret| !secret.is_default());
        if address.ip().to_canonical().is_loopback() || has_own_token || self.insecure {
            Ok(())
        } else {
            Err(Error::Unprotected { address })
        }
    }
}
