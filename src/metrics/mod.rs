//! Metrics for Prometheus, on `--metrics_port`.
//!
//! A thread of their own serves them from what shards and clients have published, so a scrape
//! neither waits for the job nor holds it up.

mod figure;
mod http;
mod process;
mod server;
mod shards;
mod trainer;

use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use clap::Args;
use outrigger_pserver::{Client, Pserver};
use outrigger_transport::{Options, TransportKind};
use prometheus_client::registry::Registry;

use crate::flags::{self, Listener};
use http::Site;
use outrigger_cluster::Failure;
use outrigger_cluster::threads;
use server::Server;
pub use trainer::Training;

/// For [`Secret::derive_token`](outrigger_transport::Secret::derive_token).
pub const TOKEN_PURPOSE: &str = "read metrics";

#[derive(Args)]
#[group(id = "metrics")]
#[command(next_help_heading = "Network")]
pub struct Flags {
    /// Serve metrics for Prometheus on this port, over HTTP; 0 picks a free one
    #[arg(long, value_name = "PORT")]
    pub metrics_port: Option<u16>,
}

/// What this process serves. Without `--metrics_port` it does nothing, and costs nothing.
#[derive(Clone)]
pub struct Metrics(Option<Arc<Mutex<Registry>>>);

impl Flags {
    /// Listens where `listener` says, but on loopback by default also for RDMA. Serves until the
    /// process ends.
    pub fn serve(&self, listener: &Listener, network: &Options) -> Result<Metrics, Failure> {
        let Some(port) = self.metrics_port else { return Ok(Metrics(None)) };
        let mut options = network.clone();
        options.transport = TransportKind::Tcp.open()?;
        let address = listener.place(port, &mut options)?;
        let found = address.resolve().and_then(|found| {
            found.first().copied().ok_or_else(|| io::Error::other("the name has no address"))
        });
        let first = found.map_err(|cause| cannot_listen(&address, &cause))?;
        let addresses: Vec<_> = flags::every_address(first, &options).collect();
        addresses.iter().try_for_each(|&address| options.permit(address))?;

        let mut registry = Registry::default();
        registry.register_collector(Box::new(process::Process::new()));
        let registry = Arc::new(Mutex::new(registry));
        let secret = options.secret.filter(|_| !options.insecure);
        let server = Server::bind(&addresses, Site::new(registry.clone(), secret))?;
        let addresses: Vec<SocketAddr> = server.addresses();
        threads::spawn("metrics", || server.run())?;
        for address in addresses {
            tracing::info!("serving metrics at http://{address}/metrics");
        }
        Ok(Metrics(Some(registry)))
    }
}

impl Metrics {
    pub fn add_pserver(&self, pserver: &mut Pserver) {
        if let Some(registry) = &self.0 {
            let ports = pserver.addresses().into_iter().map(|address| address.port());
            let shards = shards::Shards(ports.zip(pserver.monitors()).collect());
            lock(registry).register_collector(Box::new(shards));
        }
    }

    /// For a job of `steps` steps. Give the result the trainer's events.
    pub fn add_trainer(&self, client: &Client, steps: u64) -> Option<Training> {
        let mut registry = lock(self.0.as_ref()?);
        Some(Training::register(&mut registry, client, steps))
    }
}

fn lock<T>(shared: &Mutex<T>) -> MutexGuard<'_, T> {
    shared.lock().unwrap_or_else(PoisonError::into_inner)
}

fn cannot_listen(address: impl std::fmt::Display, cause: &io::Error) -> Failure {
    let remedy = match cause.kind() {
        io::ErrorKind::AddrInUse | io::ErrorKind::PermissionDenied => {
            "choose another --metrics_port"
        }
        _ => "give --host one of this machine's addresses, or use --nics",
    };
    Failure::usage(format_args!("cannot serve metrics on {address}: {cause}; {remedy}"))
}
