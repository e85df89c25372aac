//! Takes a worker through a job: join, load, train, test and save after passes, record the result.

use std::fs;
use std::num::{NonZeroU64, NonZeroUsize};
use std::path::Path;

use outrigger_pserver::{Client, FailureKind, Pool, Resume};

use crate::batch_source::BatchSource;
use crate::best_pass::BestPass;
use crate::data::{Dataset, Order};
use crate::engine::Engine;
use crate::error::{Error, Location, Result};
use crate::evaluate::evaluate;
use crate::event::{Recovery, TrainingEvent};
use crate::metrics::Metrics;
use crate::options::Options;
use crate::run_record::RunRecord;
use crate::steps::{RankState, Stage, TrainingLoop, report_recovery};
use crate::trainer::{REPORT_FILE_NAME, Trainer, TrainingReport, UPLOAD_FILE_NAME};
use crate::weights::best_model::{self, OutgoingModel};
use crate::weights::{self, LoadPlan};

impl Trainer {
    /// Runs the job to its end, from the step that the shards have reached, and tells `observe`
    /// what happens.
    ///
    /// The client's options must have the same `worker` and `workers` as the trainer's.
    pub fn run(
        mut self,
        client: &mut Client,
        mut observe: impl FnMut(TrainingEvent),
    ) -> Result<TrainingReport> {
        let engine = Engine::new(&self.graph, &self.options)?;
        let earlier_run = RunRecord::read(&self.folder)?;
        earlier_run.restrict(client, &self.folder)?;
        client.allow_extra_checkpoints();
        let resume = client.join(&self.job)?;
        assert_eq!(client.ranks(), self.options.ranks());
        let states = RankState::of_each_rank(&resume)?;
        if !resume.finished {
            let platforms = states.iter().filter_map(|state| state.platform.clone());
            engine.platform.check(&self.folder, platforms, self.options.allows_other_gpus)?;
        }
        if let Some(pinned) = &states[0].own_files
            && let Some((train_set, files)) = self.reread_own_files(pinned)?
        {
            (self.train_sets, self.inputs.train) = (vec![train_set], Some(files));
        }
        self.inputs.store(&self.folder)?;
        self.settings.store(&self.folder)?;
        earlier_run.replace(&resume, &self.folder)?;

        let recovery = (earlier_run != RunRecord::Absent || resume.step > 0)
            .then_some(Recovery::TrainerRestarted);
        let load_plan = self.load_plan.take();
        let runner = JobRunner { trainer: &self, load_plan, client, engine, observe: &mut observe };
        let report = match runner.complete(resume, recovery) {
            Ok(report) => report,
            Err(error) => {
                // The other ranks can wait for a restart, but not for one that would fail again.
                if would_recur(&error) {
                    client.abort(error.severity(), &error.to_string());
                }
                return Err(error);
            }
        };
        if let Some(store) = self.options.object_store.as_ref().filter(|_| self.options.worker == 0)
        {
            weights::upload_model(&self.options.model_path(), store)?;
            self.folder.write_json(UPLOAD_FILE_NAME, &store.url)?;
        }
        self.folder.write_json(REPORT_FILE_NAME, &report)?;
        client.goodbye();
        if let Some(test_set) = &self.test_set {
            test_set.remove();
        }
        self.train_sets.iter().for_each(Dataset::remove);
        Ok(report)
    }

    fn batch_source<'a>(
        &'a self,
        sets: impl Iterator<Item = (&'a Dataset, Order)>,
    ) -> BatchSource<'a> {
        let (threads, pool) = match self.options.gpus {
            // One thread queues the work of all GPUs.
            Some(_) => (NonZeroUsize::MIN, Some(Pool::new())),
            None => (self.options.threads, None),
        };
        BatchSource::new(
            sets.map(|(data, order)| data.sampler(&self.description.encoding, order)).collect(),
            &self.graph.lookups,
            self.settings.batch_size,
            threads,
            pool,
        )
    }
}

