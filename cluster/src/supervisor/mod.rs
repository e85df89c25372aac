//! Runs a node's processes, and keeps them alive. `launch`, `demo`, `drill` and the benchmarks all
//! use this one supervisor.
//!
//! Each child is another process of this executable, and reports through its [event
//! pipe](crate::events). A child that crashes is restarted, within a budget. A child that is frozen
//! is killed and restarted. No child outlives the supervisor: dropping the supervisor kills them,
//! and if this process is killed, the kernel does.
//!
//! The owner calls [`Supervisor::poll`] in a loop. Restarts and deadlines happen only in that call.

mod child;
mod exit;
mod options;
mod os;
mod pipes;
mod restarts;
mod supervised;

use std::collections::VecDeque;
use std::ffi::{OsString, c_int};
use std::marker::PhantomData;
use std::net::SocketAddr;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;
use std::time::{Duration, Instant};

use outrigger_transport::Severity;

use crate::events::{ChildEvent, FLIPS_VARIABLE, FlipRequest, PIPE_VARIABLE};
use crate::failure::Failure;
use crate::process::Process;
use crate::signals;
use child::RunningChild;
pub use options::{LogSink, SupervisorOptions};
use pipes::PipeMessage;
use supervised::{FinalOutcome, SupervisedProcess};

/// Deadlines are checked this often.
const TICK: Duration = Duration::from_millis(50);
/// A longer gap between two checks means that the supervisor itself was suspended or blocked. The
/// rest of such a gap is not held against the children, which may have been suspended with it.
const LONGEST_TICK: Duration = Duration::from_millis(500);
/// How long a child gets to obey a signal when all are stopped.
const STOP_TIMEOUT: Duration = Duration::from_secs(10);
/// The same for SIGTERM, after which the children may first write a checkpoint.
const TERM_TIMEOUT: Duration = crate::signals::GRACE.saturating_add(Duration::from_secs(3));
/// How long a child may take to start listening. It is ample even on an emulated machine.
const LISTEN_TIMEOUT: Duration = Duration::from_secs(60);

/// What [`Supervisor::poll`] tells its caller.
#[derive(Debug)]
pub enum Notice {
    /// A child has completed a step, at the given time.
    Step { process: Process, step: u64, at: Instant },
    /// A trainer has learned of more frames that failed their checksums.
    Damaged { frames: u64 },
    /// A child has been started again.
    Restarted(Process),
    /// A child has exited with status 0.
    Finished(Process),
    /// A child has failed, and will not be restarted. The failure's line names the process.
    Failed(Failure),
    /// The function from [`Supervisor::interrupter`] was called with this signal.
    Interrupted(c_int),
}

/// What other threads send to the supervisor.
enum SupervisorInput {
    /// From the pipes of the run with this id.
    Pipe(u64, PipeMessage),
    Interrupt(c_int),
}

/// Starts, watches and restarts child processes.
pub struct Supervisor {
    options: SupervisorOptions,
    processes: Vec<SupervisedProcess>,
    sender: Sender<SupervisorInput>,
    messages: Receiver<SupervisorInput>,
    notices: VecDeque<Notice>,
    /// The number of runs started so far, which gives each run its id.
    runs: u64,
    /// The highest step that any child has reported.
    furthest_step: u64,
    are_restarts_suspended: bool,
    /// When the children's liveness was last checked.
    checked_at: Instant,
    /// The kernel kills a child when the *thread* that started it ends, so a supervisor must stay
    /// on one thread.
    not_send: PhantomData<*const ()>,
}

impl Supervisor {
    pub fn new(options: SupervisorOptions) -> Result<Self, Failure> {
        signals::keep_exit_statuses()?;
        let (sender, messages) = mpsc::channel();
        Ok(Self {
            options,
            processes: Vec::new(),
            sender,
            messages,
            notices: VecDeque::new(),
            runs: 0,
            furthest_step: 0,
            are_restarts_suspended: false,
            checked_at: Instant::now(),
            not_send: PhantomData,
        })
    }

    /// A function that any thread may call, to make [`poll`](Self::poll) return
    /// [`Notice::Interrupted`].
    pub fn interrupter(&self) -> impl FnOnce(c_int) + Send + use<> {
        let sender = self.sender.clone();
        move |signal| {
            let _ = sender.send(SupervisorInput::Interrupt(signal));
        }
    }

    /// Starts this executable with `arguments`, as `process`.
    pub fn spawn(&mut self, process: Process, arguments: Vec<OsString>) {
        assert!(self.find(process).is_none(), "{process} was spawned twice");
        let (host, max_restarts) = (self.options.host.as_deref(), self.options.max_restarts);
        self.processes.push(SupervisedProcess::new(process, arguments, host, max_restarts));
        self.start(self.processes.len() - 1);
    }

    /// Gives other arguments to the later runs of `process`.
    pub fn set_arguments(&mut self, process: Process, arguments: Vec<OsString>) {
        self.get_mut(process).arguments = arguments;
    }

