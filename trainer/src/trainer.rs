//! One rank's life: check the inputs, join the job, train, save, test, and record the result.

use std::path::PathBuf;

use outrigger_pserver::{Client, Job, Period, Resume};
use serde::{Deserialize, Serialize};

use crate::data::{Dataset, Encoding, Files, Order, Request, Share};
use crate::error::{Error, Place, Result};
use crate::evaluate::evaluate;
use crate::export::{self, Description};
use crate::folder::{Folder, to_json};
use crate::metrics::Metrics;
use crate::model::{Graph, ModelFile};
use crate::options::Options;
use crate::settings::Settings;
use crate::steps::{Progress, State, Steps};

const MODEL_NAME: &str = "model.safetensors";
const RUN_NAME: &str = "run.json";
const REPORT_NAME: &str = "result.json";

/// What a finished job came to.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Report {
    /// The steps that changed the weights.
    pub steps: u64,
    /// The samples of all ranks in all passes.
    pub samples: u64,
    /// The connections that this rank's last process made anew.
    pub reconnects: u64,
    /// The steps that it sent again.
    pub replayed_steps: u64,
    /// The times that it went back to a checkpoint.
    pub restarts: u64,
    /// The times that it found a shard restarted.
    pub shard_restarts: u64,
    /// The frames on its connections that failed their checks.
    pub damaged_frames: u64,
    /// The time from its lost connections until training had got as far again.
    pub seconds_lost: f64,
    /// The result on the test data. Only rank 0 has any.
    pub test: Metrics,
}

/// What [`Trainer::prepare`] found.
pub enum Prepared {
    /// There is training to do, or to continue.
    Ready(Box<Trainer>),
    /// An earlier run finished this very job. Only [`Client::goodbye`] may be left to do.
    Finished(Report),
}

/// A rank whose inputs have all been read and found good.
pub struct Trainer {
    options: Options,
    settings: Settings,
    folder: Folder,
    model: ModelFile,
    graph: Graph,
    train_set: Dataset,
    test_set: Option<Dataset>,
}

impl Options {
    /// Where rank 0 saves the model.
    pub fn model_path(&self) -> PathBuf {
        self.save_dir.join(MODEL_NAME)
    }
}

impl Trainer {
    /// Reads the model file and all the data, or finds them in an earlier run's cache.
    pub fn prepare(options: Options) -> Result<Prepared> {
        let model = ModelFile::read(&options.model)?;
        let train_files = Files::digest(&options.train_data)?;
        let test_files = Files::digest(if options.rank == 0 { &options.test_data } else { &[] })?;
        let settings = Settings::new(&options, &model.spec, &train_files, &test_files);

        let folder = Folder::open(&options.save_dir, options.rank)?;
        settings.check_folder(&folder)?;
        if let Some(report) = folder.read_json(REPORT_NAME)? {
            if options.rank > 0 || options.model_path().exists() {
                return Ok(Prepared::Finished(report));
            }
            let model = Place::file(&options.model_path());
            tracing::warn!(
                "the job has finished, but {model} is gone; asking the pservers for the weights"
            );
        }

        let share = Share { rank: options.rank, ranks: options.trainers.get() };
        let request = Request { options: options.data.clone(), ..Request::default() };
        let train_set = Dataset::for_training(&train_files, &request, None, share, &folder)?;
        let encoding = train_set.encoding();
        encoding.log();
        let graph = Graph::new(&model, encoding.layout(), encoding.classes.len())?;
        let test_set = (!test_files.is_empty())
            .then(|| Dataset::for_testing(&test_files, &request, encoding, &folder))
            .transpose()?;
        Ok(Prepared::Ready(Box::new(Self {
            options,
            settings,
            folder,
            model,
            graph,
            train_set,
            test_set,
        })))
    }

    /// Deletes this rank's result, so that it takes part again in a job that turned out unfinished.
    pub fn forget_result(options: &Options) -> Result<()> {
        let path = Folder::open(&options.save_dir, options.rank)?.path().join(REPORT_NAME);
        std::fs::remove_file(&path).map_err(Error::storage(&path))
    }

    /// The number of the last [`Progress::step`].
    pub fn steps(&self) -> u64 {
        self.largest_share()
            .div_ceil(self.settings.batch_size as u64)
            .saturating_mul(self.settings.passes)
    }

