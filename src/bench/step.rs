//! `outrigger bench step`.

use std::num::{NonZeroU64, NonZeroUsize};
use std::path::Path;
use std::time::Duration;
use std::{fs, panic};

use clap::{ArgAction, Args, value_parser};
use outrigger_bench::report::Results;
use outrigger_bench::{Machine, StepPlan, StepResult, StepTable, Timing};
use outrigger_pserver::{ClientOptions, SERVICE, default_replay_memory};
use outrigger_transport::{Address, Options, Secret};
use serde_json::json;

use super::sweep::Sweep;
use crate::job::LocalCommands;
use crate::output::Output;
use crate::results::{self, OutputFlags};
use crate::{flags, scratch};
use outrigger_cluster::Failure;
use outrigger_cluster::local_job::LocalJob;
use outrigger_cluster::supervisor::{Supervisor, SupervisorOptions};
use outrigger_cluster::threads;

/// How often the waiting thread checks whether the trainers are done.
const TICK: Duration = Duration::from_millis(50);

// The flags of `outrigger bench step`.
#[derive(Args)]
pub struct Flags {
    /// Push and pull a dense table of this many values, such as 1024 or 16M. A list times each in turn
    /// [default, without --rows: 1K,1M]
    #[arg(long, value_name = "VALUES", value_delimiter = ',', value_parser = flags::count, action = ArgAction::Set)]
    dense: Vec<u64>,
    /// Push and pull this many random rows of a sparse table. A list times each in turn
    /// [default, without --dense: 10000]
    #[arg(long, value_name = "N", value_delimiter = ',', value_parser = flags::count, action = ArgAction::Set)]
    rows: Vec<u64>,
    /// The values in a row
    #[arg(long, value_name = "N", default_value_t = 64, value_parser = value_parser!(u32).range(1..))]
    width: u32,
    /// The rows in the sparse table, which is filled first
    #[arg(long, value_name = "N", default_value = "1000000", value_parser = flags::count)]
    table_rows: u64,
    /// Pull each step's rows only when that step begins, as train does with this flag
    #[arg(long)]
    no_lookahead: bool,
    /// How long to measure each, after a warm-up
    #[arg(long, default_value = "2", value_parser = flags::seconds)]
    seconds: Duration,
    /// How many trainers to run, each a thread with its own connections
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u32).range(1..=1024))]
    num_trainers: u32,
    /// How many pservers to start on this host, each with one shard
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u16).range(1..=256))]
    num_pservers: u16,
    /// Use these shards instead. Start them on an empty --save_dir; they exit after one measurement
    #[arg(long, value_name = "HOST[:PORT],...", value_delimiter = ',', value_parser = flags::pserver_address)]
    #[arg(action = ArgAction::Set, conflicts_with = "num_pservers")]
    pservers: Vec<Address>,
    /// Steps between checkpoints [default: as for train]
    #[arg(long, value_name = "N")]
    saving_period_by_batches: Option<NonZeroU64>,
    /// Each trainer's memory for past pushes, from which a restarted pserver catches up [default: as for launch]
    #[arg(long, value_name = "BYTES", value_parser = flags::bytes)]
    replay_memory: Option<u64>,
    /// Each trainer's threads for large transfers [default: as for train]
    #[arg(long, value_name = "N", value_parser = flags::threads)]
    io_threads: Option<NonZeroUsize>,
    #[command(flatten)]
    output_files: OutputFlags,
    #[command(flatten)]
    connection: flags::ConnectionFlags<flags::TransportListFlags>,
}

