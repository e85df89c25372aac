//! The network options of every process that connects or listens.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;
use std::{io, iter};

use outrigger_transport::{
    Address, Options, Secret, Setting, Transport, TransportKind, TransportSettings,
};

use super::interfaces::interface_addresses;
use super::token::Token;
use crate::Failure;
use crate::metrics::{Metrics, cannot_listen};

const HOST: Setting = Setting("host");
const NICS: Setting = Setting("nics");
const PORT: Setting = Setting("port");
const RDMA_TCP: Setting = Setting("rdma_tcp");

/// How a process reaches its peers, and how it proves that it belongs to their job.
#[derive(Clone, Debug)]
pub struct Connection {
    /// The transport. There is no fall-back from one to another.
    pub rdma_tcp: TransportKind,
    /// Whether the transport encrypts, and its other settings.
    pub transport_settings: TransportSettings,
    /// How long a peer may stay away before it is given up.
    pub reconnect_timeout: Duration,
    /// How many microseconds to poll for a quick answer before sleeping.
    pub spin_us: u16,
    /// Peers that give another name are refused.
    pub job_name: String,
    /// A file with the job's token. Without one, see [`Token::find`].
    pub token_file: Option<PathBuf>,
}

/// Where a process listens, and whom it accepts there.
#[derive(Clone, Debug)]
pub struct Listener {
    /// The address to listen on. By default loopback, or with RDMA the first device's address.
    pub host: Option<String>,
    /// Interface names with commas between, in place of `host`. Empty stands for all addresses.
    pub nics: Option<String>,
    /// Without an explicit token, accept whoever can connect, also beyond loopback.
    pub insecure: bool,
    pub connection: Connection,
}

/// Where a process that is no member of a job listens for HTTP, and whom it accepts there.
#[derive(Clone, Debug)]
pub struct HttpListener {
    /// The address to listen on. By default loopback.
    pub host: Option<String>,
    pub port: u16,
    /// Ask for no token, also beyond loopback.
    pub insecure: bool,
    /// A file with the job's token. Without one, see [`Token::find`].
    pub token_file: Option<PathBuf>,
}

impl Connection {
    pub const DEFAULT_RECONNECT_SECONDS: u64 = 600;
    pub const DEFAULT_SPIN_US: u16 = 500;

    /// Opens the transport, or says what is missing.
    pub fn open_transport(&self) -> Result<Arc<dyn Transport>, Failure> {
        Ok(self.rdma_tcp.open_with(&self.transport_settings)?)
    }

    /// Opens the transport, and finds the token: the explicit one, or else the user's default.
    pub fn options(&self, service: &str) -> Result<Options, Failure> {
        let mut options = self.options_without_default_token(service)?;
        add_default_token(&mut options)?;
        Ok(options)
    }

    /// Opens the transport for a command that talks only to its own children, under their `token`.
    pub fn private_options(&self, service: &str, token: &str) -> Result<Options, Failure> {
        let mut options = self.options_without_default_token(service)?;
        options.secret = Some(Secret::new(token));
        Ok(options)
    }

    /// The token of `token_file`, or else of the environment.
    pub fn explicit_token(&self) -> Result<Option<Token>, Failure> {
        Token::explicit(self.token_file.as_deref())
    }

    /// Like [`options`](Self::options), but does not look for the default token. A process that has
    /// no use for one then needs no folder for it.
    pub(crate) fn options_without_default_token(&self, service: &str) -> Result<Options, Failure> {
        let mut options = Options::new(self.open_transport()?, service);
        options.job.clone_from(&self.job_name);
        options.reconnect_timeout = self.reconnect_timeout;
        options.spin = Duration::from_micros(self.spin_us.into());
        options.secret = self.explicit_token()?.map(|token| token.secret());
        Ok(options)
    }
}

impl Listener {
    /// Where to listen, and whom to accept there.
    pub fn open(&self, service: &str, port: u16) -> Result<(Address, Options), Failure> {
        let mut options = self.connection.options_without_default_token(service)?;
        let address = self.address(port, &mut options)?;
        if self.connection.rdma_tcp == TransportKind::Shm {
            require_loopback(&address, &options)?;
        }
        Ok((address, options))
    }

