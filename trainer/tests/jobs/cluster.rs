//! A whole job on loopback, with a thread for each trainer.

use std::fs;
use std::num::NonZeroU32;
use std::panic::{self, AssertUnwindSafe};
use std::path::{Path, PathBuf};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use outrigger_pserver::{Client, ClientOptions, Outcome, Pserver, SERVICE, Stopper};
use outrigger_trainer::{
    DataOptions, JobLocation, MissingParameter, Options, Prepared, Progress, Result, Trainer,
    TrainingEvent, TrainingReport,
};
use outrigger_transport::{Address, TransportKind};
use tempfile::TempDir;

pub fn example(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../examples").join(name)
}

fn network() -> outrigger_transport::Options {
    let mut options =
        outrigger_transport::Options::new(TransportKind::Tcp.open().unwrap(), SERVICE);
    options.reconnect_timeout = Duration::from_secs(30);
    options
}

/// A pserver with one shard, which can be stopped and started again on its port.
pub struct Shard {
    address: Address,
    folder: TempDir,
    running: Option<(Stopper, JoinHandle<Result<Outcome, outrigger_pserver::Error>>)>,
}

impl Shard {
    pub fn start(count: usize) -> Vec<Self> {
        let start = |_| {
            let mut shard = Self {
                address: Address::new("127.0.0.1", 0),
                folder: TempDir::new().unwrap(),
                running: None,
            };
            shard.restart();
            shard
        };
        (0..count).map(start).collect()
    }

    pub fn addresses(shards: &[Self]) -> Vec<Address> {
        shards.iter().map(|shard| shard.address.clone()).collect()
    }

    pub fn restart(&mut self) {
        self.stop();
        let pserver = Pserver::bind(&self.address, 1, self.folder.path(), &network()).unwrap();
        self.address = pserver.addresses()[0].into();
        self.running = Some((pserver.stopper(), thread::spawn(|| pserver.run())));
    }

    fn stop(&mut self) {
        if let Some((stopper, thread)) = self.running.take() {
            stopper.stop();
            let _ = thread.join();
        }
    }
}

impl Drop for Shard {
    fn drop(&mut self) {
        self.stop();
    }
}

/// A job's options, with a temporary directory for its data and its output.
pub struct Job {
    pub options: Options,
    scratch: TempDir,
}

impl Job {
    /// A job that is tested on its own training data.
    pub fn new(model: PathBuf, data: &str, trainers: u32) -> Self {
        let scratch = TempDir::new().unwrap();
        let data_path = scratch.path().join("data.txt");
        fs::write(&data_path, data).unwrap();
        let options = Options {
            model,
            overrides: Vec::new(),
            train_data: vec![data_path.clone()],
            has_own_data: false,
            test_data: vec![data_path],
            data: DataOptions::default(),
            save_dir: scratch.path().join("output"),
            worker: 0,
            workers: NonZeroU32::new(trainers).unwrap(),
            trainers: NonZeroU32::new(trainers).unwrap(),
            takes_trainers_from_job: false,
            seed: 1,
            object_store: None,
            init_model: None,
            missing_parameter: MissingParameter::Fail,
            passes: Some(2),
            batch_size: 10.try_into().ok(),
            checkpoint_period: 4.try_into().ok(),
            replay_memory: 1 << 30,
            saving_period: None,
            keeps_one_pass: false,
            looks_ahead: true,
            threads: 1.try_into().unwrap(),
            gpus: None,
            allows_other_gpus: false,
        };
        Self { options, scratch }
    }

    pub fn edit_model(&mut self, from: &str, to: &str) {
        let text = fs::read_to_string(&self.options.model).unwrap();
        assert!(text.contains(from));
        self.options.model = self.scratch.path().join("model.toml");
        fs::write(&self.options.model, text.replace(from, to)).unwrap();
    }

    /// Prepares a rank without any pserver to ask.
    pub fn prepare(&self, rank: u32) -> Result<Prepared> {
        Trainer::prepare(
            Options { worker: rank, ..self.options.clone() },
            JobLocation::InFolder(self.scratch.path()),
        )
    }

    pub fn run_rank(
        &self,
        rank: u32,
        shards: &[Address],
        mut observe: impl FnMut(Progress),
    ) -> Result<TrainingReport> {
        let mut client = ClientOptions::new(shards.to_vec(), rank);
        client.workers = Some(self.options.workers);
        client.replay_memory = self.options.replay_memory;
        let mut client = Client::connect(&client, &network())?;
        let options = Options { worker: rank, ..self.options.clone() };
        let Prepared::Ready(trainer) =
            Trainer::prepare(options, JobLocation::Running(&mut client))?
        else {
            panic!("the job has finished")
        };
        trainer.run(&mut client, |event| {
            if let TrainingEvent::Step(progress) = event {
                observe(progress);
            }
        })
    }

    /// Runs a rank until it has pushed `step`, and then drops its client without a goodbye.
    pub fn kill_rank_at(&self, step: u64, rank: u32, shards: &[Address]) {
        struct Killed;
        let observe = |progress: Progress| {
            if progress.step == step {
                panic::resume_unwind(Box::new(Killed));
            }
        };
        let outcome =
            panic::catch_unwind(AssertUnwindSafe(|| self.run_rank(rank, shards, observe)));
        assert!(outcome.is_err_and(|payload| payload.is::<Killed>()));
    }

    /// Runs the ranks above 0 undisturbed, while the closure `rank_0` runs rank 0. Returns the
    /// results by rank.
    pub fn run_with_other_ranks(
        &self,
        shards: &[Address],
        rank_0: impl FnOnce() -> Result<TrainingReport>,
    ) -> Vec<Result<TrainingReport>> {
        thread::scope(|scope| {
            let others: Vec<_> = (1..self.options.workers.get())
                .map(|rank| scope.spawn(move || self.run_rank(rank, shards, drop)))
                .collect();
            [rank_0()]
                .into_iter()
                .chain(others.into_iter().map(|rank| rank.join().unwrap()))
                .collect()
        })
    }

    /// Runs the job undisturbed, and returns rank 0's report.
    pub fn run(&self, shards: usize) -> TrainingReport {
        let shards = Shard::start(shards);
        let addresses = Shard::addresses(&shards);
        let reports = self.run_with_other_ranks(&addresses, || self.run_rank(0, &addresses, drop));
        reports.into_iter().collect::<Result<Vec<_>>>().unwrap().remove(0)
    }

    pub fn model(&self) -> Vec<u8> {
        fs::read(self.options.model_path()).unwrap()
    }
}