pub fn run(flags: Flags, output: &Output) -> Result<(), Failure> {
    let runs = flags.connection.runs()?;
    if runs.len() > 1 && !flags.pservers.is_empty() {
        return Err(Failure::usage(
            "pservers serve one job over one transport; with --pservers, give one --rdma_tcp and one --encrypt",
        ));
    }
    flags.output_files.check(None)?;
    let tensors = flags.tensors()?;
    let shards = match flags.pservers.len() {
        0 => flags.num_pservers.into(),
        shards => shards,
    };
    let settings = json!({
        "seconds": flags.seconds.as_secs_f64(),
        "trainers": flags.num_trainers,
        "shards": shards,
        "replay_memory": flags.replay_memory(),
        "io_threads": flags.io_threads,
    });
    let measures = "a whole step of push, SGD and pull, with a checkpoint at most every K";
    let token = Secret::random_token();
    let (mut contexts, mut transports) = (Vec::new(), Vec::new());
    for run in &runs {
        let options = if flags.pservers.is_empty() {
            run.config().private_options(SERVICE, &token)?
        } else {
            run.options(SERVICE)?
        };
        let mut commands = LocalCommands::new(&run.transport, run.reconnect_timeout)?;
        commands.network_flags = run.for_child();
        transports.push((options, commands));
        contexts.push(results::context(
            measures,
            &flags.pservers,
            settings.clone(),
            run,
            Vec::new(),
        ));
    }
    let helpers = SupervisorOptions::for_helpers(flags.connection.reconnect_timeout, Some(&token));
    scratch::with_supervisor("step", helpers, |supervisor, folder| {
        let measure = |index: usize, tensor| {
            let (options, commands) = &transports[index];
            flags.measure(tensor, options, commands, supervisor, folder)
        };
        Sweep::new(contexts, |results| Results::Step { results }, output).run(
            tensors,
            measure,
            &flags.output_files,
        )
    })
}

impl Flags {
    fn replay_memory(&self) -> u64 {
        self.replay_memory.unwrap_or_else(|| default_replay_memory(self.num_trainers as usize))
    }

    /// The tables to measure, in order. Fails if one would not fit this host's memory.
    fn tensors(&self) -> Result<Vec<StepTable>, Failure> {
        let Self { width, table_rows, .. } = *self;
        let (dense, rows) = match (&self.dense[..], &self.rows[..]) {
            ([], []) => (&[1 << 10, 1 << 20][..], &[table_rows.min(10_000)][..]),
            given => given,
        };
        let dense = dense.iter().map(|&dense| StepTable::Dense { dense });
        let tensors: Vec<_> = dense
            .chain(rows.iter().map(|&rows| StepTable::Sparse { rows, width, table_rows }))
            .collect();
        if !self.pservers.is_empty() && tensors.len() > 1 {
            return Err(Failure::usage(
                "pservers serve one job; with --pservers, give one --dense or one --rows",
            ));
        }
        let memory = Machine::here().memory_bytes;
        for tensor in &tensors {
            // A trainer holds a gradient and the weights. A shard holds each trainer's push, the table, and
            // at worst a copy for its checkpoint.
            let steps = tensor.step_bytes().saturating_mul(self.num_trainers.into());
            let shards = steps.saturating_add(tensor.table_bytes().saturating_mul(2));
            let needed = steps.saturating_mul(2).saturating_add(if self.pservers.is_empty() {
                shards
            } else {
                0
            });
            if (1..needed).contains(&memory) {
                return Err(Failure::usage(format_args!(
                    "{tensor} needs {needed} bytes, and this host has {memory}; ask for less"
                )));
            }
        }
        Ok(tensors)
    }

    /// Times the steps on one table, on new local pservers unless `--pservers` names others.
    fn measure(
        &self,
        tensor: StepTable,
        options: &Options,
        commands: &LocalCommands,
        supervisor: &mut Supervisor,
        folder: &Path,
    ) -> Result<StepResult, Failure> {
        let folder = folder.join("job");
        let count = if self.pservers.is_empty() { self.num_pservers.into() } else { 0 };
        let job = LocalJob::start(supervisor, commands, count, folder.clone())?;
        let mut shards = self.pservers.clone();
        shards.extend(job.pservers().into_iter().map(Address::from));
        let mut cluster = ClientOptions::new(shards, 0);
        cluster.replay_memory = self.replay_memory();
        cluster.io_threads = self.io_threads;
        let mut plan = StepPlan::new(tensor);
        (plan.trainers, plan.period) =
            (self.num_trainers, self.saving_period_by_batches.map(u64::from));
        plan.looks_ahead = !self.no_lookahead;

        // The trainers run on a thread that can be left behind, so that a signal or a pserver's
        // death ends the wait.
        let (options, timing) = (options.clone(), Timing::new(self.seconds));
        let trainers =
            threads::spawn("trainers", move || plan.measure(&cluster, timing, &options))?;
        while !trainers.is_finished() {
            job.supervisor.poll_or_fail(TICK)?;
        }
        let step = trainers.join().unwrap_or_else(|payload| panic::resume_unwind(payload))?;
        drop(job);
        let _ = fs::remove_dir_all(folder);
        Ok(step)
    }
}
