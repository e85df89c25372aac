//! What a rank knows before it joins a job: its checked inputs, and the job that they make.
//!
//! A job that has begun has fixed its files, its encoding and its starting model. A rank that joins
//! such a job takes them from the job, and infers nothing anew.

use std::num::NonZeroU32;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use outrigger_pserver::{Client, Job, Period, Table};
use serde::{Deserialize, Serialize};

use crate::checked_inputs::CheckedInputs;
use crate::cuda;
use crate::data::{
    ContinuedModel, DataRequest, Dataset, EncodingSource, Files, PinnedFile, Weighting,
};
use crate::error::{Error, Location, Result};
use crate::folder::Folder;
use crate::json::to_json;
use crate::metrics::Metrics;
use crate::model::{Description, Graph, ModelFile};
use crate::option_names::{TEST_DATA, TRAIN_DATA};
use crate::options::{ObjectStore, Options};
use crate::pinned_inputs::PinnedInputs;
use crate::run_record::RunRecord;
use crate::settings::Settings;
use crate::weights::{LoadPlan, MissingParameter, StartingModel, best_model};

/// The file in a rank's folder that holds the [`TrainingReport`] of a finished job.
pub(crate) const REPORT_FILE_NAME: &str = "result.json";
/// The file in rank 0's folder that holds the URL under which the finished model was stored.
pub(crate) const UPLOAD_FILE_NAME: &str = "uploaded.json";
/// How long a rank with an empty folder waits for the pservers, to ask whether its job has begun.
/// If they are not up by then, the rank reads its data meanwhile, and so can report bad input
/// without them.
const FIRST_CONTACT_TIMEOUT: Duration = Duration::from_secs(3);

/// The result of a finished job, as one rank reports it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct TrainingReport {
    /// The steps that changed the weights.
    pub steps: u64,
    /// The samples of all ranks in all passes.
    pub samples: u64,
    /// The bad lines of the training and test data that were skipped on request.
    pub skipped_lines: u64,
    /// The number of times that this rank's last process reconnected to a shard.
    pub reconnects: u64,
    /// The number of steps that the process sent again.
    pub replayed_steps: u64,
    /// The number of times that the process went back to a checkpoint.
    pub restarts: u64,
    /// The number of times that the process found a shard restarted.
    pub shard_restarts: u64,
    /// The number of frames on the process's connections that failed their checks.
    pub damaged_frames: u64,
    /// The total time from each lost connection until training was back at the same step.
    pub seconds_lost: f64,
    /// The saved model's result on the test data. It is empty on every rank but 0.
    pub test: Metrics,
    /// With `keep_best`, the pass whose model was saved. Only rank 0 knows it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub best_pass: Option<u64>,
}

/// The outcome of [`Trainer::prepare`]: a trainer to run, or the report of a finished job.
pub enum Prepared {
    /// There is training to do, or to continue.
    Ready(Box<Trainer>),
    /// An earlier run finished this very job. Only [`Client::goodbye`] may be left to do.
    Finished(TrainingReport),
}

/// One worker of a job, ready to run: all its inputs have been read and checked.
pub struct Trainer {
    pub(crate) options: Options,
    pub(crate) settings: Settings,
    pub(crate) folder: Folder,
    pub(crate) model: ModelFile,
    pub(crate) inputs: PinnedInputs,
    /// The job as rank 0 defined it. Every rank holds the same job and `description`.
    pub(crate) job: Job,
    pub(crate) description: Description,
    pub(crate) graph: Graph,
    /// The starting model, if it has been opened already.
    pub(crate) load_plan: Option<LoadPlan>,
    /// The training data of each of the worker's ranks. There is at least one.
    pub(crate) train_sets: Vec<Dataset>,
    pub(crate) test_set: Option<Dataset>,
    pub(crate) stop_request: Arc<AtomicBool>,
}

