//! `outrigger train`: one trainer, with its pservers elsewhere or inside this process.

mod gpu;
mod progress;
mod stopping;

use std::num::{NonZeroU32, NonZeroU64, NonZeroUsize};
use std::path::PathBuf;

use clap::{Args, ValueEnum};
use outrigger_cluster::config::RankConfig;
use outrigger_cluster::metrics::{Metrics, TrainerMetrics};
use outrigger_cluster::{Failure, events};
use outrigger_pserver::{Client, default_replay_memory};
use outrigger_trainer::{
    History, MissingParameter, ObjectStore, Options, Override, Prepared, Progress, Recovery,
    Trainer, TrainingEvent, TrainingReport,
};
use signal_hook::consts::SIGTERM;

use crate::exit;
use crate::flags::{self, DataFlags, ListenerFlags, PserverListFlags};
use crate::output::Output;
pub use gpu::GpuFlags;
use progress::{ProgressMeter, figures};
use stopping::Stopping;

// The flags of `outrigger train`.
#[derive(Args)]
#[command(mut_arg("host", |flag| flag.help("The address on which metrics are served [default: loopback]")))]
pub struct Flags {
    /// The model file
    #[arg(long, value_name = "FILE")]
    config: PathBuf,
    /// Override a key of the model file, as in optimizer.rate=0.1 or layer.hidden1.width=128; may be repeated
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<Override>,
    /// The training data of all trainers: files, folders, globs or generated:ROWS
    #[arg(long, value_name = "FILE", required = true, num_args = 1..)]
    train_data: Vec<PathBuf>,
    /// What trainer 0 tests the model on after each pass
    #[arg(long, value_name = "FILE", num_args = 1..)]
    test_data: Vec<PathBuf>,
    /// Where the model goes, and what a restart needs
    #[arg(long, value_name = "DIR")]
    save_dir: PathBuf,
    #[command(flatten)]
    object_store: flags::ObjectStoreFlags,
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
    /// Pull each batch's rows only when its step begins. The result is the same, with less traffic
    #[arg(long)]
    no_lookahead: bool,
    /// Also save the model after every N passes, as DIR/pass-00000/model.safetensors and so on
    #[arg(long, value_name = "N")]
    saving_period: Option<NonZeroU64>,
    /// Keep only the newest model that --saving_period saved
    #[arg(long)]
    save_only_one: bool,
    /// Continue an earlier job's folder or s3:// URL, or start from weights: safetensors, Paddle's tar or pass folder
    #[arg(long, value_name = "PATH")]
    init_model_path: Option<PathBuf>,
    /// What becomes of a parameter that is not there
    #[arg(long, value_name = "STRATEGY", default_value = "fail")]
    load_missing_parameter_strategy: Strategy,
    /// Steps between progress lines, where there is no terminal for a bar
    #[arg(long, value_name = "N", default_value = "100")]
    log_period: NonZeroU64,
    #[command(flatten)]
    gpu: GpuFlags,
    #[command(flatten)]
    data: DataFlags,
    #[command(flatten)]
    cluster: ClusterFlags,
    #[command(flatten)]
    listener: ListenerFlags,
    #[command(flatten)]
    metrics: flags::MetricsFlags,
}

/// The values of `--load_missing_parameter_strategy`.
#[derive(Clone, Copy, ValueEnum)]
enum Strategy {
    Fail,
    Rand,
    Zero,
}

