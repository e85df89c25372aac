//! The configuration of a pserver process, for `outrigger pserver` and `outrigger-pserver` alike.

use std::net::SocketAddr;
use std::num::{NonZeroU32, NonZeroUsize};
use std::path::PathBuf;

use outrigger_pserver::{Pserver, SERVICE};

use super::network::{Listener, every_address};
use super::shards::{Ports, require_checkpoint_url, require_trainers};
use crate::Failure;

/// Everything that a user can say about a pserver process.
#[derive(Clone, Debug)]
pub struct PserverConfig {
    /// Where checkpoints go.
    pub save_dir: PathBuf,
    /// Where the job's other pservers have their save directories, if that is known.
    pub job_dir: Option<PathBuf>,
    /// How many pservers the job has now, if that is known.
    pub pservers: Option<NonZeroUsize>,
    /// The prefix in an object store to which checkpoints go as well.
    pub checkpoint_url: Option<String>,
    /// The first port. 0 picks free ones.
    pub port: u16,
    pub ports: Ports,
    /// Trainers of a job with another number of trainers are refused.
    pub trainers: Option<NonZeroU32>,
    /// The job stops cleanly before the process has more bytes resident.
    pub memory_limit: Option<u64>,
    /// The threads of each shard. By default the shards share half of the cores.
    pub threads: Option<NonZeroUsize>,
    /// Whether another pserver holds a second copy of the checkpoints, if the job has one.
    pub keeps_second_copy: bool,
    pub metrics_port: Option<u16>,
    pub listener: Listener,
}

/// A pserver that holds its ports and folders, and has yet to be run.
pub struct BoundPserver {
    pub pserver: Pserver,
    /// Every address of every shard.
    pub addresses: Vec<SocketAddr>,
}

impl PserverConfig {
    /// Takes the ports, locks the folders, and starts to serve metrics.
    pub fn bind(&self) -> Result<BoundPserver, Failure> {
        let (address, mut options) = self.listener.open(SERVICE, self.port)?;
        // Ports that the system picks need not be consecutive, so trainers name each one.
        if self.port != 0 {
            self.ports.require(&mut options);
        }
        if let Some(trainers) = self.trainers {
            require_trainers(&mut options, trainers);
        }
        require_checkpoint_url(&mut options, self.checkpoint_url.as_deref());
        let mut pserver = Pserver::bind(&address, self.ports.count(), &self.save_dir, &options)?;
        if let Some(job_dir) = &self.job_dir {
            pserver.share_directory(job_dir);
        }
        if let Some(pservers) = self.pservers {
            pserver.expect_shards(pservers.get().saturating_mul(self.ports.count()));
        }
        if let Some(bytes) = self.memory_limit {
            pserver.limit_memory(bytes);
        }
        if let Some(url) = &self.checkpoint_url {
            pserver.upload_to(url)?;
        }
        if let Some(threads) = self.threads {
            pserver.use_threads(threads);
        }
        if !self.keeps_second_copy {
            pserver.keep_no_second_copy();
        }
        self.listener.serve_metrics(self.metrics_port, &options)?.add_pserver(&mut pserver);
        let shards = pserver.addresses().into_iter();
        let addresses = shards.flat_map(|first| every_address(first, &options)).collect();
        Ok(BoundPserver { pserver, addresses })
    }
}
