//! The drill's flags, and the plan and the trainers' command line that follow from them.

use std::ffi::OsString;
use std::num::{NonZeroU32, NonZeroU64};
use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::{ArgAction, Args, value_parser};
use outrigger_bench::drill::{
    DrillJob, DrillPlan, FaultKind, FlipSite, Sabotage, StepLimit, Workload,
};
use outrigger_pserver::default_replay_memory;
use outrigger_transport::TransportKind;

use crate::flags::{self, flag, path_flag};
use outrigger_cluster::Failure;

// The flags of `outrigger drill`.
#[derive(Args)]
pub struct Flags {
    /// How long the faults go on
    #[arg(long, value_name = "N", default_value = "10", value_parser = flags::seconds)]
    seconds: Duration,
    /// Decides the faults, and the first weights
    #[arg(long, value_name = "N", default_value_t = 1)]
    seed: u64,
    /// How many pservers to start, each with one shard
    #[arg(long, value_name = "N", default_value_t = 2, value_parser = value_parser!(u16).range(1..=256))]
    num_pservers: u16,
    /// How many trainers to start
    #[arg(long, value_name = "N", default_value_t = 2)]
    #[arg(value_parser = value_parser!(u32).range(1..=i64::from(Workload::MAX_TRAINERS)))]
    num_trainers: u32,
    /// Steps between checkpoints [default: 25; with --config, as for train]
    #[arg(long, value_name = "N")]
    saving_period_by_batches: Option<NonZeroU64>,
    /// Each trainer's memory for past pushes, from which a restarted pserver catches up [default: as for launch]
    #[arg(long, value_name = "BYTES", value_parser = flags::bytes)]
    replay_memory: Option<u64>,
    #[command(flatten)]
    pub transport: flags::TransportFlags,
    /// How long a peer may stay away before it is given up
    #[arg(long, value_name = "SECONDS", default_value = "60", value_parser = flags::seconds)]
    pub reconnect_timeout: Duration,
    #[command(flatten)]
    faults: FaultFlags,
    #[command(flatten)]
    model: ModelFlags,
}

// The flags that choose the drill's faults and their timing.
#[derive(Args)]
#[command(next_help_heading = "Faults")]
struct FaultFlags {
    /// The faults to inject: kill, kill_pserver, stop, flip, damage_file, lose_disk, resize and, over TCP, cut, delay and swallow [default: all]
    #[arg(long, value_name = "KIND,...", value_delimiter = ',', action = ArgAction::Set)]
    faults: Vec<FaultKind>,
    /// Go on past --seconds until each kind has fired this often, and fail if it has not
    #[arg(long, value_name = "N", default_value = "1")]
    min_faults: NonZeroU64,
    /// The most faults in a row, with no wait for the job to recover
    #[arg(long, value_name = "N", default_value = "3")]
    burst: NonZeroU64,
    /// The mean time from a recovery to the next burst
    #[arg(long, value_name = "SECONDS", default_value = "0.2", value_parser = flags::seconds)]
    pause: Duration,
    /// The longest that a stop, a delay or a swallow lasts
    #[arg(long, value_name = "SECONDS", default_value = "0.5", value_parser = flags::seconds)]
    outage: Duration,
    /// Hold the faults back until every pserver's checkpoint is this large
    #[arg(long, value_name = "BYTES", value_parser = flags::bytes, requires = "config")]
    min_checkpoint: Option<u64>,
    /// Push a wrong gradient on purpose, to see the audit fail
    #[arg(long, value_name = "drop|double|nudge", conflicts_with = "config")]
    sabotage: Option<Sabotage>,
}

