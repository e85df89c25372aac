//! Turns SIGINT, SIGTERM and SIGHUP into a clean stop. A second signal ends the process at once.

use std::ffi::c_int;
use std::fs;
use std::sync::{Arc, OnceLock};

use signal_hook::consts::{SIGCHLD, SIGHUP, SIGINT, SIGTERM, SIGXFSZ};
use signal_hook::iterator::Signals;

use outrigger_cluster::Failure;
use outrigger_cluster::threads;

/// Whether a signal has asked the process to stop.
pub struct Interrupt(Arc<OnceLock<c_int>>);

impl Interrupt {
    /// Catches the signals from now on. The first one calls `stop`, on another thread.
    pub fn catch(stop: impl FnOnce() + Send + 'static) -> Result<Self, Failure> {
        Self::catch_with(|_| stop())
    }

    /// The same, and tells `stop` which signal it was.
    pub fn catch_with(stop: impl FnOnce(c_int) + Send + 'static) -> Result<Self, Failure> {
        let wanted = [SIGINT, SIGTERM].into_iter().chain((!is_ignored(SIGHUP)).then_some(SIGHUP));
        let mut signals = Signals::new(wanted).map_err(Failure::cannot("catch signals"))?;
        let caught = Arc::new(OnceLock::new());
        let interrupt = Self(caught.clone());
        let watch = move || {
            let mut signals = signals.forever();
            if let Some(first) = signals.next() {
                caught.get_or_init(|| first);
                stop(first);
            }
            // One hang-up can come from both the kernel and the shell.
            if let Some(second) = signals.find(|&signal| signal != SIGHUP) {
                signal_hook::low_level::exit(128 + second);
            }
        };
        threads::spawn("signals", watch)?;
        Ok(interrupt)
    }

    /// Fails with the signal's exit status, once one has come.
    pub fn check(&self) -> Result<(), Failure> {
        self.0.get().map_or(Ok(()), |&signal| Err(Failure::signal(signal)))
    }
}

/// Makes a write past `ulimit -f` fail like any other, where it would kill the process.
pub fn survive_file_size_limit() -> Result<(), Failure> {
    let caught = signal_hook::flag::register(SIGXFSZ, Arc::default());
    caught.map(drop).map_err(Failure::cannot("catch signals"))
}

/// If our parent ignored SIGCHLD so would we, and the kernel would discard our children's statuses.
pub fn keep_exit_statuses() -> Result<(), Failure> {
    let caught = signal_hook::flag::register(SIGCHLD, Arc::default());
    caught.map(drop).map_err(Failure::cannot("catch signals"))
}

/// As `nohup` leaves SIGHUP.
fn is_ignored(signal: c_int) -> bool {
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status.lines().find_map(|line| line.strip_prefix("SigIgn:"));
    mask.and_then(|mask| u64::from_str_radix(mask.trim(), 16).ok())
        .is_none_or(|mask| mask >> (signal - 1) & 1 == 1)
}
