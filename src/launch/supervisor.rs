//! Runs this node's children until the job has finished or failed, and restarts those that crash.

use std::ffi::c_int;
use std::sync::mpsc::{Receiver, Sender};
use std::time::{Duration, Instant};

use outrigger_bench::drill::Process;

use super::Flags;
use super::cause::{Cause, Death, Verdict};
use super::commands::Commands;
use super::council::{self, Council};
use super::plan::Plan;
use super::run::{News, Remains};
use super::ward::Ward;
use outrigger_cluster::Failure;

/// Deadlines are looked at this often.
const TICK: Duration = Duration::from_millis(50);
/// How long trainers wait for this node's pservers to listen, before they start anyway.
const START_PATIENCE: Duration = Duration::from_secs(60);
/// How long an echo of a failure waits for the failure itself. A rank takes up to 3 s to leave.
const ECHO_PATIENCE: Duration = Duration::from_secs(6);
/// How long pservers may outlast the last trainer. One that missed a goodbye would wait minutes.
const LINGER: Duration = Duration::from_secs(2);
/// From the signal that asks a child to stop, to SIGKILL; and from that to giving it up.
const GRACE: Duration = Duration::from_secs(10);

pub enum Notice {
    Child(usize, News),
    Council(council::News),
    Signal(c_int),
}

pub struct Outcome {
    /// That of this node's first trainer.
    pub stdout: String,
    /// On all nodes, as far as this one has heard.
    pub restarts: u64,
}

pub struct Supervisor<'a> {
    plan: &'a Plan,
    commands: Commands<'a>,
    council: Council,
    sender: Sender<Notice>,
    max_restarts: u32,
    wards: Vec<Ward>,
    since: Instant,
    stdout: String,
    signal: Option<c_int>,
    cause: Option<Cause>,
    echo: Option<(Cause, Instant)>,
    trained_at: Option<Instant>,
    is_stopping: bool,
}

impl<'a> Supervisor<'a> {
    pub fn new(
        flags: &Flags,
        plan: &'a Plan,
        commands: Commands<'a>,
        council: Council,
        sender: Sender<Notice>,
    ) -> Self {
        let host = plan.place.host();
        Self {
            plan,
            commands,
            council,
            sender,
            max_restarts: flags.max_restarts,
            wards: plan.processes().map(|process| Ward::new(process, &host)).collect(),
            since: Instant::now(),
            stdout: String::new(),
            signal: None,
            cause: None,
            echo: None,
            trained_at: None,
            is_stopping: false,
        }
    }

    /// Children die with the calling thread.
    pub fn run(mut self, notices: &Receiver<Notice>) -> Result<Outcome, Failure> {
        while !self.is_over() {
            self.start_what_is_due();
            self.report(false);
            self.wait(notices);
        }
        self.report(false);
        self.stop_children(notices);
        self.report(true);
        while self.signal.is_none() && !self.council.may_leave() {
            self.wait(notices);
        }
        // A scheduler answers one node's failure with a signal to all, which is then no cause.
        match (self.council.cause().or(self.cause.take()), self.signal) {
            (Some(cause), _) => Err(cause.into()),
            (None, Some(signal)) if !self.has_succeeded() => {
                Err(Failure::signal(signal).with_remedy("run the same command to carry on"))
            }
            (None, _) => Ok(Outcome {
                restarts: self.council.restarts().max(self.restarts()),
                stdout: self.stdout,
            }),
        }
    }

    fn is_over(&mut self) -> bool {
        let is_due = |(_, since): &mut (_, Instant)| {
            self.signal.is_some() || since.elapsed() >= ECHO_PATIENCE
        };
        let echo = self.echo.take_if(is_due).map(|(cause, _)| cause);
        self.cause = self.cause.take().or(echo).or_else(|| self.council.overdue());
        if self.finished_trainers() == self.plan.trainers || self.council.is_trained() {
            self.trained_at.get_or_insert_with(Instant::now);
        }
        self.signal.is_some()
            || self.cause.is_some()
            || self.council.cause().is_some()
            || self.wards.iter().all(|ward| ward.has_finished)
            || self.trained_at.is_some_and(|at| at.elapsed() >= LINGER) && self.has_succeeded()
    }

