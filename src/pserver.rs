//! `outrigger pserver`: serves shards until their job has finished.

use std::num::NonZeroU32;
use std::path::PathBuf;

use clap::{Args, value_parser};
use outrigger_pserver::{Outcome, Pserver, SERVICE};

use crate::output::Output;
use crate::signals::Interrupt;
use crate::{flags, logging, metrics};
use outrigger_cluster::Failure;

#[derive(Args)]
pub struct Flags {
    /// Where checkpoints go. Started again with the same folder, the pserver carries on
    #[arg(long, value_name = "DIR")]
    save_dir: PathBuf,
    /// The first port; 0 picks free ones
    #[arg(long, default_value_t = flags::PSERVER_PORT)]
    port: u16,
    /// How many shards to run, each with the next port and a thread of its own
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u16).range(1..))]
    ports_num: u16,
    /// How many more shards to run, on the ports after those, for sparse tables alone
    #[arg(long, value_name = "N", default_value_t = 0)]
    ports_num_for_sparse: u16,
    /// Refuse trainers of a job with another number of them [default: as the first one says]
    #[arg(long, value_name = "N")]
    num_trainers: Option<NonZeroU32>,
    #[command(flatten)]
    memory: Memory,
    #[command(flatten)]
    listener: flags::Listener,
    #[command(flatten)]
    metrics: metrics::Flags,
}

#[derive(Args)]
pub struct Memory {
    /// Stop the job cleanly before a pserver's process uses more [default: what its host or cgroup has]
    #[arg(long, value_name = "BYTES", value_parser = flags::bytes)]
    memory_limit: Option<u64>,
}

impl Memory {
    pub fn is_limited(&self) -> bool {
        self.memory_limit.is_some()
    }

    pub fn limit(&self, pserver: &mut Pserver) {
        self.memory_limit.into_iter().for_each(|bytes| pserver.limit_memory(bytes));
    }
}

pub fn run(flags: Flags, output: &Output) -> Result<(), Failure> {
    let (address, mut options) = flags.listener.open(SERVICE, flags.port)?;
    // Ports that the system picks need not be consecutive, so trainers name each one.
    if flags.port != 0 {
        flags::require_ports(&mut options, flags.ports_num, flags.ports_num_for_sparse);
    }
    if let Some(trainers) = flags.num_trainers {
        flags::require_trainers(&mut options, trainers);
    }
    let shards = usize::from(flags.ports_num) + usize::from(flags.ports_num_for_sparse);
    let mut pserver = Pserver::bind(&address, shards, &flags.save_dir, &options)?;
    flags.memory.limit(&mut pserver);
    flags.metrics.serve(&flags.listener, &options)?.add_pserver(&mut pserver);
    let stopper = pserver.stopper();
    let interrupt = Interrupt::catch(move || stopper.stop())?;
    let addresses = pserver.addresses().into_iter();
    let addresses: Vec<_> =
        addresses.flat_map(|first| flags::every_address(first, &options)).collect();
    addresses.iter().copied().for_each(logging::announce);
    if pserver.run()? == Outcome::Stopped {
        return interrupt.check();
    }
    tracing::info!("the job has finished");
    output.json(&serde_json::json!({"finished": true, "addresses": addresses}))
}
