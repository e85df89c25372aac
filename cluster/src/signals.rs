//! Turns the signals that end a process into a clean stop. After the first one, SIGINT or
//! SIGTERM ends the process at once. A supervised process ignores a second SIGTERM, since a scheduler
//! may signal both it and its supervisor.

use std::ffi::c_int;
use std::fs;
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::{Duration, Instant};

use signal_hook::consts::{SIGCHLD, SIGHUP, SIGINT, SIGTERM, SIGUSR1, SIGUSR2, SIGXFSZ};
use signal_hook::iterator::Signals;

use crate::failure::Failure;
use crate::{events, threads};

/// How long a job may take after SIGTERM to write a checkpoint. Schedulers usually allow 30 s.
pub const GRACE: Duration = Duration::from_secs(22);
const GRACE_POLL_PERIOD: Duration = Duration::from_millis(20);

/// Records whether a signal has asked the process to stop.
pub struct Interrupt(Arc<OnceLock<c_int>>);

impl Interrupt {
    /// Catches the signals from now on. The first one calls `stop`, on another thread.
    pub fn catch(stop: impl FnOnce() + Send + 'static) -> Result<Self, Failure> {
        Self::catch_with(|_| stop())
    }

    /// Like [`catch`](Self::catch), and tells `stop` which signal it was.
    pub fn catch_with(stop: impl FnOnce(c_int) + Send + 'static) -> Result<Self, Failure> {
        let mut wanted = vec![SIGINT, SIGTERM];
        // Schedulers announce a job's end with SIGUSR1 or SIGUSR2. A signal that is ignored, as SIGHUP
        // is under `nohup`, must stay so.
        wanted.extend([SIGHUP, SIGUSR1, SIGUSR2].into_iter().filter(|&signal| !is_ignored(signal)));
        let mut signals = Signals::new(wanted).map_err(Failure::cannot("catch signals"))?;
        let caught = Arc::new(OnceLock::new());
        let interrupt = Self(caught.clone());
        let watch = move || {
            let mut signals = signals.forever();
            if let Some(first) = signals.next() {
                caught.get_or_init(|| first);
                // `stop` may take long, and a second signal must not wait for it.
                threads::spawn("stop", move || stop(first))
                    .unwrap_or_else(|_| signal_hook::low_level::exit(128 + first));
            }
            // Other signals are ignored from here on, since one may arrive twice: from a scheduler or
            // a shell, and from the parent.
            let ends_process = |&signal: &c_int| {
                signal == SIGINT || (signal == SIGTERM && events::reporter().is_none())
            };
            if let Some(second) = signals.find(ends_process) {
                signal_hook::low_level::exit(128 + second);
            }
        };
        threads::spawn("signals", watch)?;
        Ok(interrupt)
    }

    /// Fails with the signal's exit status, once a signal has come.
    pub fn check(&self) -> Result<(), Failure> {
        match self.0.get() {
            Some(&signal) => Err(Failure::signal(signal)),
            None => Ok(()),
        }
    }
}

/// Waits until `is_over` holds, or for [`GRACE`].
pub fn wait_within_grace(is_over: impl Fn() -> bool) {
    let start = Instant::now();
    while !is_over() && start.elapsed() < GRACE {
        thread::sleep(GRACE_POLL_PERIOD);
    }
}

/// Makes a write past `ulimit -f` fail with an error. By default it would kill the process.
pub fn survive_file_size_limit() -> Result<(), Failure> {
    catch_and_discard(SIGXFSZ)
}

/// Makes sure that SIGCHLD is not ignored. A process inherits that from its parent, and the kernel
/// then discards the exit statuses of its children.
pub fn keep_exit_statuses() -> Result<(), Failure> {
    catch_and_discard(SIGCHLD)
}

fn catch_and_discard(signal: c_int) -> Result<(), Failure> {
    signal_hook::flag::register(signal, Arc::default())
        .map_err(Failure::cannot("catch signals"))?;
    Ok(())
}

fn is_ignored(signal: c_int) -> bool {
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status.lines().find_map(|line| line.strip_prefix("SigIgn:"));
    mask.and_then(|mask| u64::from_str_radix(mask.trim(), 16).ok())
        .is_none_or(|mask| mask >> (signal - 1) & 1 == 1)
}