// The flags of `train` with which the drill runs the user's own model.
#[derive(Args)]
#[command(next_help_heading = "Your own model, as for train")]
struct ModelFlags {
    /// The model file [default: a job that counts every update]
    #[arg(long, value_name = "FILE", requires = "train_data")]
    config: Option<PathBuf>,
    /// The training data
    #[arg(long, value_name = "FILE", num_args = 1.., requires = "config")]
    train_data: Vec<PathBuf>,
    /// What trainer 0 tests the finished model on
    #[arg(long, value_name = "FILE", num_args = 1.., requires = "config")]
    test_data: Vec<PathBuf>,
    /// The column to predict
    #[arg(long, value_name = "COLUMN", requires = "config")]
    label: Option<String>,
    /// Columns that hold categories although they look like numbers
    #[arg(long, value_name = "COLUMN,...", requires = "config")]
    categorical: Vec<String>,
    /// Passes over the training data
    #[arg(long, value_name = "N", requires = "config")]
    num_passes: Option<NonZeroU64>,
    /// Samples per step and trainer
    #[arg(long, value_name = "N", requires = "config")]
    batch_size: Option<NonZeroU32>,
}

impl Flags {
    /// The user's model file, if the drill is not to run its own job.
    pub fn config(&self) -> Option<&Path> {
        self.model.config.as_deref()
    }

    pub fn plan(&self) -> Result<DrillPlan, Failure> {
        let FaultFlags { faults, min_faults, burst, pause, outage, .. } = &self.faults;
        let is_tcp = self.transport.rdma_tcp == TransportKind::Tcp;
        let obstacle = |kind: FaultKind| match kind {
            FaultKind::LoseDisk if self.num_pservers == 1 => {
                Some("takes a second pserver, which holds the copy")
            }
            _ if kind.needs_proxy() && !is_tcp => Some("takes a proxy, which carries only TCP"),
            _ => None,
        };
        if let Some((kind, why)) = faults.iter().find_map(|&kind| Some((kind, obstacle(kind)?))) {
            let line = format_args!("{} {why}; take it out of --faults", kind.name());
            return Err(Failure::usage(line));
        }
        let is_possible = |&kind: &FaultKind| obstacle(kind).is_none();
        let is_chosen = |kind: &FaultKind| faults.is_empty() || faults.contains(kind);
        Ok(DrillPlan {
            seed: self.seed,
            kinds: FaultKind::ALL.into_iter().filter(is_possible).filter(is_chosen).collect(),
            flip_site: if is_tcp { FlipSite::Proxy } else { FlipSite::Receiver },
            pservers: self.num_pservers.into(),
            trainers: self.num_trainers as usize,
            duration: self.seconds,
            min_faults: min_faults.get(),
            burst: burst.get(),
            pause: *pause,
            outage: *outage,
            min_checkpoint_bytes: self.faults.min_checkpoint,
        })
    }

    /// The job of the run in `folder`. Only the disturbed run is sabotaged.
    pub fn job(&self, folder: &Path, is_disturbed: bool) -> DrillJob {
        let mut command = match self.config() {
            Some(config) => self.model.command(config),
            None => vec![
                "drill-trainer".into(),
                path_flag("step_limit", &StepLimit::file_in(folder)),
                flag("ledger_shards", self.num_pservers),
            ],
        };
        let trainers = self.num_trainers as usize;
        let replay_memory = self.replay_memory.unwrap_or_else(|| default_replay_memory(trainers));
        command.extend([flag("seed", self.seed), flag("replay_memory", replay_memory)]);
        let period = self.saving_period_by_batches;
        command.extend(period.map(|steps| flag("saving_period_by_batches", steps)));
        let sabotage = self.faults.sabotage.filter(|_| is_disturbed);
        command.extend(sabotage.map(|sabotage| flag("sabotage", sabotage.name())));
        if self.config().is_some() { DrillJob::Model(command) } else { DrillJob::Counting(command) }
    }
}

impl ModelFlags {
    fn command(&self, config: &Path) -> Vec<OsString> {
        let mut command = vec!["train".into(), path_flag("config", config)];
        command.extend(self.train_data.iter().map(|file| path_flag("train_data", file)));
        command.extend(self.test_data.iter().map(|file| path_flag("test_data", file)));
        command.extend(self.label.iter().map(|column| flag("label", column)));
        command.extend(self.categorical.iter().map(|columns| flag("categorical", columns)));
        command.extend(self.num_passes.map(|passes| flag("num_passes", passes)));
        command.extend(self.batch_size.map(|samples| flag("batch_size", samples)));
        command
    }
}
