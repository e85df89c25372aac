//! The child's end of the event pipe.

use std::fs::File;
use std::io::{self, Write};
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, Instant};
use std::{env, thread};

use outrigger_pserver::status::{Monitor, ShardStatus};

use super::{ChildEvent, FLIPS_VARIABLE, MonotonicTime, PIPE_VARIABLE, flips};
use crate::failure::Failure;
use crate::log::LogRecord;
use crate::threads;

const HEARTBEAT_PERIOD: Duration = Duration::from_millis(250);

static REPORTER: OnceLock<Reporter> = OnceLock::new();

/// Sends this process's events to its supervisor. Any thread may use it.
///
/// Nothing is queued: when the supervisor's log is slow, the calls wait.
pub struct Reporter {
    /// The shortest time between two step events. Steps in between wait for the next heartbeat.
    step_period: Duration,
    pipe: Mutex<Pipe>,
}

/// The socket, and what has been sent on it.
struct Pipe {
    socket: UnixStream,
    step_sent_at: Option<Instant>,
    /// The latest step, if it came too soon after the previous one to be sent.
    unsent_step: Option<ChildEvent>,
    damaged_frames_sent: u64,
    /// The shards of this process, whose steps are reported with each heartbeat.
    shards: Vec<Monitor<ShardStatus>>,
}

/// Opens the event pipe and starts the heartbeat, if a supervisor has started this process.
pub fn connect() -> Result<(), Failure> {
    let step_period = env::var(PIPE_VARIABLE).ok().and_then(|millis| millis.parse().ok());
    let Some(step_period) = step_period.map(Duration::from_millis) else { return Ok(()) };
    let cannot_open = |cause| Failure::cannot("open the supervisor's event pipe")(cause);
    let socket = take_stdin().map_err(cannot_open)?;
    let pipe = Pipe {
        socket,
        step_sent_at: None,
        unsent_step: None,
        damaged_frames_sent: 0,
        shards: Vec::new(),
    };
    let reporter = REPORTER.get_or_init(|| Reporter { step_period, pipe: Mutex::new(pipe) });
    if env::var_os(FLIPS_VARIABLE).is_some() {
        let requests = reporter.lock().socket.try_clone().map_err(cannot_open)?;
        flips::obey_requests(requests, reporter)?;
    }
    threads::spawn("heartbeat", || {
        loop {
            reporter.lock().send_heartbeat();
            thread::sleep(HEARTBEAT_PERIOD);
        }
    })?;
    Ok(())
}

/// This process's reporter, or `None` if it has no supervisor.
pub fn reporter() -> Option<&'static Reporter> {
    REPORTER.get()
}

/// Takes the socket away from stdin, so that nothing which reads stdin waits on it.
fn take_stdin() -> io::Result<UnixStream> {
    let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    // This fails unless stdin really is a Unix socket.
    socket.local_addr()?;
    rustix::stdio::dup2_stdin(File::open("/dev/null")?)?;
    Ok(socket)
}

impl Reporter {
    pub(super) fn listening(&self, address: SocketAddr) {
        self.lock().send(&ChildEvent::Listening(address));
    }

    pub(super) fn flipped(&self) {
        let at = MonotonicTime::now();
        self.lock().send(&ChildEvent::Flipped { at });
    }

    /// Reports the steps of a pserver's shards from now on.
    pub fn watch_shards(&self, shards: Vec<Monitor<ShardStatus>>) {
        self.lock().shards = shards;
    }

    /// Reports that this trainer has pushed `step`, and has counted `damaged_frames` since it
    /// started.
    pub fn step(&self, step: u64, damaged_frames: u64) {
        let mut pipe = self.lock();
        if damaged_frames > pipe.damaged_frames_sent {
            let frames = damaged_frames - pipe.damaged_frames_sent;
            pipe.send(&ChildEvent::Damaged { frames });
            pipe.damaged_frames_sent = damaged_frames;
        }
        pipe.unsent_step = Some(ChildEvent::Step { step, at: MonotonicTime::now() });
        if pipe.step_sent_at.is_none_or(|sent| sent.elapsed() >= self.step_period) {
            pipe.send_step();
        }
    }

    pub fn log(&self, record: LogRecord) {
        self.lock().send(&ChildEvent::Log(record.truncated()));
    }

    pub fn output(&self, line: String) {
        self.lock().send(&ChildEvent::Output(line));
    }

    pub fn failed(&self, failure: &Failure) {
        let mut pipe = self.lock();
        // The heartbeat brings the latest progress, by which the supervisor judges the failure.
        pipe.send_heartbeat();
        pipe.send(&ChildEvent::Failed(failure.clone()));
    }

    fn lock(&self) -> MutexGuard<'_, Pipe> {
        self.pipe.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Pipe {
    fn send_heartbeat(&mut self) {
        self.send_step();
        if self.shards.is_empty() {
            self.send(&ChildEvent::Heartbeat);
            return;
        }
        // A pserver has come as far as its slowest shard.
        let (mut step, mut checkpoint) = (u64::MAX, u64::MAX);
        for status in self.shards.iter().map(Monitor::latest) {
            step = step.min(status.step.unwrap_or(0));
            checkpoint = checkpoint.min(status.checkpoint.unwrap_or(0));
        }
        self.send(&ChildEvent::Step { step, at: MonotonicTime::now() });
        self.send(&ChildEvent::Checkpoint { step: checkpoint });
    }

    fn send_step(&mut self) {
        if let Some(step) = self.unsent_step.take() {
            self.send(&step);
            self.step_sent_at = Some(Instant::now());
        }
    }

    fn send(&mut self, event: &ChildEvent) {
        let mut line = serde_json::to_vec(event).expect("an event has only names for keys");
        line.push(b'\n');
        // The write fails only if the supervisor has died, and the kernel then kills this process.
        let _ = self.socket.write_all(&line);
    }
}