// The flags that place a trainer in a job of several processes.
#[derive(Args)]
#[command(next_help_heading = "Cluster")]
struct ClusterFlags {
    #[command(flatten)]
    pservers: PserverListFlags,
    /// How many ranks share the data, which decides the model [default: 1; with --num_workers, a resumed job's or one for each worker]
    #[arg(long, value_name = "N")]
    num_trainers: Option<NonZeroU32>,
    /// How many trainer processes compute the ranks, which does not change the model [default: one for each rank]
    #[arg(long, value_name = "N")]
    num_workers: Option<NonZeroU32>,
    /// Which of those processes this is, from 0
    #[arg(long, value_name = "N", default_value = "0")]
    trainer_id: u32,
    /// Steps between checkpoints [default: 8 to 400, and more while the last one is recent]
    #[arg(long, value_name = "N")]
    saving_period_by_batches: Option<NonZeroU64>,
    /// Memory for past pushes, from which a restarted pserver catches up [default: 1GiB, and at most a quarter of what its host or cgroup has]
    #[arg(long, value_name = "BYTES", value_parser = flags::bytes)]
    replay_memory: Option<u64>,
    /// Threads that move large transfers to and from different shards [default: half of the cores, and at most 8]
    #[arg(long, value_name = "N", value_parser = flags::threads)]
    io_threads: Option<NonZeroUsize>,
    #[command(flatten)]
    memory: flags::MemoryFlags,
}

pub fn run(flags: Flags, output: &Output) -> Result<(), Failure> {
    let config = flags.rank_config();
    let stopping = Stopping::on_signals(output.is_json())?;
    exit::on_hung_disk(config.listener.connection.reconnect_timeout, output)?;
    flags.gpu.exit_on_hang(output.is_json())?;
    let network = config.network()?;
    let metrics = config.listener.serve_metrics(flags.metrics.metrics_port, &network)?;
    let options = flags.trainer_options(&config)?;
    let report = prepare_and_train(
        &config,
        &network,
        &options,
        Observers { log_period: flags.log_period, metrics, stopping },
    )?;
    output.json(&report)?;
    output.text(summary(&report, &options))
}

/// What watches a trainer while it runs.
struct Observers {
    log_period: NonZeroU64,
    metrics: Metrics,
    stopping: Stopping,
}

/// Reads the data and trains, or returns the stored report if the job has already finished.
fn prepare_and_train(
    config: &RankConfig,
    network: &outrigger_transport::Options,
    options: &Options,
    observers: Observers,
) -> Result<TrainingReport, Failure> {
    // Dial before the data is read, which may take longer than pservers wait for a first trainer.
    let mut client = if config.embeds_pserver() { None } else { Some(config.connect(network)?) };
    let pservers = match &mut client {
        Some(client) => outrigger_trainer::JobLocation::Running(client),
        None => outrigger_trainer::JobLocation::InFolder(&options.save_dir),
    };
    match (Trainer::prepare(options.clone(), pservers)?, client) {
        (Prepared::Finished(report), client) => {
            if client.is_some_and(|mut client| !client.goodbye()) {
                tracing::warn!(
                    "this trainer had finished, but a shard lacks the last step; joining again"
                );
                Trainer::forget_result(options)?;
                return prepare_and_train(config, network, options, observers);
            }
            tracing::info!("this job has already finished");
            Ok(report)
        }
        (Prepared::Ready(trainer), Some(client)) => train(*trainer, client, options, observers),
        (Prepared::Ready(trainer), None) => {
            let mut embedded = config.embed(&options.save_dir, network, || false)?;
            observers.metrics.add_pserver(&mut embedded.pserver);
            let options = options.clone();
            embedded.run_with(move |client| train(*trainer, client, &options, observers))
        }
    }
}

fn train(
    mut trainer: Trainer,
    mut client: Client,
    options: &Options,
    Observers { log_period, metrics, stopping }: Observers,
) -> Result<TrainingReport, Failure> {
    let mut meter = ProgressMeter::new(trainer.steps(), log_period);
    let mut history = (options.worker == 0).then(|| History::new(options, trainer.steps()));
    let mut trainer_metrics = metrics.add_trainer(&client, trainer.steps());
    trainer.stop_when(stopping.request());
    let monitor = client.monitor();
    let observe = |event| {
        if let Some(trainer_metrics) = &mut trainer_metrics {
            record_metrics(trainer_metrics, event);
        }
        match event {
            TrainingEvent::Began | TrainingEvent::Recovered { .. } => {
                stopping.note_joined(&monitor)
            }
            TrainingEvent::Step(progress) => {
                if let Some(supervisor) = events::reporter() {
                    supervisor.step(progress.step, progress.damaged_frames);
                }
                meter.record(progress);
            }
            TrainingEvent::Tested { pass, metrics, .. } => {
                tracing::info!("tested after pass {pass}: {}", figures(&metrics))
            }
            _ => {}
        }
        if let Some(history) = &mut history {
            history.record(event);
        }
    };
    trainer.run(&mut client, observe).map_err(|error| match error {
        outrigger_trainer::Error::Stopped => {
            stopping::log_saved();
            stopping::failure(SIGTERM)
        }
        other => other.into(),
    })
}

