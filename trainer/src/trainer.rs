//! What a rank knows before it joins a job: its checked inputs, and the job that they make.

use std::path::{Path, PathBuf};

use outrigger_pserver::{Client, Job, Period, Table};
use serde::{Deserialize, Serialize};

use crate::cuda;
use crate::data::{Dataset, Encoding, Files, Request};
use crate::error::{Error, Place, Result};
use crate::folder::Folder;
use crate::json::to_json;
use crate::metrics::Metrics;
use crate::model::{Description, Graph, ModelFile};
use crate::options::Options;
use crate::settings::Settings;
use crate::weights::{Import, MissingParameter, Start};

pub(crate) const REPORT_NAME: &str = "result.json";

/// What a finished job came to.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Report {
    /// The steps that changed the weights.
    pub steps: u64,
    /// The samples of all ranks in all passes.
    pub samples: u64,
    /// The bad lines of the training and test data that were skipped on request.
    pub skipped_lines: u64,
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
    pub(crate) options: Options,
    pub(crate) settings: Settings,
    pub(crate) folder: Folder,
    pub(crate) model: ModelFile,
    /// This rank's. Rank 0's becomes the job's.
    encoding: Encoding,
    pub(crate) graph: Graph,
    pub(crate) import: Option<Import>,
    pub(crate) train_set: Dataset,
    pub(crate) test_set: Option<Dataset>,
}

impl Trainer {
    /// Reads the model file and all the data, or finds them in an earlier run's cache.
    ///
    /// A rank above 0 that has data of its own needs its client, to learn how rank 0 reads data.
    pub fn prepare(options: Options, client: Option<&mut Client>) -> Result<Prepared> {
        let model = ModelFile::read(&options.model)?;
        options.gpus.as_ref().map(cuda::check).transpose()?;
        let digest = |paths: &[PathBuf]| Files::digest(paths, Some(&options.save_dir));
        let train_files = digest(&options.train_data)?;
        let test_files = digest(if options.rank == 0 { &options.test_data } else { &[] })?;
        let start = options.init_model.as_deref().map(Start::open).transpose()?;
        let settings = Settings::new(&options, &model, start.as_ref(), &train_files, &test_files);

        let folder = Folder::open(&options.save_dir, options.rank)?;
        settings.check_folder(&folder)?;
        if let Some(report) = folder.read_json(REPORT_NAME)? {
            if options.rank > 0 || Start::open(&options.model_path()).is_ok() {
                return Ok(Prepared::Finished(report));
            }
            let model = Place::file(&options.model_path());
            tracing::warn!(
                "the job has finished, but {model} is gone or damaged; asking the pservers for the weights"
            );
        }

        let leader = match client.filter(|_| options.has_own_data && options.rank > 0) {
            Some(client) => Some(published(client, &settings)?.1.encoding),
            None => None,
        };
        let request = Request {
            spec: model.spec.data.clone(),
            options: options.data.clone(),
            needs: model.spec.needs(),
        };
        // Weights mean what they meant only under their own encoding. If some may be missing, the
        // columns or classes may be new as well.
        let saved = start.as_ref().and_then(Start::description).map(|saved| &saved.encoding);
        let known = saved.filter(|_| options.missing_parameter == MissingParameter::Fail);
        let known = leader.as_ref().or(known);
        let train_set =
            Dataset::for_training(&train_files, &request, known, options.share(), &folder)?;
        let encoding = keep_if_possible(saved, train_set.encoding()).clone();
        encoding.log();
        let graph = Graph::new(&model, &encoding.layout())?;
        graph.log();
        let import = start
            .map(|start| start.plan(&graph, &encoding, options.missing_parameter))
            .transpose()?;
        let test_set = (!test_files.is_empty())
            .then(|| Dataset::for_testing(&test_files, &request, &encoding, &folder))
            .transpose()?;
        Ok(Prepared::Ready(Box::new(Self {
            options,
            settings,
            folder,
            model,
            encoding,
            graph,
            import,
            train_set,
            test_set,
        })))
    }

    /// Deletes this rank's result, so that it takes part again in a job that turned out unfinished.
    pub fn forget_result(options: &Options) -> Result<()> {
        let path = Folder::open(&options.save_dir, options.rank)?.path().join(REPORT_NAME);
        std::fs::remove_file(&path).map_err(Error::storage(&path))
    }

    /// The number of the last [`Progress::step`](crate::Progress::step).
    pub fn steps(&self) -> u64 {
        self.largest_share()
            .div_ceil(self.settings.batch_size as u64)
            .saturating_mul(self.settings.passes)
    }

    pub(crate) fn agree_on_job(&self, client: &mut Client) -> Result<(Job, Description)> {
        let describe = |encoding| Description::new(self.options.seed, &self.model, encoding);
        if self.options.rank == 0 {
            let description = describe(self.encoding.clone());
            return Ok((self.job(&description), description));
        }
        let (theirs, Description { encoding, .. }) = published(client, &self.settings)?;
        if !self.encoding.is_interchangeable_with(&encoding) {
            return Err(Error::Foreign { what: "encoding" });
        }
        let description = describe(encoding);
        let mut job = self.job(&description);
        if self.options.has_own_data {
            // These follow from the size of the data, and rank 0's decides.
            job.checkpoint_period = theirs.checkpoint_period;
            for (table, their_table) in job.tables.iter_mut().zip(theirs.tables) {
                table.schedule = their_table.schedule;
            }
        }
        Ok((job, description))
    }

    fn job(&self, description: &Description) -> Job {
        let schedule = self.model.spec.schedule.as_ref().map(|spec| spec.for_job(self.steps()));
        let scheduled = |mut table: Table| {
            table.schedule = schedule.clone().unwrap_or_default();
            table
        };
        let tables =
            self.graph.parameters.iter().map(|parameter| scheduled(parameter.table.clone()));
        let mut job = Job::new(self.options.trainers.get(), tables.collect());
        job.seed = self.options.seed;
        job.checkpoint_period = match self.options.checkpoint_period {
            Some(period) => Period::Exactly(period.get()),
            None => Period::fitting(self.push_bytes(), self.options.replay_memory),
        };
        job.settings = self.settings.shared.clone();
        job.description = to_json(description).into_bytes();
        job
    }

    fn largest_share(&self) -> u64 {
        self.train_set.size().records.div_ceil(self.options.share().ranks.into())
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
}

/// Waits for rank 0's job, and refuses one with other settings.
fn published(client: &mut Client, settings: &Settings) -> Result<(Job, Description)> {
    let job = client.published_job()?;
    settings.check_published(&job.settings)?;
    let description = Description::parse(&job.description, Path::new(""));
    Ok((job, description.map_err(|_| Error::Foreign { what: "encoding" })?))
}

/// Saved weights expect numbers to be scaled as they were then.
fn keep_if_possible<'a>(saved: Option<&'a Encoding>, inferred: &'a Encoding) -> &'a Encoding {
    let Some(saved) = saved else { return inferred };
    let Some(change) = inferred.change_from(saved) else { return saved };
    tracing::warn!(
        "the data and the model in --init_model_path differ in {change}, so its weights may meet \
         other inputs and classes than they were trained for"
    );
    inferred
}
