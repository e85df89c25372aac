//! The main loop of `launch`: starts the node's processes, and decides when the job is over.

use std::ffi::{OsString, c_int};
use std::time::{Duration, Instant};

use super::plan::Plan;
use super::rendezvous::{NodeStatus, Rendezvous};
use super::settings::{ENCRYPT, PORTS_NUM, PSERVERS, RDMA_TCP};
use super::token_file::TokenKeeper;
use crate::failure::{Failure, Origin};
use crate::process::Process;
use crate::supervisor::{Notice, Supervisor};

/// How often the loop looks at its deadlines and at the other nodes.
const TICK: Duration = Duration::from_millis(20);
/// How long trainers wait for this node's pservers to listen, before they start anyway.
const LISTEN_TIMEOUT: Duration = Duration::from_secs(60);
/// When a process reports that another one ended the job, this is how long the node waits for that
/// other process's own report. A rank takes up to 3 s to exit.
const FIRST_CAUSE_TIMEOUT: Duration = Duration::from_secs(6);
/// How long pservers may outlast the last trainer. One that missed a goodbye would wait for minutes.
const LINGER: Duration = Duration::from_secs(2);

/// Gives the command line of a process. The second argument is the pservers that trainers dial.
pub type CommandLines<'a> = &'a dyn Fn(Process, &[String]) -> Vec<OsString>;

/// One node's result of a finished job.
pub struct LaunchResult {
    /// What the node's first trainer printed. Empty on a node without a trainer.
    pub output: Vec<String>,
    /// The restarts on all nodes, as far as this node has heard.
    pub restarts: u64,
}

/// One node of a running job.
pub struct NodeRun<'a> {
    plan: &'a Plan,
    command_lines: CommandLines<'a>,
    supervisor: Supervisor,
    rendezvous: Rendezvous,
    started_at: Instant,
    has_started_trainers: bool,
    /// When the trainers of all nodes were first known to have finished.
    trained_at: Option<Instant>,
    /// The signal that has asked this node to stop.
    signal: Option<c_int>,
    /// Why this node ends the job.
    failure: Option<Failure>,
    /// The first report that another process has ended the job, and when it came.
    secondary_failure: Option<(Failure, Instant)>,
}

impl<'a> NodeRun<'a> {
    pub fn new(
        plan: &'a Plan,
        command_lines: CommandLines<'a>,
        supervisor: Supervisor,
        rendezvous: Rendezvous,
    ) -> Self {
        Self {
            plan,
            command_lines,
            supervisor,
            rendezvous,
            started_at: Instant::now(),
            has_started_trainers: false,
            trained_at: None,
            signal: None,
            failure: None,
            secondary_failure: None,
        }
    }

    /// Runs the node's processes until the job has finished or failed, or a signal has come.
    pub fn run(mut self, token_keeper: Option<TokenKeeper>) -> Result<LaunchResult, Failure> {
        for pserver in self.pservers() {
            self.supervisor.spawn(pserver, (self.command_lines)(pserver, &[]));
        }
        while !self.is_over() {
            self.start_trainers_when_ready();
            self.wait();
            self.check_deadlines();
            self.report(false);
        }
        // The first node removes the token's file once the others have said that they are leaving.
        drop(token_keeper);
        // SIGTERM would make the processes wait for a checkpoint, which a failed job cannot write.
        self.supervisor.stop_all(self.signal.unwrap_or(libc::SIGINT));
        self.report(true);
        while self.signal.is_none() && !self.rendezvous.may_leave() {
            if let Some(Notice::Interrupted(signal)) = self.supervisor.poll(TICK) {
                self.signal = Some(signal);
            }
            self.report(true);
        }
        self.into_result()
    }

    fn into_result(self) -> Result<LaunchResult, Failure> {
        // A scheduler answers one node's failure with a signal to all, so a failure comes first.
        if let Some(failure) = self.rendezvous.failure().or(self.failure.as_ref()) {
            // The failure may come from another node, so its exit status is limited to 1, 2 or 3.
            return Err(Failure::new(failure.severity(), failure));
        }
        if let Some(signal) = self.signal
            && !self.has_succeeded()
        {
            return Err(Failure::signal(signal).with_remedy("run the same command to carry on"));
        }
        let output = self.trainers().next().map(|first| self.supervisor.output(first).to_vec());
        Ok(LaunchResult {
            output: output.unwrap_or_default(),
            restarts: self.rendezvous.restarts().max(self.supervisor.restarts()),
        })
    }

