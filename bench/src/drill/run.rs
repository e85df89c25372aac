//! Runs the drill's job once, under faults or without.

use std::ffi::OsString;
use std::path::Path;
use std::time::Duration;
use std::{fs, io};

use outrigger_cluster::local_job::{JobCommands, LocalJob, TrainerCounts};
use outrigger_cluster::supervisor::{Notice, Supervisor};
use outrigger_cluster::{Failure, Process};
use serde::Deserialize;

use super::audit::Audit;
use super::injector::FaultInjector;
use super::schedule::DrillPlan;
use super::step_limit::StepLimit;
use super::timeline::FaultRecord;

/// How often the fault injector gets a turn.
const TICK: Duration = Duration::from_millis(5);
/// A loss may take this much longer than `reconnect_timeout` to heal, which leaves time for a scrub.
const HEALING_MARGIN: Duration = Duration::from_secs(30);

/// The job that a drill puts through faults.
pub enum DrillJob {
    /// The [`Workload`](super::Workload), which counts every update. The command line of its
    /// trainers has been given the path of [`StepLimit::file_in`] the run's folder.
    Counting(Vec<OsString>),
    /// The user's model, with this command line for its trainers. It ends with its data.
    Model(Vec<OsString>),
}

impl DrillJob {
    fn command(&self) -> &[OsString] {
        let (Self::Counting(command) | Self::Model(command)) = self;
        command
    }
}

/// The result of a run under faults.
pub struct DisturbedRun {
    /// The run's counts, and the digest of its result.
    pub audit: Audit,
    /// The faults that fired.
    pub timeline: Vec<FaultRecord>,
    /// The damaged frames that the trainers have reported.
    pub damage_reports: u64,
}

/// The keys of a trainer's report that the audit of a model needs.
#[derive(Deserialize)]
struct TrainerReport {
    steps: u64,
    samples: u64,
}

/// One run of a drill's job, in a folder of its own.
pub struct DrillRun<'a> {
    plan: &'a DrillPlan,
    processes: LocalJob<'a>,
    job: DrillJob,
    step_limit: StepLimit,
    /// A rank's audit with a finding, which ends the run.
    failed_audit: Option<Audit>,
}

impl<'a> DrillRun<'a> {
    /// Makes `folder`, and starts the pservers.
    pub fn start(
        supervisor: &'a mut Supervisor,
        commands: &'a dyn JobCommands,
        plan: &'a DrillPlan,
        job: DrillJob,
        folder: &Path,
    ) -> Result<Self, Failure> {
        fs::create_dir(folder).map_err(Failure::cannot(format_args!("make {folder:?}")))?;
        let processes = LocalJob::start(supervisor, commands, plan.pservers, folder.to_owned())?;
        let step_limit = StepLimit::new(StepLimit::file_in(folder));
        Ok(Self { plan, processes, job, step_limit, failed_audit: None })
    }

    /// Runs the job with no fault. A counting job takes `steps` steps.
    pub fn undisturbed(mut self, steps: u64) -> Result<Audit, Failure> {
        self.step_limit.end_at(steps).map_err(cannot_write_limit)?;
        let counts = TrainerCounts { ranks: self.plan.trainers, workers: self.plan.trainers };
        self.processes.start_trainers(self.job.command(), counts, &self.processes.pservers());
        while self.is_running() {
            self.poll()?;
        }
        self.audit()
    }

    /// Runs the job under the plan's faults, and calls `show` once it has recovered from each.
    pub fn under_faults(
        mut self,
        mut show: impl FnMut(&FaultRecord) -> Result<(), Failure>,
    ) -> Result<DisturbedRun, Failure> {
        let mut injector = FaultInjector::new(self.plan.clone(), self.job.command().to_vec());
        self.step_limit.keep_ahead_of(0).map_err(cannot_write_limit)?;
        injector.start_trainers(self.plan.trainers, &mut self.processes)?;

        let (mut may_inject, mut shown, mut damage_reports) = (false, 0, 0);
        while self.is_running() {
            match self.poll()? {
                Some(Notice::Step { process: Process::Trainer(rank), step, at }) => {
                    injector.note_step(rank, step, at);
                    self.step_limit.keep_ahead_of(step).map_err(cannot_write_limit)?;
                    may_inject = may_inject || self.are_checkpoints_large_enough();
                }
                Some(Notice::Damaged { frames }) => damage_reports += frames,
                _ => {}
            }
            if may_inject && self.is_running() {
                injector.turn(&mut self.processes)?;
                self.check_healing(&injector)?;
            }
            if injector.is_done() {
                self.step_limit.end_at(0).map_err(cannot_write_limit)?;
            }
            injector.recovered()[shown..].iter().try_for_each(&mut show)?;
            shown = injector.recovered().len();
        }
        let audit = self.audit()?;
        let timeline = injector.finish();
        timeline[shown..].iter().try_for_each(show)?;
        Ok(DisturbedRun { audit, timeline, damage_reports })
    }

    /// Fails if a loss does not heal, since the counting job would then run for ever. A model's job
    /// ends with its data, and the scrub of its files may take any time.
    fn check_healing(&self, injector: &FaultInjector) -> Result<(), Failure> {
        let timeout = self.processes.supervisor.reconnect_timeout().saturating_add(HEALING_MARGIN);
        match (&self.job, injector.unhealed_loss(timeout)) {
            (DrillJob::Counting(_), Some(loss)) => Err(Failure::timeout(format_args!(
                "the job has not healed within {timeout:.0?} after the drill {loss}; run it again \
                 with OUTRIGGER_LOG=debug to see its processes' lines"
            ))),
            _ => Ok(()),
        }
    }

    fn is_running(&self) -> bool {
        self.failed_audit.is_none() && self.processes.is_training()
    }

    /// Waits one tick for a notice, and keeps the audit of a rank that has ended with a finding.
    fn poll(&mut self) -> Result<Option<Notice>, Failure> {
        let notice = self.processes.poll(TICK)?;
        if let (Some(Notice::Finished(Process::Trainer(rank))), DrillJob::Counting(_)) =
            (&notice, &self.job)
        {
            let audits: Vec<Audit> = self.processes.result(*rank)?;
            self.failed_audit = audits.into_iter().find(|audit| !audit.findings.is_empty());
        }
        Ok(notice)
    }

    /// Ends the run without a wait for the pservers. One that was killed after a trainer's goodbye
    /// would stay for the whole `reconnect_timeout`.
    fn audit(self) -> Result<Audit, Failure> {
        if let Some(failed) = self.failed_audit {
            return Ok(failed);
        }
        match self.job {
            DrillJob::Model(_) => {
                let TrainerReport { steps, samples } = self.processes.result(0)?;
                Ok(Audit::of_model(steps, samples, self.processes.model_digest()?))
            }
            DrillJob::Counting(_) => {
                let workers = (0..self.processes.workers()).map(|it| self.processes.result(it));
                Ok(Audit::of_ranks(&workers.collect::<Result<Vec<Vec<_>>, _>>()?.concat()))
            }
        }
    }

    /// Whether every pserver's checkpoint has reached the size at which the faults begin.
    fn are_checkpoints_large_enough(&self) -> bool {
        let Some(min_bytes) = self.plan.min_checkpoint_bytes else { return true };
        let mut sizes = (0..self.plan.pservers).map(|index| self.processes.checkpoint_bytes(index));
        sizes.all(|size| size.is_some_and(|size| size >= min_bytes))
    }
}

fn cannot_write_limit(cause: io::Error) -> Failure {
    Failure::cannot("write the step limit in the drill's folder")(cause)
}