/// Where [`Trainer::prepare`] looks for a job that has already begun.
pub enum JobLocation<'a> {
    /// Running pservers. The client has this rank, and has not joined.
    Running(&'a mut Client),
    /// A folder that holds the pservers' save directories, for a job whose pserver the caller starts
    /// afterwards.
    InFolder(&'a Path),
}

impl Trainer {
    /// Reads the model file and all the data, or finds them in an earlier run's cache.
    pub fn prepare(options: Options, pservers: JobLocation<'_>) -> Result<Prepared> {
        let url = options.object_store.as_ref().map(|store| store.url.clone());
        Self::read_inputs(options, pservers).map_err(|error| match (error, url) {
            // A new save directory alone would find the same job in the store.
            (cause @ Error::OtherJob { .. }, Some(url)) => {
                Error::OtherStoredJob { cause: Box::new(cause), url }
            }
            (error, _) => error,
        })
    }

    /// Once `request` is set, [`run`](Self::run) has all ranks write a checkpoint at the next step,
    /// and then fails with [`Error::Stopped`].
    pub fn stop_when(&mut self, request: Arc<AtomicBool>) {
        self.stop_request = request;
    }

    fn read_inputs(mut options: Options, mut pservers: JobLocation<'_>) -> Result<Prepared> {
        let model = ModelFile::read(&options.model, &options.overrides)?;
        if let Some(gpus) = &options.gpus {
            cuda::check(gpus)?;
        }
        // Report a wrong path now, before any wait for the pservers.
        Files::check_paths(&options.train_data, Some(&options.save_dir))?;
        let folder = Folder::open(&options.save_dir, options.worker)?;
        if options.takes_trainers_from_job {
            options.trainers = Settings::trainers_in(&folder)?.unwrap_or(options.trainers);
        }
        let checked = match PinnedInputs::in_folder(&folder)? {
            Some(pinned) => {
                Some(CheckedInputs::new(&options, &model, &folder, Some(pinned), None)?)
            }
            None => None,
        };
        if let Some(report) = folder.read_json(REPORT_FILE_NAME)? {
            let problem = if checked.as_ref().is_some_and(|checked| checked.is_folder_checked) {
                missing_result(&options, &folder)?
            } else {
                Some("its folder no longer shows that it was this very job".to_owned())
            };
            let Some(problem) = problem else {
                return Ok(Prepared::Finished(report));
            };
            tracing::warn!(
                "the job has finished, but {problem}; asking the pservers for the weights"
            );
        }
        let (stored_job, has_looked_up_job) = match &mut pservers {
            JobLocation::InFolder(directory) => {
                let in_store = || Job::stored_in(Path::new(&options.object_store.as_ref()?.url));
                (Job::stored_in_job_dir(directory).or_else(in_store), true)
            }
            // Rank 0's data decides how this rank reads its own.
            JobLocation::Running(client) if options.has_own_data && options.worker > 0 => {
                (Some(client.published_job()?), true)
            }
            JobLocation::Running(client) => {
                if RunRecord::has_joined(&folder)
                    || client.reaches_first_shard(FIRST_CONTACT_TIMEOUT)?
                {
                    (client.stored_job()?, true)
                } else {
                    (None, false)
                }
            }
        };
        // Rank 0 may not have published its job yet, or the pservers may not have been up. In
        // either case, ask again once the data has been read.
        let must_look_up_job = stored_job.is_none() && (options.worker > 0 || !has_looked_up_job);
        let mut trainer = Self::load(options, model, folder, checked, stored_job)?;
        if must_look_up_job && let JobLocation::Running(client) = pservers {
            let job = if trainer.options.worker > 0 {
                Some(client.published_job()?)
            } else {
                client.stored_job()?
            };
            if let Some(job) = job {
                trainer = trainer.switch_to_job(job)?;
            }
        }
        Ok(Prepared::Ready(Box::new(trainer)))
    }

    /// Reads and caches the data, and builds the graph. Without a `stored_job`, this also makes the
    /// job, as rank 0 would.
    fn load(
        mut options: Options,
        model: ModelFile,
        folder: Folder,
        mut checked: Option<CheckedInputs>,
        stored_job: Option<Job>,
    ) -> Result<Self> {
        if let Some(trainers) = stored_job.as_ref().and_then(|job| NonZeroU32::new(job.trainers))
            && options.takes_trainers_from_job
            && trainers != options.trainers
        {
            (options.trainers, checked) = (trainers, None);
        }
        let Options { workers, trainers, has_own_data, .. } = options;
        if options.ranks().is_empty() || (has_own_data && workers != trainers) {
            return Err(Error::WrongWorkers { trainers: trainers.get(), has_own_data });
        }
        let CheckedInputs { settings, train_files, test_files, mut start, pinned_start, .. } =
            match checked {
                Some(checked) => checked,
                None => CheckedInputs::new(&options, &model, &folder, None, stored_job.as_ref())?,
            };
        if let Some(job) = &stored_job {
            settings.check_published(&job.settings)?;
        }
        let request = data_request(&options, &model);
        let read_share = |rank, encoding_source: EncodingSource<'_>| {
            let (share, folder) = (options.share(rank), Folder::open(&options.save_dir, rank)?);
            Dataset::for_training(&train_files, &request, encoding_source, share, &folder)
        };
        let read_train_set = |encoding_source| read_share(options.ranks().start, encoding_source);
        let (description, train_set, mean_weight) = match &stored_job {
            Some(job) => {
                let (description, mean_weight) =
                    (description_of(job)?, PinnedInputs::in_job(&job.settings)?.mean_weight);
                let train_set = read_train_set(stored_encoding(&description, mean_weight))?;
                (description, train_set, mean_weight)
            }
            None => {
                if let (None, Some(pinned), Some(path)) =
                    (&start, &pinned_start, &options.init_model)
                {
                    start = Some(pinned.open(path)?);
                }
                let allows_lost_inputs_or_new_label =
                    options.missing_parameter != MissingParameter::Fail;
                let saved = start.as_ref().and_then(StartingModel::description);
                let train_set =
                    read_train_set(EncodingSource::Inferred(saved.map(|saved| ContinuedModel {
                        encoding: &saved.encoding,
                        allows_lost_inputs_or_new_label,
                        will_train: settings.passes > 0,
                    })))?;
                let mean_weight = train_set.mean_weight();
                (
                    Description::new(options.seed, &model, train_set.encoding().clone()),
                    train_set,
                    mean_weight,
                )
            }
        };
        let encoding = &description.encoding;
        encoding.log();
        let graph = Graph::new(&model, &encoding.layout())?;
        graph.log();
        if options.worker == 0 {
            check_criterion(&model, &graph, encoding.classes.len(), &test_files)?;
        }
        let load_plan = start
            .map(|start| start.plan(&graph, &description, options.missing_parameter))
            .transpose()?;
        let test_set = (!test_files.is_empty())
            .then(|| Dataset::for_testing(&test_files, &request, encoding, &folder))
            .transpose()?;
        let mut train_sets = vec![train_set];
        for rank in options.ranks().skip(1) {
            train_sets.push(read_share(rank, stored_encoding(&description, mean_weight))?);
        }
        let inputs = PinnedInputs {
            train: Some(train_files.pins()),
            test: Some(test_files.pins()),
            start: pinned_start,
            mean_weight,
        };
        let job = Job::new(options.trainers.get(), Vec::new());
        let mut trainer = Self {
            options,
            settings,
            folder,
            model,
            inputs,
            job,
            description,
            graph,
            load_plan,
            train_sets,
            test_set,
            stop_request: Arc::default(),
        };
        match stored_job {
            Some(job) => trainer.adopt(job)?,
            None => trainer.job = trainer.new_job(),
        }
        Ok(trainer)
    }

    /// Switches to a job that this rank learned of only after reading its data. Rank 0 reads
    /// everything again, to check its test files. Another rank does so only if the job has other
    /// files or another encoding.
    fn switch_to_job(mut self, job: Job) -> Result<Self> {
        if self.options.worker > 0 && self.settings.check_published(&job.settings).is_ok() {
            let description = description_of(&job)?;
            if description.encoding == self.description.encoding {
                self.description = description;
                self.adopt(job)?;
                return Ok(self);
            }
        }
        Self::load(self.options, self.model, self.folder, None, Some(job))
    }

    /// Makes an existing `job` this rank's job, if it has the right tables.
    fn adopt(&mut self, mut job: Job) -> Result<()> {
        let identity = |table: &Table| (table.name.clone(), table.shape);
        if !self.tables().iter().map(identity).eq(job.tables.iter().map(identity)) {
            return Err(Error::Foreign { what: "tables" });
        }
        // The shards refuse a period that differs from theirs.
        if let Some(period) = self.options.checkpoint_period {
            job.checkpoint_period = Period::Exactly(period.get());
        }
        self.job = job;
        Ok(())
    }

    /// Deletes this rank's result, so that it takes part again in a job that turned out unfinished.
    pub fn forget_result(options: &Options) -> Result<()> {
        let path = Folder::open(&options.save_dir, options.worker)?.path().join(REPORT_FILE_NAME);
        match std::fs::remove_file(&path) {
            Err(cause) if cause.kind() == std::io::ErrorKind::NotFound => Ok(()),
            removed => removed.map_err(Error::storage(&path)),
        }
    }

    /// The number of steps in the whole job, which is the last
    /// [`Progress::step`](crate::Progress::step).
    pub fn steps(&self) -> u64 {
        self.records_in_largest_share()
            .div_ceil(self.settings.batch_size as u64)
            .saturating_mul(self.settings.passes)
    }

    /// The files that only this rank reads. The job does not list them, so they go into the rank's
    /// state.
    pub(crate) fn own_files(&self) -> Option<&Vec<PinnedFile>> {
        self.inputs.train.as_ref().filter(|_| self.options.has_own_data && self.options.worker > 0)
    }

    /// Reads the `pinned` files, which the checkpoints record for this rank. Returns `None` if the
    /// rank has read those very files already.
    pub(crate) fn reread_own_files(
        &self,
        pinned: &[PinnedFile],
    ) -> Result<Option<(Dataset, Vec<PinnedFile>)>> {
        let digests =
            |files: &[PinnedFile]| files.iter().map(|file| file.digest.clone()).collect::<Vec<_>>();
        if self.own_files().is_none_or(|ours| digests(ours) == digests(pinned)) {
            return Ok(None);
        }
        let Self { options, model, folder, .. } = self;
        let job = format!("trainer {}'s checkpoint", options.worker);
        let files = Files::find_pinned(
            &options.train_data,
            Some(&options.save_dir),
            pinned,
            TRAIN_DATA,
            &job,
        )?;
        let encoding_source = stored_encoding(&self.description, self.inputs.mean_weight);
        let train_set = Dataset::for_training(
            &files,
            &data_request(options, model),
            encoding_source,
            options.share(options.worker),
            folder,
        )?;
        Ok(Some((train_set, files.pins())))
    }

    /// Opens the starting model for a job that has not finished loading it.
    pub(crate) fn open_load_plan(&self) -> Result<Option<LoadPlan>> {
        let (Some(pinned), Some(path)) = (&self.inputs.start, &self.options.init_model) else {
            return Ok(None);
        };
        pinned
            .open(path)?
            .plan(&self.graph, &self.description, self.options.missing_parameter)
            .map(Some)
    }

    /// The tables of the graph's parameters, and with `keep_best` one for the best model.
    fn tables(&self) -> Vec<Table> {
        let schedule = self.model.spec.schedule.as_ref().map(|spec| spec.for_job(self.steps()));
        let scheduled = |mut table: Table| {
            table.schedule = schedule.clone().unwrap_or_default();
            table
        };
        let tables =
            self.graph.parameters.iter().map(|parameter| scheduled(parameter.table.clone()));
        let keeps_best = self.model.spec.training.keep_best.is_some();
        tables.chain(keeps_best.then(best_model::table)).collect()
    }

    /// Describes a new job to the shards: its tables, its checkpoint period and its settings.
    fn new_job(&self) -> Job {
        let mut job = Job::new(self.options.trainers.get(), self.tables());
        job.seed = self.options.seed;
        job.checkpoint_period = match self.options.checkpoint_period {
            Some(period) => Period::Exactly(period.get()),
            None => Period::fitting(self.push_bytes(), self.options.replay_memory),
        };
        job.settings =
            self.settings.shared.iter().cloned().chain([self.inputs.as_setting()]).collect();
        job.description = to_json(&self.description).into_bytes();
        job
    }

    /// The number of records that the rank with the largest share of the data reads.
    fn records_in_largest_share(&self) -> u64 {
        self.train_sets[0].size().records.div_ceil(self.options.share(0).ranks.into())
    }

    /// The size of a worker's pushes in one step, for average batches in which no key repeats.
    fn push_bytes(&self) -> u64 {
        let size = self.train_sets[0].size();
        let keys = size.keys.div_ceil(size.records)
            * self.records_in_largest_share().min(self.settings.batch_size as u64);
        let bytes = self.graph.parameters.iter().map(|parameter| {
            let values = (parameter.len() as u64).saturating_mul(size_of::<f32>() as u64);
            if parameter.is_sparse() {
                keys.saturating_mul(size_of::<u64>() as u64 + values)
            } else {
                values
            }
        });
        let most_ranks = self.options.trainers.get().div_ceil(self.options.workers.get());
        bytes.fold(0, u64::saturating_add).saturating_mul(most_ranks.into())
    }
}

