//! Gives every call into CUDA a deadline.
//!
//! Any call may wait for a GPU that hangs, even one that only frees memory or queues work, and none
//! can be interrupted. The process's heartbeats go on meanwhile, so its peers would wait for ever.

use std::cell::Cell;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread::{self, ThreadId};
use std::time::Duration;

use outrigger_cluster::{Failure, threads};

use crate::option_names::GPU_TIMEOUT;

/// The deadline has passed when a call has been found running by more than this many checks. Checks
/// are counted and not timed, so that the time for which the whole process was suspended does not
/// count.
const CHECKS: u32 = 20;

static RUNNING: Mutex<Vec<RunningCall>> = Mutex::new(Vec::new());

thread_local! {
    /// The GPU that this thread's calls are for.
    pub(super) static CURRENT_GPU: Cell<Option<u32>> = const { Cell::new(None) };
}

#[derive(Clone, Copy)]
struct RunningCall {
    thread: ThreadId,
    function: &'static str,
    gpu: Option<u32>,
    /// The number of checks that have found this call running.
    checks: u32,
}

fn running() -> MutexGuard<'static, Vec<RunningCall>> {
    RUNNING.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Runs `call`, which calls `function`, where the watchdog can see it.
pub fn watch<T>(function: &'static str, call: impl FnOnce() -> T) -> T {
    let thread = thread::current().id();
    running().push(RunningCall { thread, function, gpu: CURRENT_GPU.get(), checks: 0 });
    let result = call();
    running().retain(|call| call.thread != thread);
    result
}

/// Starts a thread that calls `give_up` once a call into CUDA has taken longer than `timeout`.
/// The call may never return, so `give_up` must end the process.
pub fn watch_gpus(
    timeout: Duration,
    give_up: impl FnOnce(Failure) + Send + 'static,
) -> Result<(), Failure> {
    threads::spawn("GPU watchdog", move || {
        let RunningCall { function, gpu, .. } = loop {
            thread::sleep(timeout / CHECKS);
            let mut calls = running();
            calls.iter_mut().for_each(|call| call.checks += 1);
            if let Some(&stuck) = calls.iter().find(|call| call.checks > CHECKS) {
                break stuck;
            }
        };
        let device = gpu.map_or("the NVIDIA driver".to_owned(), |id| format!("GPU {id}"));
        give_up(Failure::timeout(format_args!(
            "{device} has not answered {function} for {timeout:.0?}; check it with nvidia-smi and \
             run the same command again, or raise {GPU_TIMEOUT}"
        )));
    })?;
    Ok(())
}
