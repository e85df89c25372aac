//! Takes a worker through a job: join, load, train, test and save after passes, record the result.

use std::fs;
use std::num::{NonZeroU64, NonZeroUsize};
use std::path::Path;

use outrigger_pserver::{Client, Pool, Resume};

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
use crate::steps::{RankState, TrainingLoop, report_recovery};
use crate::trainer::{REPORT_FILE_NAME, Trainer, TrainingReport, UPLOAD_FILE_NAME};
use crate::weights::{self, LoadPlan};

impl Trainer {
    /// Runs the job to its end, from the step that the shards have reached, and tells `observe`
    /// what happens.
    ///
    /// The client must have been made for the same worker of as many workers.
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
        let platforms = states.iter().filter_map(|state| state.platform.clone());
        engine.platform.bind(&self.folder, platforms, self.options.allows_other_gpus)?;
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
        let runner = JobRunner {
            trainer: &self,
            load_plan,
            client,
            engine,
            observe: &mut observe,
            tested_pass: None,
        };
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

/// Drives a rank that has joined its job through loading, training, testing and saving.
struct JobRunner<'a> {
    trainer: &'a Trainer,
    /// The starting model, from when it is opened until it has been sent.
    load_plan: Option<LoadPlan>,
    client: &'a mut Client,
    engine: Engine<'a>,
    observe: &'a mut dyn FnMut(TrainingEvent),
    /// The pass that was tested last, since the job last resumed.
    tested_pass: Option<u64>,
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
                    (recovery, self.tested_pass) = (Some(Recovery::StartedOver), None);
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
            reported: self.client.stats(),
        };
        if states[0].awaits_decision && !resume.finished {
            // The history has forgotten the test at this step. Repeating it changes no choice.
            self.test_pass(states[0].passes_done(), &mut states[0].best)?;
        }
        while !resume.finished
            && states[0].passes_done() < settings.passes
            && !training.must_stop_early(self.client, &mut states)?
        {
            training.finish_pass(self.client, &mut self.engine, &mut states, self.observe)?;
            // Until this worker pushes again, a restart comes back to this point.
            let pass = states[0].passes_done();
            self.save_pass(pass)?;
            if pass < settings.passes {
                self.test_pass(pass, &mut states[0].best)?;
                if let Some(patience) = settings.patience {
                    let best_pass = states[0].best.as_ref().map_or(0, |best| best.pass);
                    let goes_on = options.worker == 0 && pass - best_pass < patience;
                    training.send_decision(self.client, &mut states, goes_on)?;
                }
            }
        }
        for state in &states {
            self.client.finish(|| state.encode())?;
        }
        report_recovery(&mut training.reported, self.client, self.trainer.steps(), self.observe);
        Ok(states.swap_remove(0))
    }

    /// Tests a pass that need not be the last, and keeps its model if it is the `best` so far.
    fn test_pass(&mut self, pass: u64, best: &mut Option<BestPass>) -> Result<()> {
        let metrics = match self.test(pass) {
            Err(error @ Error::NonFiniteScore { .. }) => {
                tracing::warn!("{error}");
                return Ok(());
            }
            tested => tested?,
        };
        if self.is_best(&metrics, best.as_ref())? {
            let Trainer { folder, options, .. } = self.trainer;
            self.save(&BestPass::path(folder))?;
            *best = Some(BestPass::record(pass, metrics, folder, options)?);
        }
        Ok(())
    }

    /// Whether this rank keeps the best pass, and `metrics` beat those of the `best` so far.
    fn is_best(&self, metrics: &Metrics, best: Option<&BestPass>) -> Result<bool> {
        let Trainer { model, options, .. } = self.trainer;
        let Some(key) = model.spec.training.keep_best.as_ref().filter(|_| options.worker == 0)
        else {
            return Ok(false);
        };
        if best.is_none() && key.get_ref().merit(metrics).is_none() {
            let problem = "the test data leaves the metric of `keep_best` undefined, as one class alone does for AUC";
            return Err(model.refuse(key, problem.into()));
        }
        Ok(key.get_ref().improves(metrics, best))
    }

    /// Saves the best pass's model as the job's model. Returns that pass, and its metrics.
    fn save_best(&mut self, last_pass: u64, best: Option<BestPass>) -> Result<(u64, Metrics)> {
        let Trainer { folder, options, settings, .. } = self.trainer;
        if last_pass < settings.passes {
            tracing::info!("stopped early, after pass {last_pass} of {}", settings.passes);
        }
        if self.tested_pass != Some(last_pass) {
            match self.test(last_pass) {
                Err(error @ Error::NonFiniteScore { .. }) if best.is_some() => {
                    tracing::warn!("{error}")
                }
                tested => {
                    let metrics = tested?;
                    if self.is_best(&metrics, best.as_ref())? {
                        self.save(&options.model_path())?;
                        return Ok((last_pass, metrics));
                    }
                }
            }
        }
        let best = best.expect("the first pass with a metric is the best so far");
        best.publish(folder, options)?;
        Ok((best.pass, best.metrics))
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
        self.tested_pass = Some(pass);
        Ok(metrics)
    }

    /// Saves and tests the final weights. They are checkpointed by now, so a failure here loses no
    /// training.
    fn save_and_test(&mut self, state: RankState) -> Result<TrainingReport> {
        let Trainer { options, settings, train_sets, test_set, .. } = self.trainer;
        let totals = self.client.pull(&[])?;
        let (best_pass, test) = if options.worker > 0 {
            (None, self.test(settings.passes)?)
        } else if settings.keep_best.is_some() {
            let (pass, metrics) = self.save_best(state.passes_done(), state.best)?;
            (Some(pass), metrics)
        } else {
            self.save(&options.model_path())?;
            (None, self.test(settings.passes)?)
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
