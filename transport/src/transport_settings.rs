//! How a built-in back end is set up.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use crate::{BitFlipper, Error, RdmaSettings};

/// The settings of [`TransportKind::open_with`](crate::TransportKind::open_with). Start from the
/// default.
///
/// ```
/// use outrigger_transport::{Encrypt, TransportKind, TransportSettings};
///
/// let mut settings = TransportSettings::default();
/// settings.encrypt = Encrypt::On;
/// assert!(TransportKind::Tcp.open_with(&settings).is_ok());
/// assert!(TransportKind::Rdma.open_with(&settings).is_err());
/// ```
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct TransportSettings {
    /// Which TCP connections are encrypted.
    pub encrypt: Encrypt,
    /// How RDMA uses the host's cards.
    pub rdma: RdmaSettings,
    /// For fault drills: damages what arrives over shared memory or RDMA, where no relay can.
    pub bit_flipper: Option<BitFlipper>,
}

/// Which TCP connections are encrypted with TLS. It parses from and prints as `auto`, `on` and
/// `off`. Two ends that disagree are refused.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Encrypt {
    /// All connections beyond loopback. On loopback a dialler does not encrypt, and a listener
    /// accepts either kind.
    #[default]
    Auto,
    /// All connections.
    On,
    /// No connection.
    Off,
}

impl Encrypt {
    /// Whether a connection with `peer` must be encrypted, or must not be. `None` if either will do.
    pub(crate) fn requirement(self, peer: IpAddr) -> Option<bool> {
        match self {
            Self::Auto if peer.to_canonical().is_loopback() => None,
            Self::Auto | Self::On => Some(true),
            Self::Off => Some(false),
        }
    }
}

impl FromStr for Encrypt {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        match text.trim().to_ascii_lowercase().as_str() {
            "auto" => Ok(Self::Auto),
            "on" | "true" | "yes" | "1" => Ok(Self::On),
            "off" | "false" | "no" | "0" => Ok(Self::Off),
            _ => Err(Error::Unavailable("choose on, off or auto".into())),
        }
    }
}

impl fmt::Display for Encrypt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Auto => "auto",
            Self::On => "on",
            Self::Off => "off",
        })
    }
}
