//! A pserver inside the trainer's process, for a job that names none.

use std::panic::{self, AssertUnwindSafe};
use std::path::{Path, PathBuf};
use std::sync::{Arc, mpsc};

use outrigger_pserver::{Client, Pserver};
use outrigger_trainer::Report;
use outrigger_transport::{Address, InProcess, Options, Secret, TransportKind};

use super::Cluster;
use crate::metrics::Metrics;
use outrigger_cluster::Failure;
use outrigger_cluster::threads;

/// Where the pserver keeps its checkpoints.
pub fn folder(save_dir: &Path) -> PathBuf {
    save_dir.join("local-pserver")
}

/// Runs `train` with a client of a new pserver, which nobody else can use.
pub fn with_pserver(
    cluster: &Cluster,
    save_dir: &Path,
    transport: TransportKind,
    mut network: Options,
    metrics: &Metrics,
    train: impl FnOnce(Client) -> Result<Report, Failure> + Send + 'static,
) -> Result<Report, Failure> {
    network.secret = Some(Secret::random());
    // Whoever asks for RDMA wants to see it work.
    if transport == TransportKind::Tcp {
        network.transport = Arc::new(InProcess::default());
    }
    let any_port = Address::new(network.transport.local_host()?.to_string(), 0);
    let mut pserver = Pserver::bind(
        &any_port,
        cluster.pservers.shards_per_pserver(),
        &folder(save_dir),
        &network,
    )?;
    cluster.memory.limit(&mut pserver);
    metrics.add_pserver(&mut pserver);
    let shards = pserver.addresses().into_iter().map(Address::from).collect();
    let mut client = cluster.client_options(cluster.pservers.divide(vec![shards]));
    // This pserver cannot restart without its trainer, so no push would ever be replayed to it.
    client.replay_memory = 0;
    let client = Client::connect(&client, &network)?;

    // Nothing would restart a pserver that fails, so its failure must not wait for the trainer's.
    let (ended, first_to_end) = mpsc::channel();
    let pserver_failed = ended.clone();
    let stopper = pserver.stopper();
    let serving = threads::spawn("pserver", move || {
        if let Err(error) = pserver.run() {
            let _ = pserver_failed.send(Ok(Err(error.into())));
        }
    })?;
    threads::spawn("trainer", move || {
        let _ = ended.send(panic::catch_unwind(AssertUnwindSafe(|| train(client))));
    })?;

    let outcome = first_to_end.recv().expect("the trainer's thread always sends");
    stopper.stop();
    serving.join().and(outcome).unwrap_or_else(|payload| panic::resume_unwind(payload))
}
