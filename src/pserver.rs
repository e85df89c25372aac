//! `outrigger pserver`: serves shards until their job has finished.

use std::num::{NonZeroU16, NonZeroU32, NonZeroUsize};
use std::path::PathBuf;
use std::thread;

use clap::Args;
use outrigger_cluster::config::{BoundPserver, Ports, PserverConfig};
use outrigger_cluster::signals::{self, Interrupt};
use outrigger_cluster::{Failure, events};
use outrigger_pserver::Outcome;
use outrigger_pserver::status::{LONGEST_AGE, Monitor, Presence, ShardStatus};
use signal_hook::consts::SIGTERM;

use crate::output::Output;
use crate::{exit, flags};

// The flags of `outrigger pserver`.
#[derive(Args)]
pub struct Flags {
    /// Where checkpoints go. Started again with the same folder, the pserver carries on
    #[arg(long, value_name = "DIR")]
    save_dir: PathBuf,
    /// A folder in which the job's pservers have their --save_dir as pserver-N. A resized job takes over those that were left
    #[arg(long, value_name = "DIR")]
    job_dir: Option<PathBuf>,
    #[command(flatten)]
    object_store: flags::ObjectStoreFlags,
    /// The first port; 0 picks free ones
    #[arg(long, default_value_t = flags::PSERVER_PORT)]
    port: u16,
    /// How many shards to run, each with the next port and a thread of its own
    #[arg(long, value_name = "N", default_value = "1")]
    ports_num: NonZeroU16,
    /// How many more shards to run, on the ports after those, for sparse tables alone
    #[arg(long, value_name = "N", default_value_t = 0)]
    ports_num_for_sparse: u16,
    /// Refuse trainers of a job with another number of them [default: as the first one says]
    #[arg(long, value_name = "N")]
    num_trainers: Option<NonZeroU32>,
    /// How many pservers the job has now. This saves loading a checkpoint of another number before a resize
    #[arg(long, value_name = "N")]
    num_pservers: Option<NonZeroUsize>,
    /// After SIGTERM, serve on for up to 22 s, so that trainers which get it too can write their checkpoint
    #[arg(long)]
    await_trainers: bool,
    #[command(flatten)]
    shards: flags::ShardFlags,
    #[command(flatten)]
    memory: flags::MemoryFlags,
    #[command(flatten)]
    listener: flags::ListenerFlags,
    #[command(flatten)]
    metrics: flags::MetricsFlags,
}

pub fn run(flags: Flags, output: &Output) -> Result<(), Failure> {
    let config = PserverConfig {
        save_dir: flags.save_dir,
        job_dir: flags.job_dir,
        pservers: flags.num_pservers,
        checkpoint_url: flags.object_store.checkpoint_url,
        port: flags.port,
        ports: Ports { dense: flags.ports_num, sparse: flags.ports_num_for_sparse },
        trainers: flags.num_trainers,
        memory_limit: flags.memory.memory_limit,
        threads: flags.shards.pserver_num_threads,
        keeps_second_copy: !flags.shards.no_second_copy,
        metrics_port: flags.metrics.metrics_port,
        listener: flags.listener.config(),
    };
    exit::on_hung_disk(config.listener.connection.reconnect_timeout, output)?;
    let BoundPserver { mut pserver, addresses } = config.bind()?;
    let stopper = pserver.stopper();
    if let Some(supervisor) = events::reporter() {
        supervisor.watch_shards(pserver.monitors());
    }
    let shards = if flags.await_trainers { pserver.monitors() } else { Vec::new() };
    let interrupt = Interrupt::catch_with(move |signal| {
        // No trainer leaves before every shard has written the checkpoint.
        if signal == SIGTERM && !shards.is_empty() {
            // An older status may not show the ranks that have only just joined.
            thread::sleep(LONGEST_AGE);
            signals::wait_within_grace(|| {
                !shards.iter().all(has_all_ranks) && !shards.iter().any(is_uploading)
            });
        }
        stopper.stop();
    })?;
    addresses.iter().copied().for_each(events::announce);
    if pserver.run()? == Outcome::Stopped {
        return interrupt.check();
    }
    tracing::info!("the job has finished");
    output.json(&serde_json::json!({"finished": true, "addresses": addresses}))
}

fn is_uploading(shard: &Monitor<ShardStatus>) -> bool {
    shard.latest().uploads.is_some_and(|uploads| !uploads.running_time.is_zero())
}

fn has_all_ranks(shard: &Monitor<ShardStatus>) -> bool {
    let ranks = &shard.latest().ranks;
    !ranks.is_empty() && ranks.iter().all(|rank| rank.presence == Presence::Connected)
}