/// Whether the error is this rank's own, and a restarted rank would meet it again.
fn would_recur(error: &Error) -> bool {
    matches!(
        error,
        Error::Foreign { .. }
            | Error::NonFiniteScore { .. }
            | Error::Input { .. }
            | Error::BatchTooLarge { .. }
            | Error::ConvolutionTooLarge { .. }
            | Error::GpuMemory { .. }
            | Error::NoCuda { .. }
    )
}

/// Adds to the error of a job that has diverged that its best pass is not lost.
fn mention_best_pass(mut error: Error) -> Error {
    use outrigger_pserver::Error::Aborted;
    if let Error::Pserver(Aborted { cause, kind: FailureKind::NonFinite, .. }) = &mut error {
        cause
            .push_str("; outrigger export can still write the best pass that the checkpoints hold");
    }
    error
}

/// Drives a rank that has joined its job through loading, training, testing and saving.
struct JobRunner<'a> {
    trainer: &'a Trainer,
    /// The starting model, from when it is opened until it has been sent.
    load_plan: Option<LoadPlan>,
    client: &'a mut Client,
    engine: Engine<'a>,
    observe: &'a mut dyn FnMut(TrainingEvent),
}

impl JobRunner<'_> {
    /// Completes the job, starting over from a checkpoint as often as the client must.
    fn complete(
        mut self,
        mut resume: Resume,
        mut recovery: Option<Recovery>,
    ) -> Result<TrainingReport> {
        loop {
            match self.train(&resume, recovery).and_then(|state| self.save_and_test(state)) {
                Err(Error::Pserver(outrigger_pserver::Error::StartOver)) => {
                    resume = self.client.resume()?;
                    recovery = Some(Recovery::StartedOver);
                }
                outcome => return outcome,
            }
        }
    }

    /// Loads the starting model if need be, and trains from `resume` to the end of the last pass.
    /// Returns the final state of the worker's first rank.
    fn train(&mut self, resume: &Resume, recovery: Option<Recovery>) -> Result<RankState> {
        let Trainer { options, settings, model, train_sets, stop_request, .. } = self.trainer;
        let mut states = RankState::of_each_rank(resume)?;
        states.iter_mut().for_each(|state| state.platform = Some(self.engine.platform.clone()));
        states[0].own_files = self.trainer.own_files().cloned();
        let load_plan = self.load_plan.take();
        // Only a checkpoint from before the first step of training has no state.
        if resume.state.is_empty() {
            let load_plan = match load_plan {
                Some(load_plan) => Some(load_plan),
                None => self.trainer.open_load_plan()?,
            };
            if let Some(load_plan) = load_plan {
                load_plan.send(self.client, resume.step)?;
            }
        }
        let step = self.client.pull(&[])?.updates;
        (self.observe)(
            recovery.map_or(TrainingEvent::Began, |cause| TrainingEvent::Recovered { step, cause }),
        );

        let orders = options.ranks().map(|rank| Order::Shuffled { seed: options.seed, rank });
        let mut training = TrainingLoop {
            source: self.trainer.batch_source(train_sets.iter().zip(orders)),
            stop_request,
            seed: options.seed,
            clip_norm: model.spec.regularization.clip_norm.map(|limit| limit.0),
            looks_ahead: options.looks_ahead,
            folder_for_platform: Some(&self.trainer.folder),
            reported: self.client.stats(),
        };
        let keeps_best = model.spec.training.keep_best.is_some();
        while !resume.finished
            && self.take_steps_between_passes(&training, &mut states)?
            && states[0].passes_done() < settings.passes
        {
            let has_best = keeps_best && states[0].passes_done() > 0;
            training
                .finish_pass(self.client, &mut self.engine, &mut states, self.observe)
                .map_err(|error| if has_best { mention_best_pass(error) } else { error })?;
            // Until this worker pushes again, a restart comes back to this point.
            let pass = states[0].passes_done();
            self.save_pass(pass)?;
            // The last pass is usually tested after the last checkpoint. With `keep_best`, that
            // checkpoint must name the best pass, so the test comes first.
            if pass < settings.passes || keeps_best {
                self.test_and_compare(pass, &mut states[0].best)?;
            }
            if pass < settings.passes && keeps_best {
                Stage::StoringModel { parts_sent: 0 }.enter(&mut states);
            }
        }
        for state in &states {
            self.client.finish(|| state.encode())?;
        }
        report_recovery(&mut training.reported, self.client, self.trainer.steps(), self.observe);
        Ok(states.swap_remove(0))
    }

    /// Takes what is left of the steps that store the best model and decide on an early stop. Returns
    /// whether the job goes on.
    fn take_steps_between_passes(
        &mut self,
        training: &TrainingLoop<'_>,
        states: &mut [RankState],
    ) -> Result<bool> {
        let Trainer { options, settings, model, .. } = self.trainer;
        let pass = states[0].passes_done();
        if let Stage::StoringModel { parts_sent } = states[0].stage {
            self.store_best_model(training, states, parts_sent)?;
            if let Some(patience) = &model.spec.training.patience {
                let best_pass = states[0].best.as_ref().map_or(0, |best| best.pass);
                let goes_on = options.worker == 0 && pass - best_pass < patience.get_ref().get();
                training.step_between_passes(self.client, states, Stage::Decided, None, goes_on)?;
            }
        }
        let stops = states[0].stage == Stage::Decided && !self.client.pull(&[])?.has_more;
        if stops {
            tracing::info!("stopping early, after pass {pass} of {}", settings.passes);
        }
        Stage::Training.enter(states);
        Ok(!stops)
    }

    /// Sends the model to the shards from `first_part` on, if the pass that has just ended is the best.
    /// Only rank 0 knows that, so the other ranks take empty steps for as long as it says.
    fn store_best_model(
        &mut self,
        training: &TrainingLoop<'_>,
        states: &mut [RankState],
        first_part: u64,
    ) -> Result<()> {
        let Trainer { graph, description, folder, .. } = self.trainer;
        let (pass, mut outgoing) = (states[0].passes_done(), None);
        if let Some(best) = states[0].best.as_mut().filter(|best| best.pass == pass) {
            let model = OutgoingModel::save(self.client, graph, description, folder)?;
            best.file_bytes = model.file_bytes();
            outgoing = Some(model);
        }
        let part_count = outgoing.as_ref().map_or(0, OutgoingModel::part_count);
        let mut part = first_part;
        // The pull comes first, since every push must follow its step's pull.
        while self.client.pull(&[])?.has_more || part == 0 {
            let write = outgoing.as_ref().map(|model| model.part(part, self.client)).transpose()?;
            part += 1;
            let stage = Stage::StoringModel { parts_sent: part };
            training.step_between_passes(self.client, states, stage, write, part < part_count)?;
        }
        Ok(())
    }

    /// Tests the weights after `pass`. With `keep_best`, rank 0 makes the pass the `best` if it beats
    /// that. A score that is not finite is only a warning, since another pass may do better.
    fn test_and_compare(&mut self, pass: u64, best: &mut Option<BestPass>) -> Result<()> {
        let metrics = match self.test(pass) {
            Err(error @ Error::NonFiniteScore { .. }) => {
                tracing::warn!("{error}");
                return Ok(());
            }
            tested => tested?,
        };
        let Trainer { model, options, .. } = self.trainer;
        let Some(key) = model.spec.training.keep_best.as_ref().filter(|_| options.worker == 0)
        else {
            return Ok(());
        };
        if best.is_none() && !key.get_ref().is_defined_in(&metrics) {
            let problem = "the test data leaves the metric of `keep_best` undefined, as one class alone does for AUC";
            return Err(model.refuse(key, problem.into()));
        }
        if key.get_ref().improves(&metrics, best.as_ref()) {
            let step = self.client.pull(&[])?.updates;
            *best = Some(BestPass { pass, step, metrics, file_bytes: 0 });
        }
        Ok(())
    }

    /// Saves an intermediate model, if one is due after `pass`. A failure to write is only a
    /// warning.
    fn save_pass(&mut self, pass: u64) -> Result<()> {
        let options = &self.trainer.options;
        if options.worker > 0 || options.saving_period.is_none_or(|period| pass % period != 0) {
            return Ok(());
        }
        let path = options.pass_model_path(pass);
        match self.save(&path) {
            Ok(()) => {
                tracing::info!("saved the model after pass {pass} as {}", Location::file(&path));
                if options.keeps_one_pass {
                    remove_saves_before(pass, options);
                }
            }
            Err(error @ Error::Storage { .. }) => {
                tracing::warn!(
                    "the model after pass {pass} is not saved, and training goes on: {error}"
                );
            }
            Err(error) => return Err(error),
        }
        Ok(())
    }

    fn save(&mut self, path: &Path) -> Result<()> {
        let Trainer { graph, description, folder, .. } = self.trainer;
        weights::save(self.client, graph, description, folder, path)
    }

    /// Tests the current weights and reports the result. A rank without test data returns empty
    /// metrics.
    fn test(&mut self, pass: u64) -> Result<Metrics> {
        let Some(test_set) = &self.trainer.test_set else { return Ok(Metrics::default()) };
        let source = self.trainer.batch_source([(test_set, Order::AsInFiles)].into_iter());
        let metrics = evaluate(self.client, &mut self.engine, source)?;
        let step = self.client.pull(&[])?.updates;
        (self.observe)(TrainingEvent::Tested { pass, step, metrics });
        Ok(metrics)
    }

    /// Saves the job's model, and tests it unless it is that of the best pass. The last checkpoint is
    /// written by now, so a failure here loses no training.
    fn save_and_test(&mut self, state: RankState) -> Result<TrainingReport> {
        let Trainer { options, graph, folder, train_sets, test_set, .. } = self.trainer;
        let totals = self.client.pull(&[])?;
        let path = &options.model_path();
        if let Some(best) = state.earlier_best() {
            best_model::save(self.client, graph, best.file_bytes, folder, path)?;
        } else if options.worker == 0 {
            self.save(path)?;
        }
        let (best_pass, test) = match &state.best {
            Some(best) => (Some(best.pass), best.metrics),
            None => (None, self.test(state.passes_done())?),
        };
        let stats = self.client.stats();
        Ok(TrainingReport {
            steps: totals.updates,
            samples: totals.total_weight,
            skipped_lines: test_set
                .iter()
                .chain(&train_sets[..1])
                .map(|set| set.size().skipped)
                .sum(),
            reconnects: stats.reconnects,
            replayed_steps: stats.replayed_steps,
            restarts: stats.restarts,
            shard_restarts: stats.shard_restarts,
            damaged_frames: stats.damaged_frames,
            seconds_lost: stats.time_lost.as_secs_f64(),
            test,
            best_pass,
        })
    }
}

/// Removes the intermediate models of earlier passes. Only the model file is removed from each
/// folder, and then the folder if it is empty.
fn remove_saves_before(pass: u64, options: &Options) {
    let period = options.saving_period.map_or(1, NonZeroU64::get);
    let saves = (1..pass / period).map(|number| options.pass_model_path(number * period));
    for path in saves.filter(|path| path.exists()) {
        if let Err(cause) = fs::remove_file(&path) {
            tracing::warn!("cannot remove {}: {cause}", Location::file(&path));
        } else if let Some(folder) = path.parent() {
            let _ = fs::remove_dir(folder);
        }
    }
}
