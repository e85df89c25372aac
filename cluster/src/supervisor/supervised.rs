//! One process through all its runs: when it is restarted, and when it is given up.

use std::ffi::{OsString, c_int};
use std::net::SocketAddr;
use std::os::unix::process::ExitStatusExt;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};
use std::{io, mem, thread};

use outrigger_transport::Severity;

use super::child::RunningChild;
use super::exit::{self, RestartDecision};
use super::restarts::{Measure, Progress, Restart, RestartBudget};
use crate::events::FlipRequest;
use crate::failure::{Failure, FailureKind};
use crate::log::{self, LogLevel, LogRecord};
use crate::process::Process;

/// How long a child may take to die of SIGKILL. Freeing a large table takes a while, but a child
/// that waits for a hung disk or device never dies.
const KILL_TIMEOUT: Duration = Duration::from_secs(60);
/// A failure's line is cut to this, so that it fits a message to the other nodes.
const MAX_FAILURE_BYTES: usize = 4000;

/// A pserver, a trainer or a bench server that a supervisor keeps alive.
pub struct SupervisedProcess {
    pub process: Process,
    pub arguments: Vec<OsString>,
    /// The first address on which the process has listened.
    pub address: Option<SocketAddr>,
    /// The lines that the latest run has printed as its result.
    pub output: Vec<String>,
    pub restarts: u64,
    /// The step of the newest checkpoint that a pserver has reported.
    pub checkpoint: u64,
    /// The process and its host, as failures name them: `trainer 1 on node7`.
    name: String,
    /// `None` if a crash is never restarted.
    budget: Option<RestartBudget>,
    /// Set once the process is no longer needed, or has been given up.
    is_retired: bool,
    state: ProcessState,
}

/// Where a supervised process is in its life.
enum ProcessState {
    /// Waiting to be started at this time.
    Scheduled(Instant),
    Running(CurrentRun),
    /// Exited with status 0.
    Finished,
    /// Ended in another way, and will not be restarted.
    Terminated,
}

/// The current run of a process.
struct CurrentRun {
    id: u64,
    child: RunningChild,
    /// Why the run ends, once that is known.
    ending: Option<ExitReason>,
    /// Whether the supervisor's owner has paused the child on purpose.
    is_paused: bool,
    /// Gets the time of the bit flip that the child has been asked for and has yet to report.
    pending_flip: Option<Sender<Instant>>,
}

/// Why a run ends.
enum ExitReason {
    /// The child has reported this failure, and is exiting.
    Reported(Failure),
    /// The supervisor has killed the child, which had been frozen for this long.
    Frozen(Duration),
    /// The supervisor's owner has injected the fault that ends the child.
    Injected,
}

/// How a process ends for good.
pub enum FinalOutcome {
    Finished,
    Failed(Failure),
}

impl SupervisedProcess {
    pub fn new(
        process: Process,
        arguments: Vec<OsString>,
        host: Option<&str>,
        max_restarts: Option<u32>,
    ) -> Self {
        Self {
            process,
            arguments,
            address: None,
            output: Vec::new(),
            restarts: 0,
            checkpoint: 0,
            name: host.map_or_else(|| process.to_string(), |host| format!("{process} on {host}")),
            budget: max_restarts.map(RestartBudget::new),
            is_retired: false,
            state: ProcessState::Scheduled(Instant::now()),
        }
    }

    pub fn is_due(&self, now: Instant) -> bool {
        matches!(self.state, ProcessState::Scheduled(at) if now >= at)
    }

    pub fn is_running(&self) -> bool {
        self.run().is_some()
    }

    pub fn is_active(&self) -> bool {
        matches!(self.state, ProcessState::Scheduled(_) | ProcessState::Running(_))
    }

    pub fn has_finished(&self) -> bool {
        matches!(self.state, ProcessState::Finished)
    }

    /// Whether no child is alive. The pipes of the last one may still hold unread events.
    pub fn has_exited(&mut self) -> bool {
        self.run_mut().is_none_or(|run| run.child.exit_status().is_some())
    }