    /// Does what is due, and waits up to `timeout` for a notice. It may return `None` sooner.
    pub fn poll(&mut self, timeout: Duration) -> Option<Notice> {
        self.check_deadlines();
        if self.notices.is_empty()
            && let Ok(message) = self.messages.recv_timeout(timeout.min(TICK))
        {
            self.handle(message);
        }
        self.notices.pop_front()
    }

    /// Like [`poll`](Self::poll), for a caller that ends at any child's failure and at a signal.
    pub fn poll_or_fail(&mut self, timeout: Duration) -> Result<Option<Notice>, Failure> {
        match self.poll(timeout) {
            Some(Notice::Failed(failure)) => Err(failure),
            Some(Notice::Interrupted(signal)) => Err(Failure::signal(signal)),
            notice => Ok(notice),
        }
    }

    /// Waits until `process` listens, and returns its first address. Other notices are dropped.
    pub fn wait_for_address(&mut self, process: Process) -> Result<SocketAddr, Failure> {
        let start = Instant::now();
        while start.elapsed() < LISTEN_TIMEOUT {
            if let Some(address) = self.address(process) {
                return Ok(address);
            }
            self.poll_or_fail(TICK)?;
        }
        let line = format!("{process} did not listen within {LISTEN_TIMEOUT:?}; check this host");
        Err(Failure::new(Severity::Transient, line))
    }

    /// The first address on which `process` has listened.
    pub fn address(&self, process: Process) -> Option<SocketAddr> {
        self.find(process)?.address
    }

    /// Whether `process` has exited with status 0.
    pub fn has_finished(&self, process: Process) -> bool {
        self.find(process).is_some_and(SupervisedProcess::has_finished)
    }

    /// The lines that the latest run of `process` has printed as its result.
    pub fn output(&self, process: Process) -> &[String] {
        self.find(process).map_or(&[], |supervised| &supervised.output)
    }

    /// The number of restarts so far, of all processes.
    pub fn restarts(&self) -> u64 {
        self.processes.iter().map(|supervised| supervised.restarts).sum()
    }

    /// Whether `process` runs, or will be restarted.
    pub fn is_active(&self, process: Process) -> bool {
        self.find(process).is_some_and(SupervisedProcess::is_active)
    }

    pub fn reconnect_timeout(&self) -> Duration {
        self.options.reconnect_timeout
    }

    /// Restarts no process from now on, but still reports failures.
    pub fn suspend_restarts(&mut self) {
        self.are_restarts_suspended = true;
    }

    /// From now on, `process` is not restarted, and its failures are not reported.
    pub fn retire(&mut self, process: Process) {
        self.get_mut(process).retire();
    }

    /// Injects a crash: sends SIGKILL, and waits for the child to die. The next polls restart it.
    /// Returns false if the child had already ended.
    pub fn kill(&mut self, process: Process) -> bool {
        self.get_mut(process).inject_kill()
    }

    /// Injects a freeze with SIGSTOP, and says whether the child has stopped.
    pub fn pause(&mut self, process: Process) -> bool {
        self.get_mut(process).inject_pause()
    }

    /// Ends a [`pause`](Self::pause).
    pub fn resume(&mut self, process: Process) {
        self.get_mut(process).resume();
    }

    /// Asks a child to flip a bit that it receives. The channel gets the time of the flip during a
    /// later poll, or is closed if the child ends first. Returns `None` if the child is not running,
    /// or has yet to apply an earlier flip.
    pub fn flip_bit(
        &mut self,
        process: Process,
        request: FlipRequest,
    ) -> Option<Receiver<Instant>> {
        assert!(self.options.allows_bit_flips, "the children do not read requests");
        self.get_mut(process).inject_flip(request)
    }

    /// Asks every child to stop with `signal`, kills those that have not after a while, and
    /// restarts none. Notices that come meanwhile are kept for later polls.
    pub fn stop_all(&mut self, signal: c_int) {
        for signal in [signal, libc::SIGKILL] {
            for supervised in &mut self.processes {
                supervised.stop(signal);
            }
            let start = Instant::now();
            let timeout = if signal == libc::SIGTERM { TERM_TIMEOUT } else { STOP_TIMEOUT };
            while self.processes.iter().any(SupervisedProcess::is_running)
                && start.elapsed() < timeout
            {
                if let Ok(message) = self.messages.recv_timeout(TICK) {
                    self.handle(message);
                }
            }
        }
    }

    /// Kills every child and forgets it, so that the supervisor can run another job.
    pub fn clear(&mut self) {
        for supervised in &mut self.processes {
            supervised.stop(libc::SIGKILL);
        }
        // A caller may remove the children's folders next, so none may still be writing.
        let start = Instant::now();
        while !self.processes.iter_mut().all(SupervisedProcess::has_exited)
            && start.elapsed() < STOP_TIMEOUT
        {
            thread::sleep(Duration::from_millis(1));
        }
        self.processes.clear();
        self.notices.retain(|notice| matches!(notice, Notice::Interrupted(_)));
        self.furthest_step = 0;
    }