fn record_metrics(recorder: &mut TrainerMetrics, event: TrainingEvent) {
    match event {
        TrainingEvent::Step(Progress { pass, step, samples, loss, .. }) => {
            recorder.record_step(pass, step, samples, loss);
        }
        TrainingEvent::Recovered { cause: Recovery::TrainerRestarted, .. } => {
            recorder.record_resume()
        }
        TrainingEvent::Tested { metrics, .. } => recorder.record_test(&[
            ("auc", metrics.auc),
            ("log_loss", metrics.log_loss),
            ("accuracy", metrics.accuracy),
            ("mean_squared_error", metrics.mean_squared_error),
        ]),
        _ => {}
    }
}

impl Flags {
    fn rank_config(&self) -> RankConfig {
        let ClusterFlags { num_trainers, num_workers, .. } = self.cluster;
        let pservers = self.cluster.pservers.config();
        // A trainer that was given neither number must not take all ranks of a running job.
        let takes_trainers_from_job = num_workers.is_some() || pservers.entries.is_empty();
        RankConfig {
            worker: self.cluster.trainer_id,
            workers: num_workers.or(num_trainers).unwrap_or(NonZeroU32::MIN),
            trainers: num_trainers.or((!takes_trainers_from_job).then_some(NonZeroU32::MIN)),
            pservers,
            single_host_job: None,
            replay_memory: self.cluster.replay_memory.unwrap_or_else(|| default_replay_memory(1)),
            io_threads: self.cluster.io_threads,
            memory_limit: self.cluster.memory.memory_limit,
            checkpoint_url: self.object_store.checkpoint_url.clone(),
            listener: self.listener.config(),
        }
    }

    fn trainer_options(&self, config: &RankConfig) -> Result<Options, Failure> {
        Ok(Options {
            model: self.config.clone(),
            overrides: self.set.clone(),
            train_data: self.train_data.clone(),
            has_own_data: self.own_data,
            test_data: self.test_data.clone(),
            data: self.data.options(),
            save_dir: self.save_dir.clone(),
            object_store: config.checkpoint_url.clone().map(|url| ObjectStore {
                url,
                timeout: config.listener.connection.reconnect_timeout,
            }),
            worker: config.worker,
            workers: config.workers,
            trainers: config.trainers.unwrap_or(config.workers),
            takes_trainers_from_job: config.trainers.is_none(),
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
            replay_memory: config.replay_memory,
            saving_period: self.saving_period,
            keeps_one_pass: self.save_only_one,
            looks_ahead: !self.no_lookahead,
            threads: self.trainer_count,
            gpus: self.gpu.gpus(self.trainer_count)?,
            allows_other_gpus: self.gpu.allow_other_gpus,
        })
    }
}

fn summary(report: &TrainingReport, options: &Options) -> String {
    let TrainingReport { steps, samples, test, .. } = report;
    let mut lines = vec![format!("Trained on {samples} samples in {steps} steps.")];
    if report.skipped_lines > 0 {
        lines.push(format!("Skipped {} bad line(s).", report.skipped_lines));
    }
    if let Some(pass) = report.best_pass {
        lines.push(format!("Kept the model of pass {pass}, which tested best."));
    }
    if test.samples > 0 {
        lines.push(format!("On {} test samples: {}.", test.samples, figures(test)));
    }
    if options.worker == 0 {
        let (model, page) = (options.model_path(), options.save_dir.join(History::PAGE_NAME));
        lines.push(format!("The model is in {model:?}, and its learning curves are in {page:?}."));
    }
    lines.join("\n")
}