/// Says which result of a finished job this rank has to produce again, if any.
fn missing_result(options: &Options, folder: &Folder) -> Result<Option<String>> {
    if options.worker > 0 {
        return Ok(None);
    }
    if StartingModel::open(&options.model_path()).is_err() {
        return Ok(Some(format!("{} is gone or damaged", Location::file(&options.model_path()))));
    }
    let Some(ObjectStore { url, .. }) = &options.object_store else { return Ok(None) };
    let is_stored = folder.read_json::<String>(UPLOAD_FILE_NAME)?.as_ref() == Some(url);
    Ok((!is_stored).then(|| format!("it was not stored in {url:?}")))
}

fn data_request(options: &Options, model: &ModelFile) -> DataRequest {
    DataRequest {
        spec: model.spec.data.clone(),
        options: options.data.clone(),
        needs: model.spec.needs(),
    }
}

fn description_of(job: &Job) -> Result<Description> {
    Description::parse(&job.description, Path::new(""))
        .map_err(|_| Error::Foreign { what: "encoding" })
}

/// Tells a data set to use the encoding and the sample weighting of an existing job.
fn stored_encoding(description: &Description, mean_weight: f64) -> EncodingSource<'_> {
    let weighting = if description.format == 1 {
        Weighting::AsWritten
    } else {
        Weighting::Relative { mean: mean_weight }
    };
    EncodingSource::Given { encoding: &description.encoding, weighting }
}

/// Refuses a `keep_best` whose metric the tests will not give.
fn check_criterion(model: &ModelFile, graph: &Graph, classes: usize, tests: &Files) -> Result<()> {
    let Some(criterion) = &model.spec.training.keep_best else { return Ok(()) };
    let problem = if tests.is_empty() {
        format!("`keep_best` compares the passes' tests, so it needs {TEST_DATA}")
    } else if !criterion.get_ref().applies_to(graph.loss, classes) {
        let metric = to_json(criterion.get_ref());
        format!("this model's tests give no {metric}; name another metric in `keep_best`")
    } else {
        return Ok(());
    };
    Err(model.refuse(criterion, problem))
}