    /// The id of the current run.
    pub fn run(&self) -> Option<u64> {
        match &self.state {
            ProcessState::Running(run) => Some(run.id),
            _ => None,
        }
    }

    pub fn retire(&mut self) {
        self.is_retired = true;
        if let ProcessState::Scheduled(_) = self.state {
            self.state = ProcessState::Terminated;
        }
    }

    /// Retires the process, and sends it `signal`.
    pub fn stop(&mut self, signal: c_int) {
        self.retire();
        if let Some(run) = self.run_mut() {
            run.child.signal(signal);
            // A stopped process handles no signal until it continues.
            run.child.signal(libc::SIGCONT);
        }
    }

    /// Kills the child, waits for its death, and says whether the signal was what ended it.
    pub fn inject_kill(&mut self) -> bool {
        let Some(run) = self.run_mut() else { return false };
        if run.ending.is_some() || !run.child.signal(libc::SIGKILL) {
            return false;
        }
        let start = Instant::now();
        while start.elapsed() < KILL_TIMEOUT {
            match run.child.exit_status() {
                Some(status) if status.signal() != Some(libc::SIGKILL) => return false,
                Some(_) => break,
                None => thread::sleep(Duration::from_micros(200)),
            }
        }
        run.ending = Some(ExitReason::Injected);
        true
    }

    pub fn inject_pause(&mut self) -> bool {
        let Some(run) = self.run_mut() else { return false };
        run.is_paused = run.child.pause();
        run.is_paused
    }

    pub fn resume(&mut self) {
        if let Some(run) = self.run_mut() {
            run.child.resume();
            run.is_paused = false;
        }
    }

    pub fn inject_flip(&mut self, request: FlipRequest) -> Option<Receiver<Instant>> {
        let run = self.run_mut()?;
        // With one request at a time, the pipe of a stopped child never fills.
        if run.ending.is_some() || run.pending_flip.is_some() || !run.child.request_flip(request) {
            return None;
        }
        let (sender, receiver) = mpsc::channel();
        run.pending_flip = Some(sender);
        Some(receiver)
    }

    /// Handles a child's report that it has flipped a bit at the time `at`.
    pub fn handle_flip(&mut self, at: Instant) {
        if let Some(sender) = self.run_mut().and_then(|run| run.pending_flip.take()) {
            let _ = sender.send(at);
        }
    }

    /// Records the start of run `id`. A failure to start counts as a crash.
    pub fn handle_start(
        &mut self,
        id: u64,
        child: io::Result<RunningChild>,
        furthest_step: u64,
    ) -> Option<FinalOutcome> {
        self.output.clear();
        match child {
            Ok(child) => {
                // Without a budget, the process is the private helper of a demo or a benchmark.
                if self.budget.is_some() {
                    tracing::info!(pid = child.id(), "started {}", self.process);
                }
                let run =
                    CurrentRun { id, child, ending: None, is_paused: false, pending_flip: None };
                self.state = ProcessState::Running(run);
                None
            }
            Err(cause) => {
                self.state = ProcessState::Terminated;
                self.handle_crash(
                    Failure::cannot("be started")(cause),
                    furthest_step,
                    Measure::Step,
                )
            }
        }
    }

    /// Handles a child's report of why it is about to exit. `log` gets the line for the shared log.
    pub fn handle_failure(
        &mut self,
        failure: Failure,
        log: impl FnOnce(LogRecord),
    ) -> Option<FinalOutcome> {
        let was_asked_to_stop = self.is_retired && matches!(failure.kind(), FailureKind::Signal(_));
        if !was_asked_to_stop {
            log(LogRecord::message(LogLevel::Error, &failure.to_string()));
        }
        let failure = exit::from_report(failure);
        match exit::decide_restart(&failure) {
            // There is no wait for the exit, which a hung disk could put off for ever.
            RestartDecision::GiveUp => self.give_up(failure),
            RestartDecision::Restart => {
                let run = self.run_mut().expect("only a running child reports");
                run.ending.get_or_insert(ExitReason::Reported(failure));
                None
            }
        }
    }

