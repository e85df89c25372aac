//! Metrics for Prometheus.
//!
//! A separate thread serves them from the snapshots that shards and clients have published, so a
//! scrape neither waits for the job nor holds it up.

mod family;
mod http;
mod process;
mod server;
mod shards;
mod trainer;

use std::net::SocketAddr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use outrigger_pserver::{Client, Pserver};
use outrigger_transport::Secret;
use prometheus_client::registry::Registry;

use crate::{Failure, threads};
use http::Endpoint;
pub use http::{encode, has_bearer_token, has_scrape_token, scrape_token};
use process::ProcessCollector;
use server::MetricsServer;
pub(crate) use server::cannot_listen;
use shards::ShardCollector;
pub use trainer::TrainerMetrics;

/// The metrics that this process serves. The default value serves none, and costs nothing.
#[derive(Clone, Default)]
pub struct Metrics {
    registry: Option<Arc<Mutex<Registry>>>,
}

/// A registry with the metrics that Prometheus expects of every process.
pub fn process_registry() -> Registry {
    let mut registry = Registry::default();
    registry.register_collector(Box::new(ProcessCollector::new()));
    registry
}

impl Metrics {
    /// Serves on `addresses` until the process ends. With the job's `secret`, every request needs
    /// its [`scrape_token`].
    pub(crate) fn serve(addresses: &[SocketAddr], secret: Option<Secret>) -> Result<Self, Failure> {
        let registry = Arc::new(Mutex::new(process_registry()));
        let server = MetricsServer::bind(addresses, Endpoint::new(registry.clone(), secret))?;
        let addresses = server.addresses();
        threads::spawn("metrics", || server.run())?;
        for address in addresses {
            tracing::info!("serving metrics at http://{address}/metrics");
        }
        Ok(Self { registry: Some(registry) })
    }

    pub fn add_pserver(&self, pserver: &mut Pserver) {
        if let Some(mut registry) = self.registry() {
            registry.register_collector(Box::new(ShardCollector::new(pserver)));
        }
    }

    /// Adds the metrics of a trainer whose job has `steps` steps. `None` if no metrics are served.
    pub fn add_trainer(&self, client: &Client, steps: u64) -> Option<TrainerMetrics> {
        let mut registry = self.registry()?;
        Some(TrainerMetrics::register(&mut registry, client, steps))
    }

    fn registry(&self) -> Option<MutexGuard<'_, Registry>> {
        Some(self.registry.as_ref()?.lock().unwrap_or_else(PoisonError::into_inner))
    }
}