    /// A node's pservers must stay until the trainers of all nodes have finished.
    fn has_succeeded(&self) -> bool {
        let is_spare = |ward: &Ward| ward.is_pserver() && self.trained_at.is_some();
        self.wards.iter().all(|ward| ward.has_finished || is_spare(ward))
    }

    fn start_what_is_due(&mut self) {
        if self.echo.is_some() {
            return;
        }
        // Pservers first: a second launch of a running node then fails before it takes a rank.
        let pservers_are_up = self.since.elapsed() >= START_PATIENCE
            || self.wards.iter().all(|ward| !ward.is_pserver() || ward.has_listened);
        for index in 0..self.wards.len() {
            let ward = &mut self.wards[index];
            let pservers = match (ward.is_pserver(), self.council.pservers()) {
                _ if !ward.is_due() => continue,
                (true, _) if self.trained_at.is_none() || ward.restarts == 0 => &[],
                (false, Some(pservers)) if pservers_are_up => pservers,
                _ => continue,
            };
            if ward.process == Process::Trainer(0) && ward.restarts == 0 {
                tracing::info!(
                    "`outrigger status` finds this job at --pservers {}",
                    pservers.join(",")
                );
            }
            let (command, sender) =
                (self.commands.command(ward.process, pservers), self.sender.clone());
            let tell = move |news| drop(sender.send(Notice::Child(index, news)));
            if let Err(line) = ward.start(command, tell) {
                self.handle_crash(index, line);
            }
        }
    }

    fn stop_children(&mut self, notices: &Receiver<Notice>) {
        self.is_stopping = true;
        for signal in [self.signal.unwrap_or(libc::SIGTERM), libc::SIGKILL] {
            self.wards.iter_mut().for_each(|ward| ward.signal(signal));
            let deadline = Instant::now() + GRACE;
            while self.wards.iter().any(Ward::is_running) && Instant::now() < deadline {
                self.wait(notices);
            }
        }
    }

    fn wait(&mut self, notices: &Receiver<Notice>) {
        match notices.recv_timeout(TICK) {
            Ok(Notice::Child(index, News::Listening)) => self.wards[index].has_listened = true,
            Ok(Notice::Child(index, News::Closed(remains))) => self.handle_end(index, remains),
            Ok(Notice::Council(news)) => self.council.handle(news),
            Ok(Notice::Signal(signal)) => self.signal = Some(signal),
            Err(_) => {}
        }
    }

    fn handle_end(&mut self, index: usize, remains: Remains) {
        let Some(death) = self.wards[index].end(&remains, self.is_stopping) else {
            self.stdout += &remains.stdout;
            return;
        };
        match death.verdict {
            _ if self.is_stopping => {}
            // All that it held is in the model and on its disk.
            _ if self.wards[index].is_pserver() && self.trained_at.is_some() => {
                self.wards[index].has_finished = true;
            }
            Verdict::Crash => self.handle_crash(index, death.line),
            Verdict::Echo => drop(self.echo.get_or_insert((death.into_cause(), Instant::now()))),
            Verdict::Final | Verdict::Timeout => self.fail(Death::into_cause(death)),
        }
    }

    fn handle_crash(&mut self, index: usize, line: String) {
        if let Err(line) = self.wards[index].plan_restart(line, self.max_restarts) {
            self.fail(Cause::new(1, line));
        }
    }

    fn fail(&mut self, cause: Cause) {
        self.cause.get_or_insert(cause);
    }

    fn report(&mut self, is_leaving: bool) {
        // Stopped by a signal, a node may come back, and the others wait for it.
        let is_leaving = is_leaving && (self.cause.is_some() || self.signal.is_none());
        let (finished_trainers, restarts) = (self.finished_trainers(), self.restarts());
        let failure = self.cause.clone();
        self.council.report(council::State { finished_trainers, restarts, failure, is_leaving });
    }

    fn finished_trainers(&self) -> usize {
        let is_trainer = |ward: &&Ward| matches!(ward.process, Process::Trainer(_));
        self.wards.iter().filter(is_trainer).filter(|ward| ward.has_finished).count()
    }

    fn restarts(&self) -> u64 {
        self.wards.iter().map(|ward| u64::from(ward.restarts)).sum()
    }
}
