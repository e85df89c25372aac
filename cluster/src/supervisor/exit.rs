//! Why a child ended, and whether starting it again can help. No I/O, no clock.

use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use outrigger_transport::Severity;

use crate::failure::{Failure, FailureKind, Origin};

/// What the supervisor does about a child's failure.
#[derive(Debug, PartialEq, Eq)]
pub enum RestartDecision {
    /// The child crashed, and a restart may help.
    Restart,
    /// The job fails.
    GiveUp,
}

pub fn decide_restart(failure: &Failure) -> RestartDecision {
    let is_crash = failure.severity() == Severity::Transient
        // After a whole timeout, a restart would only multiply the wait.
        && failure.kind() != FailureKind::Timeout
        // Another process has ended the job, so there is nothing left to join.
        && failure.origin() == Origin::ThisProcess;
    if is_crash { RestartDecision::Restart } else { RestartDecision::GiveUp }
}

/// A failure that a child has reported, as the supervisor repeats it.
pub fn from_report(failure: Failure) -> Failure {
    match failure.kind() {
        // The child's line tells its user to run it again, which is the supervisor's job. Nor was
        // the supervisor signalled, so it must not exit with the signal's status.
        FailureKind::Signal(signal) => Failure::new(Severity::Transient, Failure::signal(signal)),
        _ => failure,
    }
}

/// The failure of a child that ended without reporting one. `stderr` holds the last message that it wrote there.
pub fn from_status(status: ExitStatus, stderr: &[String]) -> Failure {
    let mut line = match status.signal() {
        Some(libc::SIGKILL) => "killed by SIGKILL, from outside or for lack of memory".to_owned(),
        Some(signal) => match signal_hook::low_level::signal_name(signal) {
            Some(name) => format!("killed by {name}"),
            None => format!("killed by signal {signal}"),
        },
        None => format!("exited with status {}", status.code().unwrap_or_default()),
    };
    if !stderr.is_empty() {
        line = format!("{line}: {}", stderr.join(" "));
    }
    Failure::new(Severity::Transient, line)
}

#[cfg(test)]
mod tests {
    use outrigger_pserver as pserver;

    use super::*;

    fn aborted(
        severity: Severity,
        kind: pserver::FailureKind,
        origin: Option<pserver::Origin>,
    ) -> Failure {
        pserver::Error::Aborted { cause: "any words at all".into(), severity, kind, origin }.into()
    }

    #[test]
    fn only_a_transient_failure_of_the_childs_own_is_worth_a_restart() {
        use Severity::{Fatal, Transient, Usage};
        use pserver::FailureKind::{Disk, NonFinite, Other, Timeout};
        for (failure, expected) in [
            (aborted(Transient, Disk, None), RestartDecision::Restart),
            (aborted(Transient, Timeout, None), RestartDecision::GiveUp),
            (aborted(Transient, Disk, Some(pserver::Origin::Shard(1))), RestartDecision::GiveUp),
            (aborted(Fatal, NonFinite, None), RestartDecision::GiveUp),
            (aborted(Usage, Other, None), RestartDecision::GiveUp),
        ] {
            assert_eq!(decide_restart(&failure), expected, "{failure:?}");
        }
    }

    #[test]
    fn a_child_that_a_signal_stopped_has_crashed() {
        let failure = from_report(Failure::signal(libc::SIGTERM).with_remedy("run it again"));
        assert_eq!((failure.to_string().as_str(), failure.status()), ("stopped by SIGTERM", 1));
        assert_eq!(decide_restart(&failure), RestartDecision::Restart);
    }

    #[test]
    fn a_panic_is_a_crash_and_gives_its_message() {
        let stderr = ["thread 'main' panicked at a.rs:1:".into(), "oops".into()];
        let failure = from_status(ExitStatus::from_raw(101 << 8), &stderr);
        assert_eq!(decide_restart(&failure), RestartDecision::Restart);
        assert_eq!(
            failure.to_string(),
            "exited with status 101: thread 'main' panicked at a.rs:1: oops"
        );
    }
}
