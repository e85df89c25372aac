//! One run of one child, from its start until it has been reaped.

use std::ffi::c_int;
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::{Arc, Weak};
use std::time::Duration;

use super::os;
use super::pipes::{self, Liveness, PipeMessage};
use crate::events::FlipRequest;
use crate::log::LogRecord;

/// The kernel is asked about a child only after this much silence, which is several heartbeats.
const SUSPICIOUS_SILENCE: Duration = Duration::from_secs(1);

/// A running process of the operating system. Dropping it kills the process.
pub struct RunningChild {
    child: Child,
    /// The event pipe. The thread that reads the pipe owns it.
    pipe: Weak<UnixStream>,
    liveness: Arc<Liveness>,
    /// How long the child has shown no sign of life.
    silence: Duration,
    /// The child's processor time when the kernel was last asked.
    cpu_ticks: Option<u64>,
}

impl RunningChild {
    /// Starts `command` with an event pipe. The child dies with the calling thread.
    pub fn start(
        mut command: Command,
        log: impl Fn(LogRecord) + Clone + Send + 'static,
        send: impl Fn(PipeMessage) + Send + 'static,
    ) -> io::Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        command.stdin(OwnedFd::from(theirs)).stdout(Stdio::null()).stderr(Stdio::piped());
        let mut child = command.spawn()?;
        // The command holds a copy of the child's end, which would keep the pipe open for ever.
        drop(command);
        let stderr = child.stderr.take().expect("stderr is piped");
        let ours = Arc::new(ours);
        let pipe = Arc::downgrade(&ours);
        let mut running = Self {
            child,
            pipe,
            liveness: Arc::default(),
            silence: Duration::ZERO,
            cpu_ticks: None,
        };
        running.liveness = pipes::start_reading(ours, stderr, log, send)?;
        Ok(running)
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// Sends a signal, and says whether the child was still there to get it.
    pub fn signal(&mut self, signal: c_int) -> bool {
        // The call can fail only for a process that is not ours.
        os::send_signal(&mut self.child, signal).unwrap_or(false)
    }

    /// Sends SIGSTOP, and says whether the child has stopped.
    pub fn pause(&mut self) -> bool {
        self.signal(libc::SIGSTOP) && os::wait_until_stopped(&self.child).unwrap_or(false)
    }

    /// Sends SIGCONT. The child gets the whole timeout for its next sign of life.
    pub fn resume(&mut self) {
        self.signal(libc::SIGCONT);
        self.silence = Duration::ZERO;
    }

    /// Sends `request`, and says whether the child was still there to get it.
    pub fn request_flip(&self, request: FlipRequest) -> bool {
        let mut line = serde_json::to_vec(&request).expect("a request has only names for keys");
        line.push(b'\n');
        self.pipe.upgrade().is_some_and(|pipe| pipe.as_ref().write_all(&line).is_ok())
    }

    /// `None` while the child runs.
    pub fn exit_status(&mut self) -> Option<ExitStatus> {
        self.child.try_wait().ok().flatten()
    }

    /// Waits for the exit status. Call it once the child has closed its pipes.
    pub fn reap(mut self) -> ExitStatus {
        self.child.wait().unwrap_or_else(|_| ExitStatus::from_raw(1 << 8))
    }

    /// Notes that `elapsed` has passed, and returns how long the child has been frozen.
    ///
    /// A child that uses a processor or waits for one is slow and not frozen, even if it is so
    /// starved that it sends no heartbeat.
    pub fn frozen_for(&mut self, elapsed: Duration) -> Duration {
        self.silence += elapsed;
        if self.liveness.take() || (self.silence >= SUSPICIOUS_SILENCE && self.is_computing()) {
            self.silence = Duration::ZERO;
        }
        self.silence
    }

    fn is_computing(&mut self) -> bool {
        let Some(cpu) = os::cpu_use(&self.child) else { return false };
        let earlier_ticks = self.cpu_ticks.replace(cpu.ticks);
        cpu.is_runnable || earlier_ticks.is_some_and(|earlier| cpu.ticks > earlier)
    }
}

impl Drop for RunningChild {
    fn drop(&mut self) {
        // There is no wait, which a hung disk could make endless.
        let _ = self.child.kill();
    }
}
