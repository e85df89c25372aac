//! `outrigger train`: one trainer, with its pservers elsewhere or inside this process.

mod gpu;
mod local;
mod progress;

use std::num::{NonZeroU32, NonZeroU64, NonZeroUsize};
use std::path::PathBuf;

use clap::{Args, ValueEnum};
use outrigger_pserver::{Client, ClientOptions, SERVICE};
use outrigger_trainer::{Event, History, MissingParameter, Options, Prepared, Report, Trainer};

use crate::flags::{self, DataFlags, Listener, Pservers, Shards};
use crate::logging;
use crate::metrics::{self, Metrics};
use crate::output::Output;
use crate::signals::Interrupt;
use outrigger_cluster::Failure;
use progress::{Meter, figures};

#[derive(Args)]
#[command(mut_arg("host", |flag| flag.help("The address on which metrics are served [default: loopback]")))]
pub struct Flags {
    /// The model file
    #[arg(long, value_name = "FILE")]
    config: PathBuf,
    /// The training data of all trainers: files, folders, globs or generated:ROWS
    #[arg(long, value_name = "FILE", required = true, num_args = 1..)]
    train_data: Vec<PathBuf>,
    /// What trainer 0 tests the model on after each pass
    #[arg(long, value_name = "FILE", num_args = 1..)]
    test_data: Vec<PathBuf>,
    /// Where the model goes, and what a restart needs
    #[arg(long, value_name = "DIR")]
    save_dir: PathBuf,
    /// This trainer's --train_data is its own, and not that of all trainers
    #[arg(long)]
    own_data: bool,
    /// Passes over the training data; 0 only tests and saves [default: the model file's]
    #[arg(long, value_name = "N")]
    num_passes: Option<u64>,
    /// Samples per step and trainer [default: the model file's]
    #[arg(long, value_name = "N")]
    batch_size: Option<NonZeroU32>,
    /// Decides the first weights and the order of the samples
    #[arg(long, value_name = "N", default_value = "1")]
    seed: u64,
    /// Threads that compute the layers, which does not change the result; or GPUs that share a batch
    #[arg(long, value_name = "N", default_value = "1", value_parser = flags::threads)]
    trainer_count: NonZeroUsize,
    /// Also save the model after every N passes, as DIR/pass-00000/model.safetensors and so on
    #[arg(long, value_name = "N")]
    saving_period: Option<NonZeroU64>,
    /// Of those, keep only the newest
    #[arg(long)]
    save_only_one: bool,
    /// Continue an earlier job's folder, or start from weights: safetensors, Paddle's tar or pass folder
    #[arg(long, value_name = "PATH")]
    init_model_path: Option<PathBuf>,
    /// What becomes of a parameter that is not there
    #[arg(long, value_name = "STRATEGY", default_value = "fail")]
    load_missing_parameter_strategy: Strategy,
    /// Steps between progress lines, where there is no terminal for a bar
    #[arg(long, value_name = "N", default_value = "100")]
    log_period: NonZeroU64,
    #[command(flatten)]
    gpu: gpu::GpuFlags,
    #[command(flatten)]
    data: DataFlags,
    #[command(flatten)]
    cluster: Cluster,
    #[command(flatten)]
    listener: Listener,
    #[command(flatten)]
    metrics: metrics::Flags,
}

#[derive(Clone, Copy, ValueEnum)]
enum Strategy {
    Fail,
    Rand,
    Zero,
}

#[derive(Args)]
#[command(next_help_heading = "Cluster")]
struct Cluster {
    #[command(flatten)]
    pservers: Pservers,
    /// How many trainers the job has
    #[arg(long, value_name = "N", default_value = "1")]
    num_trainers: NonZeroU32,
    /// Which of them this is, from 0
    #[arg(long, value_name = "N", default_value = "0")]
    trainer_id: u32,
    /// Steps between checkpoints [default: 100 to 400, or down to 8 if --replay_memory is short]
    #[arg(long, value_name = "N")]
    saving_period_by_batches: Option<NonZeroU64>,
    /// Memory for past pushes, from which a restarted pserver catches up
    #[arg(long, value_name = "BYTES", default_value = "1GiB", value_parser = flags::bytes)]
    replay_memory: u64,
    #[command(flatten)]
    memory: crate::pserver::Memory,
}

pub fn run(flags: Flags, output: &Output) -> Result<(), Failure> {
    exit_on_signals(output)?;
    flags.cluster.check()?;
    let mut network = flags.listener.connection.options(SERVICE)?;
    flags.cluster.pservers.require_ports(&mut network);
    flags::require_trainers(&mut network, flags.cluster.num_trainers);
    let metrics = flags.metrics.serve(&flags.listener, &network)?;
    prepare_and_train(flags, network, metrics, output)
}