    fn find(&self, process: Process) -> Option<&SupervisedProcess> {
        self.processes.iter().find(|supervised| supervised.process == process)
    }

    fn get_mut(&mut self, process: Process) -> &mut SupervisedProcess {
        let found = self.processes.iter_mut().find(|supervised| supervised.process == process);
        found.expect("the process has been spawned")
    }

    /// Restarts the processes that are due, and once in each tick checks the others for a freeze.
    fn check_deadlines(&mut self) {
        let now = Instant::now();
        let elapsed = (now - self.checked_at).min(LONGEST_TICK);
        let is_tick = elapsed >= TICK;
        if is_tick {
            self.checked_at = now;
        }
        let freeze_timeout = self.options.freeze_timeout();
        for index in 0..self.processes.len() {
            if self.processes[index].is_due(now) && !self.are_restarts_suspended {
                self.start(index);
                self.notices.push_back(Notice::Restarted(self.processes[index].process));
            } else if is_tick {
                let outcome = self.processes[index].check_liveness(elapsed, freeze_timeout);
                self.report(index, outcome);
            }
        }
    }

    fn start(&mut self, index: usize) {
        let supervised = &mut self.processes[index];
        let mut command = os::own_executable();
        command.args(&supervised.arguments);
        command.env(PIPE_VARIABLE, self.options.step_period.as_millis().to_string());
        if self.options.allows_bit_flips {
            command.env(FLIPS_VARIABLE, "1");
        } else {
            command.env_remove(FLIPS_VARIABLE);
        }
        for (name, value) in &self.options.environment {
            match value {
                Some(value) => command.env(name, value),
                None => command.env_remove(name),
            };
        }

        self.runs += 1;
        let (run, process) = (self.runs, supervised.process);
        let (sink, sender) = (self.options.log.clone(), self.sender.clone());
        let log = move |record| sink(process, record);
        let send = move |message| {
            let _ = sender.send(SupervisorInput::Pipe(run, message));
        };
        let child = RunningChild::start(command, log, send);
        let outcome = supervised.handle_start(run, child, self.furthest_step);
        self.report(index, outcome);
    }

    fn handle(&mut self, message: SupervisorInput) {
        let (run, message) = match message {
            SupervisorInput::Pipe(run, message) => (run, message),
            SupervisorInput::Interrupt(signal) => {
                self.notices.push_back(Notice::Interrupted(signal));
                return;
            }
        };
        // A message may still come from a child that has been cleared away.
        let Some(index) = self.processes.iter().position(|child| child.run() == Some(run)) else {
            return;
        };
        let supervised = &mut self.processes[index];
        match message {
            PipeMessage::Event(ChildEvent::Listening(address)) => {
                supervised.address.get_or_insert(address);
            }
            PipeMessage::Event(ChildEvent::Step { step, at }) => {
                self.furthest_step = self.furthest_step.max(step);
                let (process, at) = (supervised.process, at.to_instant());
                self.notices.push_back(Notice::Step { process, step, at });
            }
            PipeMessage::Event(ChildEvent::Checkpoint { step }) => {
                supervised.checkpoint = supervised.checkpoint.max(step);
            }
            PipeMessage::Event(ChildEvent::Damaged { frames }) => {
                self.notices.push_back(Notice::Damaged { frames });
            }
            PipeMessage::Event(ChildEvent::Flipped { at }) => {
                supervised.handle_flip(at.to_instant())
            }
            PipeMessage::Event(ChildEvent::Output(line)) => supervised.output.push(line),
            PipeMessage::Event(ChildEvent::Failed(failure)) => {
                let process = supervised.process;
                let log = |record| (self.options.log)(process, record);
                let outcome = supervised.handle_failure(failure, log);
                self.report(index, outcome);
            }
            PipeMessage::Event(ChildEvent::Heartbeat | ChildEvent::Log(_)) => {
                unreachable!("the thread that reads the pipe handles these")
            }
            PipeMessage::Closed { stderr } => {
                let outcome = supervised.handle_exit(&stderr, self.furthest_step);
                self.report(index, outcome);
            }
        }
    }

    /// Queues a notice if the process at `index` has ended for good.
    fn report(&mut self, index: usize, outcome: Option<FinalOutcome>) {
        let process = self.processes[index].process;
        match outcome {
            Some(FinalOutcome::Finished) => self.notices.push_back(Notice::Finished(process)),
            Some(FinalOutcome::Failed(failure)) => {
                self.notices.push_back(Notice::Failed(failure));
            }
            None => {}
        }
    }
}

impl Drop for Supervisor {
    fn drop(&mut self) {
        self.clear();
    }
}