    fn is_over(&self) -> bool {
        if self.signal.is_some() || self.failure.is_some() || self.rendezvous.failure().is_some() {
            return true;
        }
        let pservers_have_ended =
            self.pservers().all(|pserver| !self.supervisor.is_active(pserver));
        let has_lingered = self.trained_at.is_some_and(|at| at.elapsed() >= LINGER);
        self.has_succeeded() && (pservers_have_ended || has_lingered)
    }

    /// Whether this node's trainers have finished, and its pservers are no longer needed. They are
    /// needed until they finish, or until the trainers of all nodes have.
    fn has_succeeded(&self) -> bool {
        let has_finished = |process| self.supervisor.has_finished(process);
        self.trainers().all(has_finished)
            && (self.trained_at.is_some() || self.pservers().all(has_finished))
    }

    /// Trainers start after the pservers listen. A second launch of a running node then fails on
    /// the ports, before its trainers take the ranks of the first.
    fn start_trainers_when_ready(&mut self) {
        if self.has_started_trainers || self.secondary_failure.is_some() {
            return;
        }
        let pservers_are_up = self.started_at.elapsed() >= LISTEN_TIMEOUT
            || self.pservers().all(|pserver| self.supervisor.address(pserver).is_some());
        if !pservers_are_up {
            return;
        }
        let Some(pservers) = self.rendezvous.pservers() else { return };
        for trainer in self.trainers() {
            if trainer == Process::Trainer(0) {
                let list = pservers.join(",");
                tracing::info!(
                    "with the same {RDMA_TCP}, {ENCRYPT} and {PORTS_NUM}, `outrigger status` finds this job at {PSERVERS} {list}"
                );
            }
            self.supervisor.spawn(trainer, (self.command_lines)(trainer, pservers));
        }
        self.has_started_trainers = true;
    }

    /// Waits one tick for a notice from the supervisor, and records a failure or a signal.
    fn wait(&mut self) {
        match self.supervisor.poll(TICK) {
            Some(Notice::Failed(failure)) if failure.origin() == Origin::ThisProcess => {
                self.failure.get_or_insert(failure);
            }
            Some(Notice::Failed(failure)) => {
                self.supervisor.suspend_restarts();
                self.secondary_failure.get_or_insert((failure, Instant::now()));
            }
            Some(Notice::Interrupted(signal)) => self.signal = Some(signal),
            _ => {}
        }
    }

    fn check_deadlines(&mut self) {
        if let Some((failure, since)) = &self.secondary_failure
            && (self.signal.is_some() || since.elapsed() >= FIRST_CAUSE_TIMEOUT)
        {
            self.failure.get_or_insert_with(|| failure.clone());
        }
        if let Err(failure) = self.rendezvous.check_deadline() {
            self.failure.get_or_insert(failure);
        }
        let is_trained =
            self.finished_trainers() == self.plan.trainers || self.rendezvous.is_trained();
        if is_trained && self.trained_at.is_none() {
            self.trained_at = Some(Instant::now());
            // All that a pserver holds is now in the model and on its disk.
            for pserver in self.pservers() {
                self.supervisor.retire(pserver);
            }
        }
    }

    /// Exchanges statuses with the other nodes.
    fn report(&mut self, has_stopped: bool) {
        // A node that a signal has stopped may come back, and the other nodes wait for it.
        let may_come_back = self.signal.is_some() && self.failure.is_none();
        self.rendezvous.exchange(NodeStatus {
            finished_trainers: self.finished_trainers(),
            restarts: self.supervisor.restarts(),
            failure: self.failure.clone(),
            is_leaving: has_stopped && !may_come_back,
        });
    }

    fn finished_trainers(&self) -> usize {
        self.trainers().filter(|&trainer| self.supervisor.has_finished(trainer)).count()
    }

    fn pservers(&self) -> impl Iterator<Item = Process> + use<'a> {
        self.plan.own_pservers.iter().map(|own| Process::Pserver(own.index))
    }

    fn trainers(&self) -> impl Iterator<Item = Process> + use<'a> {
        self.plan.own_trainers.iter().copied().map(Process::Trainer)
    }
}