    /// Reaps a child that has closed its pipes, and schedules its restart if it gets one.
    pub fn handle_exit(&mut self, stderr: &[String], furthest_step: u64) -> Option<FinalOutcome> {
        let ProcessState::Running(run) = mem::replace(&mut self.state, ProcessState::Terminated)
        else {
            panic!("only a running child exits");
        };
        let status = run.child.reap();
        if status.success() {
            self.state = ProcessState::Finished;
            return Some(FinalOutcome::Finished);
        }
        if self.is_retired {
            return None;
        }
        let failure = match run.ending {
            Some(ExitReason::Injected) => {
                self.schedule_restart(Duration::ZERO);
                return None;
            }
            Some(ExitReason::Reported(failure)) => failure,
            Some(ExitReason::Frozen(time)) => {
                Failure::new(Severity::Transient, format!("frozen for {time:?}, and so killed"))
            }
            None => exit::from_status(status, stderr),
        };
        // A child that a signal has stopped exits with 128 plus the signal's number.
        let is_own_error = status.code().is_some_and(|code| code < 128);
        let is_failing_pserver = is_own_error && self.process.is_pserver();
        let measure = if is_failing_pserver { Measure::Checkpoint } else { Measure::Step };
        self.handle_crash(failure, furthest_step, measure)
    }

    /// Kills a child that is frozen, and gives up one that then does not die.
    pub fn check_liveness(&mut self, elapsed: Duration, timeout: Duration) -> Option<FinalOutcome> {
        let run = self.run_mut()?;
        let frozen_for = run.child.frozen_for(elapsed);
        // After an exit, the thread that reads the pipes has yet to reach their ends.
        if frozen_for < timeout || run.child.exit_status().is_some() {
            return None;
        }
        run.child.signal(libc::SIGKILL);
        run.ending.get_or_insert(if run.is_paused {
            ExitReason::Injected
        } else {
            ExitReason::Frozen(timeout)
        });
        if frozen_for < timeout + KILL_TIMEOUT {
            return None;
        }
        self.give_up(Failure::timeout(format!(
            "frozen, and still there {KILL_TIMEOUT:?} after SIGKILL; check that host's disks and devices"
        )))
    }

    /// Schedules a restart if the budget allows one, and otherwise gives the process up.
    fn handle_crash(
        &mut self,
        failure: Failure,
        furthest_step: u64,
        measure: Measure,
    ) -> Option<FinalOutcome> {
        let Some(budget) = &mut self.budget else { return self.give_up(failure) };
        let progress = Progress { step: furthest_step, checkpoint: self.checkpoint };
        match budget.record_crash(&failure.to_string(), progress, measure) {
            Ok(Restart { number, delay }) => {
                let (name, limit) = (&self.name, budget.limit());
                tracing::warn!(
                    "{name}: {failure}; restart {number} of at most {limit} in {delay:?}"
                );
                self.schedule_restart(delay);
                None
            }
            Err(line) => self.give_up(failure.with_line(line)),
        }
    }

    fn schedule_restart(&mut self, delay: Duration) {
        self.restarts += 1;
        self.state = ProcessState::Scheduled(Instant::now() + delay);
    }

    /// Retires the process. Only its first failure is reported.
    fn give_up(&mut self, failure: Failure) -> Option<FinalOutcome> {
        if self.is_retired {
            return None;
        }
        self.retire();
        let mut line = format!("{}: {failure}", self.name);
        log::truncate(&mut line, MAX_FAILURE_BYTES);
        Some(FinalOutcome::Failed(failure.with_line(line)))
    }

    fn run_mut(&mut self) -> Option<&mut CurrentRun> {
        match &mut self.state {
            ProcessState::Running(run) => Some(run),
            _ => None,
        }
    }
}
