//! The flags of every command that connects or listens.

use std::ffi::OsString;
use std::fmt::Display;
use std::path::PathBuf;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use clap::Args;
use outrigger_cluster::config::values::seconds;
use outrigger_cluster::{Failure, config, events};
use outrigger_transport::{Address, Encrypt, Options, Transport, TransportKind, TransportSettings};

use super::rdma::RdmaFlags;
use super::spelling::flag;

// The flags that choose the transport and set it up.
#[derive(Args, Clone)]
pub struct TransportFlags {
    /// The transport. There is no fall-back from one to another
    #[arg(long, value_name = "tcp|rdma|shm", default_value = "tcp", value_parser = single::<TransportKind>)]
    pub rdma_tcp: TransportKind,
    /// Encrypt TCP with TLS. `auto` encrypts beyond loopback
    #[arg(long, value_name = "on|off|auto", default_value = "auto", value_parser = single::<Encrypt>)]
    pub encrypt: Encrypt,
    #[command(flatten)]
    pub(super) rdma: RdmaFlags,
}

/// Parses the one value of a flag that takes a list in the benchmarks.
fn single<T: FromStr<Err: Display>>(text: &str) -> Result<T, String> {
    if text.contains(',') {
        return Err(
            "give one value; only `bench latency`, `bench throughput` and `bench step` take a list"
                .into(),
        );
    }
    text.parse().map_err(|error: T::Err| error.to_string())
}

impl TransportFlags {
    pub fn settings(&self) -> TransportSettings {
        let mut settings = TransportSettings::default();
        settings.encrypt = self.encrypt;
        settings.rdma = self.rdma.settings();
        settings.bit_flipper = events::bit_flipper();
        settings
    }

    pub fn open(&self) -> Result<Arc<dyn Transport>, outrigger_transport::Error> {
        self.rdma_tcp.open_with(&self.settings())
    }

    /// The same flags, for a child process.
    pub fn for_child(&self) -> Vec<OsString> {
        [
            vec![flag("rdma_tcp", self.rdma_tcp), flag("encrypt", self.encrypt)],
            self.rdma.for_child(),
        ]
        .concat()
    }
}

// The flags of `config::Connection`. The benchmarks have `TransportListFlags` as `T`.
#[derive(Args)]
#[command(next_help_heading = "Network")]
pub struct ConnectionFlags<T: Args = TransportFlags> {
    #[command(flatten)]
    pub transport: T,
    /// How long a peer may stay away before it is given up
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    #[arg(default_value = config::Connection::DEFAULT_RECONNECT_SECONDS.to_string())]
    pub reconnect_timeout: Duration,
    /// How long to look for a quick answer before sleeping; 0 never spins
    #[arg(long, value_name = "MICROSECONDS", default_value_t = config::Connection::DEFAULT_SPIN_US)]
    pub spin_us: u16,
    /// Refuse peers that give another name
    #[arg(long, value_name = "NAME", default_value = "", hide_default_value = true)]
    pub job_name: String,
    /// A file with the token that all peers must hold [default: $OUTRIGGER_TOKEN, or else this user's own]
    #[arg(long, value_name = "FILE")]
    pub token_file: Option<PathBuf>,
}

impl<T: Args> ConnectionFlags<T> {
    /// The same flags with another transport.
    pub(super) fn with_transport(&self, transport: TransportFlags) -> ConnectionFlags {
        ConnectionFlags {
            transport,
            reconnect_timeout: self.reconnect_timeout,
            spin_us: self.spin_us,
            job_name: self.job_name.clone(),
            token_file: self.token_file.clone(),
        }
    }
}

impl ConnectionFlags {
    pub fn config(&self) -> config::Connection {
        config::Connection {
            rdma_tcp: self.transport.rdma_tcp,
            transport_settings: self.transport.settings(),
            reconnect_timeout: self.reconnect_timeout,
            spin_us: self.spin_us,
            job_name: self.job_name.clone(),
            token_file: self.token_file.clone(),
        }
    }

    /// Opens the transport and finds the token.
    pub fn options(&self, service: &str) -> Result<Options, Failure> {
        self.config().options(service)
    }

    /// All of these flags except `--token_file`, for a child process.
    pub fn for_child(&self) -> Vec<OsString> {
        let mut flags = self.transport.for_child();
        flags.extend([
            flag("reconnect_timeout", self.reconnect_timeout.as_secs_f64()),
            flag("spin_us", self.spin_us),
            flag("job_name", &self.job_name),
        ]);
        flags
    }
}

// The flags of `config::Listener`.
#[derive(Args)]
#[command(next_help_heading = "Network")]
pub struct ListenerFlags {
    /// The address to listen on [default: loopback; with RDMA, the first device's]
    #[arg(long)]
    pub host: Option<String>,
    /// Listen on the address of each of these interfaces; empty for all addresses
    #[arg(long, value_name = "NAME,...", conflicts_with = "host")]
    pub nics: Option<String>,
    /// Listen beyond loopback without a token, and so trust whoever can connect. Metrics then
    /// need none, even if the job has one
    #[arg(long)]
    pub insecure: bool,
    #[command(flatten)]
    pub connection: ConnectionFlags,
}

impl ListenerFlags {
    pub fn config(&self) -> config::Listener {
        config::Listener {
            host: self.host.clone(),
            nics: self.nics.clone(),
            insecure: self.insecure,
            connection: self.connection.config(),
        }
    }

    /// Where to listen, and whom to accept there.
    pub fn open(&self, service: &str, port: u16) -> Result<(Address, Options), Failure> {
        self.config().open(service, port)
    }
}

// The flag of every command that can serve metrics.
#[derive(Args)]
#[command(next_help_heading = "Network")]
pub struct MetricsFlags {
    /// Serve metrics for Prometheus on this port, over HTTP; 0 picks a free one
    #[arg(long, value_name = "PORT")]
    pub metrics_port: Option<u16>,
}