fn prepare_and_train(
    flags: Flags,
    network: outrigger_transport::Options,
    metrics: Metrics,
    output: &Output,
) -> Result<(), Failure> {
    let Flags { cluster, log_period, .. } = &flags;
    let remote = cluster.remote_shards()?;
    let options = flags.trainer_options()?;

    // Before the data is read, which may take longer than pservers wait for a first trainer.
    let mut client = remote.map(|shards| Client::connect(&shards, &network)).transpose()?;

    let local_folder = local::folder(&options.save_dir);
    let pservers = match &mut client {
        Some(client) => outrigger_trainer::Pservers::Running(client),
        None => outrigger_trainer::Pservers::InFolder(&local_folder),
    };
    let report = match (Trainer::prepare(options.clone(), pservers)?, client) {
        (Prepared::Finished(report), client) => {
            if client.is_some_and(|mut client| !client.goodbye()) {
                tracing::warn!(
                    "this trainer had finished, but a shard lacks the last step; joining again"
                );
                Trainer::forget_result(&options)?;
                return prepare_and_train(flags, network, metrics, output);
            }
            tracing::info!("this job has already finished");
            report
        }
        (Prepared::Ready(trainer), Some(client)) => {
            train(*trainer, client, &options, *log_period, &metrics)?
        }
        (Prepared::Ready(trainer), None) => {
            let (own_options, log_period) = (options.clone(), *log_period);
            local::with_pserver(
                cluster,
                &options.save_dir,
                flags.listener.connection.rdma_tcp,
                network,
                &metrics.clone(),
                move |client| train(*trainer, client, &own_options, log_period, &metrics),
            )?
        }
    };
    output.json(&report)?;
    output.text(summary(&report, &options))
}

/// A trainer has nothing to put in order first: any moment is as good to die at as another.
fn exit_on_signals(output: &Output) -> Result<(), Failure> {
    let is_json = output.is_json();
    let exit = move |signal| {
        let failure = Failure::signal(signal).with_remedy("run the same command to carry on");
        Output::new(is_json).failed(&failure);
        logging::last_line(&failure);
        signal_hook::low_level::exit(failure.status().into())
    };
    Interrupt::catch_with(exit).map(drop)
}

fn train(
    trainer: Trainer,
    mut client: Client,
    options: &Options,
    log_period: NonZeroU64,
    metrics: &Metrics,
) -> Result<Report, Failure> {
    let mut meter = Meter::new(trainer.steps(), log_period);
    let mut history = (options.rank == 0).then(|| History::new(options, trainer.steps()));
    let mut training = metrics.add_trainer(&client, trainer.steps());
    let observe = |event| {
        if let Some(training) = &mut training {
            training.record(event);
        }
        match event {
            Event::Step(progress) => meter.record(progress),
            Event::Tested { pass, metrics, .. } => {
                tracing::info!("tested after pass {pass}: {}", figures(&metrics))
            }
            _ => {}
        }
        if let Some(history) = &mut history {
            history.record(event);
        }
    };
    Ok(trainer.run(&mut client, observe)?)
}

impl Flags {
    fn trainer_options(&self) -> Result<Options, Failure> {
        Ok(Options {
            model: self.config.clone(),
            train_data: self.train_data.clone(),
            has_own_data: self.own_data,
            test_data: self.test_data.clone(),
            data: self.data.options(),
            save_dir: self.save_dir.clone(),
            rank: self.cluster.trainer_id,
            trainers: self.cluster.num_trainers,
            seed: self.seed,
            init_model: self.init_model_path.clone(),
            missing_parameter: match self.load_missing_parameter_strategy {
                Strategy::Fail => MissingParameter::Fail,
                Strategy::Rand => MissingParameter::Rand,
                Strategy::Zero => MissingParameter::Zero,
            },
            passes: self.num_passes,
            batch_size: self.batch_size,
            checkpoint_period: self.cluster.saving_period_by_batches,
            replay_memory: self.cluster.replay_memory,
            saving_period: self.saving_period,
            keeps_one_pass: self.save_only_one,
            threads: self.trainer_count,
            gpus: self.gpu.gpus(self.trainer_count)?,
        })
    }
}

impl Cluster {
    fn check(&self) -> Result<(), Failure> {
        let (rank, trainers) = (self.trainer_id, self.num_trainers.get());
        if rank >= trainers {
            return Err(Failure::usage(format_args!(
                "--trainer_id {rank} is not below --num_trainers {trainers}; number the trainers from 0"
            )));
        }
        if trainers > 1 && self.pservers.pservers.is_empty() {
            return Err(Failure::usage(format_args!(
                "{trainers} trainers need pservers to share; start `outrigger pserver`, and name it in --pservers"
            )));
        }
        if self.memory.is_limited() && !self.pservers.pservers.is_empty() {
            return Err(Failure::usage(
                "--memory_limit bounds a pserver, and this trainer runs none; give it to each `outrigger pserver`",
            ));
        }
        Ok(())
    }

    fn remote_shards(&self) -> Result<Option<ClientOptions>, Failure> {
        let shards = self.pservers.shards()?;
        Ok((!shards.dense.is_empty()).then(|| self.client_options(shards)))
    }

    fn client_options(&self, Shards { dense, sparse }: Shards) -> ClientOptions {
        let mut options = ClientOptions::new(dense, self.trainer_id);
        options.sparse_shards = sparse;
        options.replay_memory = self.replay_memory;
        options
    }
}

fn summary(report: &Report, options: &Options) -> String {
    let Report { steps, samples, test, .. } = report;
    let mut lines = vec![format!("Trained on {samples} samples in {steps} steps.")];
    if report.skipped_lines > 0 {
        lines.push(format!("Skipped {} bad line(s).", report.skipped_lines));
    }
    if test.samples > 0 {
        lines.push(format!("On {} test samples: {}.", test.samples, figures(test)));
    }
    if options.rank == 0 {
        let (model, page) = (options.model_path(), options.save_dir.join(History::PAGE_NAME));
        lines.push(format!("The model is in {model:?}, and its learning curves are in {page:?}."));
    }
    lines.join("\n")
}