    /// Sees the job through, from wherever the shards have it, and shows `observe` each step.
    ///
    /// The client must have this trainer's rank.
    pub fn run(self, client: &mut Client, mut observe: impl FnMut(Progress)) -> Result<Report> {
        assert_eq!(client.rank(), self.options.rank);
        if let Some(run) = self.folder.read_json(RUN_NAME)? {
            client.expect_run(run);
        }
        let encoding = self.agree_on_encoding(client)?;
        let resume = client.join(&self.job(&encoding))?;
        self.settings.store(&self.folder)?;
        self.folder.write_json(RUN_NAME, &resume.run)?;

        let report =
            self.persevere(client, resume, &encoding, &mut observe).inspect_err(|error| {
                // The others can wait for a restart, but not for one that would fail in the same way.
                if matches!(error, Error::Foreign { .. } | Error::NonFiniteScore { .. }) {
                    client.abort(error.severity(), &error.to_string());
                }
            })?;
        self.folder.write_json(REPORT_NAME, &report)?;
        client.goodbye();
        self.test_set.iter().chain([&self.train_set]).for_each(Dataset::remove);
        Ok(report)
    }

    fn agree_on_encoding(&self, client: &mut Client) -> Result<Encoding> {
        let own = self.train_set.encoding();
        if self.options.rank == 0 {
            return Ok(own.clone());
        }
        let job = client.published_job()?;
        self.settings.check_published(&job.settings)?;
        let published = serde_json::from_slice(&job.description).ok();
        published
            .filter(|published| own.is_interchangeable_with(published))
            .ok_or(Error::Foreign { what: "encoding" })
    }

    fn job(&self, encoding: &Encoding) -> Job {
        Job {
            trainers: self.options.trainers.get(),
            seed: self.options.seed,
            tables: self.graph.parameters.iter().map(|parameter| parameter.table.clone()).collect(),
            checkpoint_period: match self.options.checkpoint_period {
                Some(period) => Period::Exactly(period.get()),
                None => Period::fitting(self.push_bytes(), self.options.replay_memory),
            },
            settings: self.settings.shared.clone(),
            description: to_json(encoding).into_bytes(),
        }
    }

    fn largest_share(&self) -> u64 {
        self.train_set.size().records.div_ceil(self.options.trainers.get().into())
    }

    /// The size of a push for an average batch in which no key repeats.
    fn push_bytes(&self) -> u64 {
        let size = self.train_set.size();
        let keys = size.keys.div_ceil(size.records)
            * self.largest_share().min(self.settings.batch_size as u64);
        let bytes = self.graph.parameters.iter().map(|parameter| {
            let values = (parameter.len() as u64).saturating_mul(size_of::<f32>() as u64);
            if parameter.is_sparse() {
                keys.saturating_mul(size_of::<u64>() as u64 + values)
            } else {
                values
            }
        });
        bytes.fold(0, u64::saturating_add)
    }

    /// Completes the job, starting over from a checkpoint as often as the client must.
    fn persevere(
        &self,
        client: &mut Client,
        mut resume: Resume,
        encoding: &Encoding,
        observe: &mut dyn FnMut(Progress),
    ) -> Result<Report> {
        loop {
            match self
                .train(client, &resume, encoding, observe)
                .and_then(|()| self.conclude(client, encoding))
            {
                Err(Error::Pserver(outrigger_pserver::Error::StartOver)) => {
                    resume = client.resume()?
                }
                outcome => return outcome,
            }
        }
    }

    fn train(
        &self,
        client: &mut Client,
        resume: &Resume,
        encoding: &Encoding,
        observe: &mut dyn FnMut(Progress),
    ) -> Result<()> {
        let mut state = State::decode(&resume.state)?;
        if !resume.finished {
            let order = Order::Shuffled { seed: self.options.seed, rank: self.options.rank };
            let sampler = self.train_set.sampler(encoding, order);
            Steps::new(&self.graph, &self.settings, sampler).run(client, &mut state, observe)?;
        }
        Ok(client.finish(|| state.encode())?)
    }

    /// Saves and tests the last version. That is durable by now, so a failure here costs no training.
    fn conclude(&self, client: &mut Client, encoding: &Encoding) -> Result<Report> {
        let totals = client.pull(&[])?;
        if self.options.rank == 0 {
            let description = Description::new(self.options.seed, &self.model.spec, encoding);
            export::save(
                client,
                &self.graph,
                &description,
                &self.folder,
                &self.options.model_path(),
            )?;
        }
        let test = match &self.test_set {
            Some(test_set) => {
                let sampler = test_set.sampler(encoding, Order::AsInFiles);
                evaluate(client, &self.graph, sampler, self.settings.batch_size)?
            }
            None => Metrics::default(),
        };
        let stats = client.stats();
        Ok(Report {
            steps: totals.updates,
            samples: totals.total_weight,
            reconnects: stats.reconnects,
            replayed_steps: stats.replayed_steps,
            restarts: stats.restarts,
            shard_restarts: stats.shard_restarts,
            damaged_frames: stats.damaged_frames,
            seconds_lost: stats.time_lost.as_secs_f64(),
            test,
        })
    }
}
