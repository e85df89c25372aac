//! Lets a test make one library call fail.

use std::cell::Cell;
use std::io;

/// Which of this thread's calls through `call!` fails.
#[derive(Clone, Copy)]
pub enum FaultPlan {
    /// No call fails.
    Off,
    /// This many calls pass, and the next one fails.
    FailAfter(usize),
    /// The call of this name has failed, and later calls pass.
    Failed(&'static str),
}

thread_local! {
    pub static FAULT_PLAN: Cell<FaultPlan> = const { Cell::new(FaultPlan::Off) };
    /// The name of a function whose next call fails, and the `errno` with which it fails.
    pub static FAIL_NEXT: Cell<Option<(&'static str, i32)>> = const { Cell::new(None) };
}

/// The error with which a call through `release!` fails, without reaching the library.
pub fn injected_release_error(call: &'static str) -> Option<io::Error> {
    let (_, errno) = FAIL_NEXT.get().filter(|&(name, _)| name == call)?;
    FAIL_NEXT.set(None);
    Some(io::Error::from_raw_os_error(errno))
}

/// The error with which a call through `call!` fails, without reaching the library.
pub fn injected_error(call: &'static str) -> Option<io::Error> {
    // These two are called once for each event, so counting them would make the count vary.
    if matches!(call, "rdma_get_cm_event" | "ibv_get_cq_event") {
        return None;
    }
    if let Some(error) = injected_release_error(call) {
        return Some(error);
    }
    match FAULT_PLAN.get() {
        FaultPlan::FailAfter(0) => {
            FAULT_PLAN.set(FaultPlan::Failed(call));
            Some(io::Error::from_raw_os_error(libc::EOPNOTSUPP))
        }
        FaultPlan::FailAfter(calls) => {
            FAULT_PLAN.set(FaultPlan::FailAfter(calls - 1));
            None
        }
        FaultPlan::Off | FaultPlan::Failed(_) => None,
    }
}
