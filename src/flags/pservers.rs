//! The flags that name a job's shards and its object store, and bound a pserver's memory.

use std::num::{NonZeroU16, NonZeroUsize};

use clap::{ArgAction, Args};
use outrigger_cluster::Failure;
use outrigger_cluster::config::{self, PSERVER_PORT, Ports, Shards, pserver_address, values};

// The flags of `config::Pservers`.
#[derive(Args)]
pub struct PserverListFlags {
    /// The pservers, in the same order on every trainer [default: one inside this process]
    #[arg(long, value_name = "HOST[:PORT],...", value_delimiter = ',', value_parser = entry)]
    #[arg(action = ArgAction::Set)]
    pub pservers: Vec<String>,
    /// The first port of each pserver that is named without one
    #[arg(long, default_value_t = PSERVER_PORT)]
    pub port: u16,
    /// The shards of each pserver, on consecutive ports
    #[arg(long, value_name = "N", default_value = "1")]
    pub ports_num: NonZeroU16,
    /// Further shards of each pserver, which hold the sparse tables
    #[arg(long, value_name = "N", default_value = "0")]
    pub ports_num_for_sparse: u16,
}

impl PserverListFlags {
    pub fn config(&self) -> config::Pservers {
        let ports = Ports { dense: self.ports_num, sparse: self.ports_num_for_sparse };
        config::Pservers { entries: self.pservers.clone(), port: self.port, ports }
    }

    pub fn shards(&self) -> Result<Shards, Failure> {
        self.config().shards()
    }
}

// The flag of every command that may run a pserver.
#[derive(Args)]
pub struct MemoryFlags {
    /// Stop the job cleanly before a pserver's process uses more [default: what its host or cgroup has]
    #[arg(long, value_name = "BYTES", value_parser = values::bytes)]
    pub memory_limit: Option<u64>,
}

// The flag of every process of a job that is kept in an object store.
#[derive(Args)]
pub struct ObjectStoreFlags {
    /// Also keep the checkpoints and the model in this object store. Give every process the same
    #[arg(long, value_name = "s3://BUCKET/PREFIX", value_parser = values::checkpoint_url)]
    pub checkpoint_url: Option<String>,
}

// The flags of the commands whose pservers are processes of their own.
#[derive(Args)]
pub struct ShardFlags {
    /// The threads for each shard's rows, of which up to 16 are used [default: up to 4, within half of the cores]
    #[arg(long, value_name = "N")]
    pub pserver_num_threads: Option<NonZeroUsize>,
    /// Keep no second copy of a pserver's checkpoints on another pserver, for storage that is redundant already
    #[arg(long)]
    pub no_second_copy: bool,
}

/// Checks an entry and keeps it as text, since its port may yet come from `--port`.
fn entry(text: &str) -> Result<String, outrigger_transport::Error> {
    pserver_address(text).map(|_| text.to_owned())
}
