//! Picks a built-in back end by name.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use crate::setting::ENCRYPT;
use crate::shm::Shm;
use crate::tcp::Tcp;
use crate::{Encrypt, Error, Transport, TransportSettings};

/// The built-in back ends, which parse from and print as `tcp`, `rdma` and `shm`.
///
/// ```
/// use outrigger_transport::TransportKind;
///
/// let kind: TransportKind = "tcp".parse()?;
/// assert_eq!(kind.open()?.name(), "tcp");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum TransportKind {
    /// TCP sockets.
    #[default]
    Tcp,
    /// RDMA verbs over InfiniBand, RoCE or iWARP. This back end needs the cargo feature `rdma`.
    Rdma,
    /// Shared memory, between processes of one user on one host. Its addresses are those of loopback.
    Shm,
}

impl TransportKind {
    /// Opens the back end with its default settings, or says what is missing. It never falls back to
    /// another.
    pub fn open(self) -> Result<Arc<dyn Transport>, Error> {
        self.open_with(&TransportSettings::default())
    }

    /// Like [`open`](Self::open), with other settings. Only TCP can be encrypted.
    pub fn open_with(self, settings: &TransportSettings) -> Result<Arc<dyn Transport>, Error> {
        let cannot_encrypt = |why| {
            Err(Error::Unavailable(format!(
                "{self} cannot be encrypted, {why}; use tcp, or leave {ENCRYPT} out"
            )))
        };
        match self {
            Self::Rdma if settings.encrypt == Encrypt::On => {
                cannot_encrypt("since the card moves the data by itself")
            }
            Self::Shm if settings.encrypt == Encrypt::On => {
                cannot_encrypt("and no other user or host can see its data")
            }
            Self::Tcp => Ok(Arc::new(Tcp { encrypt: settings.encrypt })),
            Self::Shm => Ok(Arc::new(Shm { bit_flipper: settings.bit_flipper.clone() })),
            #[cfg(feature = "rdma")]
            Self::Rdma => Ok(Arc::new(crate::rdma::Rdma::open(settings)?)),
            #[cfg(not(feature = "rdma"))]
            Self::Rdma => Err(Error::Unavailable(
                "this build lacks the feature `rdma`; install pkg-config, libclang-dev, \
                 libibverbs-dev and librdmacm-dev, and build again with `--features rdma`"
                    .into(),
            )),
        }
    }
}

impl FromStr for TransportKind {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        match name.to_ascii_lowercase().as_str() {
            "tcp" => Ok(Self::Tcp),
            "rdma" => Ok(Self::Rdma),
            "shm" => Ok(Self::Shm),
            _ => Err(Error::Unavailable(format!(
                "there is no transport {name:?}; choose tcp, rdma or shm"
            ))),
        }
    }
}

impl fmt::Display for TransportKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Tcp => "tcp",
            Self::Rdma => "rdma",
            Self::Shm => "shm",
        })
    }
}