    /// The first address to listen on. `options` gets the other addresses, `insecure`, and the
    /// user's default token if it has no token yet.
    pub fn address(&self, port: u16, options: &mut Options) -> Result<Address, Failure> {
        options.insecure = self.insecure;
        add_default_token(options)?;
        let first = match (&self.nics, &self.host) {
            (Some(nics), _) => {
                options.more_hosts = interface_addresses(nics)?;
                options.more_hosts.remove(0)
            }
            (None, Some(host)) => return parse_host(host, port),
            (None, None) => options.transport.local_host()?,
        };
        Ok(Address::new(first.to_string(), port))
    }

    /// Serves metrics on `port`, if there is one, with the token of `network`. They are served over
    /// TCP, and so on loopback by default, also in a job that uses RDMA.
    pub fn serve_metrics(&self, port: Option<u16>, network: &Options) -> Result<Metrics, Failure> {
        let Some(port) = port else { return Ok(Metrics::default()) };
        let mut options = network.clone();
        options.transport = TransportKind::Tcp.open()?;
        let address = self.address(port, &mut options)?;
        let resolved = address.resolve().map_err(|cause| cannot_listen(&address, &cause))?;
        let Some(&first) = resolved.first() else {
            return Err(cannot_listen(&address, &io::Error::other("the name has no address")));
        };
        let addresses: Vec<_> = every_address(first, &options).collect();
        for &address in &addresses {
            options.permit(address)?;
        }
        Metrics::serve(&addresses, if self.insecure { None } else { options.secret })
    }
}

impl HttpListener {
    /// The address to listen on, and the secret from which the callers' tokens are derived. An
    /// insecure listener has no secret.
    pub fn resolve(&self) -> Result<(SocketAddr, Option<Secret>), Failure> {
        let mut options = Options::new(TransportKind::Tcp.open()?, "http");
        options.insecure = self.insecure;
        if !self.insecure {
            options.secret = Some(Token::find(self.token_file.as_deref())?.secret());
        }
        let host = parse_host(self.host.as_deref().unwrap_or("127.0.0.1"), self.port)?;
        let first = host.resolve().and_then(|resolved| {
            resolved.into_iter().next().ok_or_else(|| io::Error::other("the name has no address"))
        });
        let address = first.map_err(|cause| {
            Failure::usage(format_args!("cannot listen on {host}: {cause}; check {HOST}"))
        })?;
        options.permit(address)?;
        Ok((address, options.secret))
    }
}

/// A server's first address, followed by its others.
pub fn every_address(first: SocketAddr, options: &Options) -> impl Iterator<Item = SocketAddr> {
    let others = options.more_hosts.iter().map(move |&host| SocketAddr::new(host, first.port()));
    iter::once(first).chain(others)
}

/// Refuses a shared-memory listener beyond loopback. Binding would first ask for a token, which
/// would not help. A name that does not resolve is left for the bind to report.
fn require_loopback(address: &Address, options: &Options) -> Result<(), Failure> {
    let first = address.resolve().unwrap_or_default().into_iter().next();
    let mut hosts = first.iter().map(SocketAddr::ip).chain(options.more_hosts.iter().copied());
    match hosts.find(|host| !host.to_canonical().is_loopback()) {
        None => Ok(()),
        Some(host) => Err(Failure::usage(format_args!(
            "shared memory reaches only this host, at a loopback address, which {host} is not; \
             leave {HOST} and {NICS} out, or choose another {RDMA_TCP}"
        ))),
    }
}

/// Gives options without a token the user's default one. An insecure process can do without.
pub(crate) fn add_default_token(options: &mut Options) -> Result<(), Failure> {
    if options.secret.is_some() {
        return Ok(());
    }
    match Token::user_default() {
        Ok(token) => options.secret = Some(token.secret()),
        Err(failure) if options.insecure => tracing::debug!("going without a token: {failure}"),
        Err(failure) => return Err(failure),
    }
    Ok(())
}

fn parse_host(host: &str, port: u16) -> Result<Address, Failure> {
    match Address::parse_with_default_port(host, port) {
        Ok(address) if address.port() == port => Ok(address),
        _ => Err(Failure::usage(format_args!(
            "{HOST} {host:?} is neither a name nor an IP address; a port goes in {PORT}"
        ))),
    }
}
