//! What the user has asked of `launch`.

use std::num::{NonZeroU16, NonZeroUsize};
use std::path::PathBuf;

use outrigger_transport::Address;

use crate::config::Listener;

/// The options of one `launch`. An option is `None` if the user has not given it.
pub struct LaunchConfig {
    pub save_dir: PathBuf,
    pub num_pservers: Option<NonZeroUsize>,
    /// How many trainer processes the job has.
    pub num_workers: Option<NonZeroUsize>,
    /// The first shard of each pserver that the user has listed.
    pub pservers: Vec<Address>,
    pub shards_per_pserver: usize,
    pub hostfile: Option<PathBuf>,
    pub node_rank: Option<usize>,
    /// Paddle's way to give `node_rank`, in a job with one trainer on each node.
    pub trainer_id: Option<usize>,
    /// The first pserver port on each host.
    pub port: Option<u16>,
    /// The port of the coordinator, on the first pserver's host.
    pub launch_port: Option<NonZeroU16>,
    /// The first of the metrics ports, of which each process has one.
    pub metrics_port: Option<u16>,
    pub max_restarts: u32,
    pub listener: Listener,
}

impl LaunchConfig {
    /// A pserver's folder goes by its number, since hosts and ports may differ when a job resumes.
    pub fn pserver_dir(&self, index: usize) -> PathBuf {
        self.save_dir.join(format!("pserver-{index}"))
    }
}
