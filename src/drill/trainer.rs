//! `outrigger drill-trainer`: one worker of the drill's own job. It prints its ranks' audits, good or bad.

use std::num::{NonZeroU32, NonZeroU64};
use std::path::PathBuf;

use clap::{Args, value_parser};
use outrigger_bench::drill::{Sabotage, StepLimit, Workload};
use outrigger_pserver::{Client, ClientOptions, SERVICE, Stats};
use outrigger_transport::Address;

use crate::flags::ConnectionFlags;
use crate::output::Output;
use outrigger_cluster::{Failure, events};

// The flags of `outrigger drill-trainer`. A flag that `train` also has means the same here.
#[derive(Args)]
pub struct Flags {
    /// The file that says how far to go
    #[arg(long)]
    step_limit: PathBuf,
    #[arg(long)]
    sabotage: Option<Sabotage>,
    #[arg(long, required = true, value_delimiter = ',')]
    pservers: Vec<Address>,
    #[arg(long, value_parser = value_parser!(u32).range(1..=i64::from(Workload::MAX_TRAINERS)))]
    num_trainers: u32,
    #[arg(long)]
    num_workers: NonZeroU32,
    /// The number of pservers with which the job began
    #[arg(long, value_parser = value_parser!(u16).range(1..))]
    ledger_shards: u16,
    #[arg(long)]
    trainer_id: u32,
    #[arg(long)]
    seed: u64,
    // Short, so that faults often meet a checkpoint.
    #[arg(long, default_value = "25")]
    saving_period_by_batches: NonZeroU64,
    #[arg(long)]
    replay_memory: u64,
    /// Unused: the shards hold all of this trainer's state
    #[arg(long)]
    save_dir: Option<PathBuf>,
    #[command(flatten)]
    connection: ConnectionFlags,
}

pub fn run(flags: Flags, output: &Output) -> Result<(), Failure> {
    let workload = Workload::new(
        flags.num_trainers,
        flags.ledger_shards.into(),
        flags.seed,
        flags.saving_period_by_batches.get(),
        flags.sabotage,
    );
    let mut options = ClientOptions::new(flags.pservers, flags.trainer_id);
    options.workers = Some(flags.num_workers);
    options.replay_memory = flags.replay_memory;
    let mut client = Client::connect(&options, &flags.connection.options(SERVICE)?)?;

    let (mut step_limit, path) = (StepLimit::new(flags.step_limit.clone()), flags.step_limit);
    let includes = |step| {
        let answer = step_limit.includes(step, flags.connection.reconnect_timeout);
        answer.map_err(Failure::cannot(format_args!("learn the last step from {path:?}")))
    };
    let observe = |step, stats: Stats| {
        if let Some(supervisor) = events::reporter() {
            supervisor.step(step, stats.damaged_frames);
        }
    };
    let audits = workload.run(&mut client, includes, observe)?;
    output.json(&audits)?;
    if audits.iter().all(|audit| audit.findings.is_empty()) {
        client.goodbye();
    }
    Ok(())
}
