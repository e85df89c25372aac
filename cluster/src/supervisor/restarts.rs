//! Decides whether a crashed process is restarted, and after what delay. No I/O, no clock.
//!
//! Only crashes without progress between them count against the limit. Progress is a step that the
//! job has never reached before. Steps that are merely repeated from a checkpoint are none, so a
//! process that always crashes at the same step runs out of restarts.
//!
//! A pserver that fails by its own error, and not by a signal, must also have written a new
//! checkpoint. With a full disk it gains a few steps in every run, but never saves them.

use std::time::Duration;

use outrigger_transport::Setting;

const FIRST_DELAY: Duration = Duration::from_millis(100);
const LONGEST_DELAY: Duration = Duration::from_secs(5);

/// Counts one process's crashes since the job last made progress.
pub struct RestartBudget {
    limit: u32,
    streak: Option<CrashStreak>,
}

/// Crashes with no progress between them.
struct CrashStreak {
    /// The cause of the first crash, which is the likeliest to explain the others.
    first_cause: String,
    restarts: u32,
    /// How far the job had come at the first crash.
    progress: Progress,
}

/// How far a job has come.
#[derive(Clone, Copy)]
pub struct Progress {
    /// The highest step that any process has reported.
    pub step: u64,
    /// The step of the newest checkpoint that the crashed process has written, if it is a pserver.
    pub checkpoint: u64,
}

/// What must have advanced since the previous crash, for a crash to begin a new streak.
#[derive(Clone, Copy)]
pub enum Measure {
    Step,
    Checkpoint,
}

/// A restart that the budget allows.
#[derive(Debug, PartialEq)]
pub struct Restart {
    /// Counts from 1 within the streak.
    pub number: u32,
    pub delay: Duration,
}

impl RestartBudget {
    pub fn new(limit: u32) -> Self {
        Self { limit, streak: None }
    }

    pub fn limit(&self) -> u32 {
        self.limit
    }

    /// Records a crash. If the budget is used up, the error says why the job fails.
    pub fn record_crash(
        &mut self,
        cause: &str,
        progress: Progress,
        measure: Measure,
    ) -> Result<Restart, String> {
        self.streak.take_if(|streak| match measure {
            Measure::Step => progress.step > streak.progress.step,
            Measure::Checkpoint => progress.checkpoint > streak.progress.checkpoint,
        });
        let streak = self.streak.get_or_insert_with(|| CrashStreak {
            first_cause: cause.to_owned(),
            restarts: 0,
            progress,
        });
        if streak.restarts == self.limit {
            let mut line = format!(
                "{}; it failed {} time(s), and {} is {}",
                streak.first_cause,
                u64::from(self.limit) + 1,
                Setting("max_restarts"),
                self.limit
            );
            if cause != streak.first_cause {
                line += &format!("; the last time: {cause}");
            }
            return Err(line);
        }
        let delay = FIRST_DELAY.saturating_mul(2u32.saturating_pow(streak.restarts));
        streak.restarts += 1;
        Ok(Restart { number: streak.restarts, delay: delay.min(LONGEST_DELAY) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn restart(number: u32, millis: u64) -> Result<Restart, String> {
        Ok(Restart { number, delay: Duration::from_millis(millis) })
    }

    fn at(step: u64, checkpoint: u64) -> Progress {
        Progress { step, checkpoint }
    }

    #[test]
    fn steps_that_a_failing_pserver_cannot_save_are_no_progress() {
        let mut budget = RestartBudget::new(1);
        let mut crash = |progress| budget.record_crash("disk full", progress, Measure::Checkpoint);
        assert_eq!(crash(at(401, 0)), restart(1, 100));
        assert_eq!(crash(at(801, 400)), restart(1, 100));
        assert!(crash(at(805, 400)).is_err());
    }

    #[test]
    fn a_job_that_advances_outlives_any_number_of_crashes() {
        let mut budget = RestartBudget::new(1);
        for step in 1..1000 {
            assert_eq!(budget.record_crash("killed", at(step, 0), Measure::Step), restart(1, 100));
        }
    }

    #[test]
    fn a_crash_loop_slows_down_and_ends_with_its_first_and_last_cause() {
        let mut budget = RestartBudget::new(8);
        assert_eq!(budget.record_crash("long ago", at(3, 0), Measure::Step), restart(1, 100));
        for (number, millis) in (1..).zip([100, 200, 400, 800, 1600, 3200, 5000, 5000]) {
            assert_eq!(
                budget.record_crash("first", at(70, 0), Measure::Step),
                restart(number, millis)
            );
        }
        assert_eq!(
            budget.record_crash("last", at(70, 0), Measure::Step).unwrap_err(),
            "first; it failed 9 time(s), and max_restarts is 8; the last time: last"
        );
    }

    #[test]
    fn a_limit_of_zero_allows_no_restart() {
        assert!(RestartBudget::new(0).record_crash("killed", at(500, 0), Measure::Step).is_err());
    }
}
