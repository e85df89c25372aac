//! Decides whether a wait begins by spinning. No I/O, no clock.
//!
//! Spinning pays only if the peer answers soon, and from another core. Each miss doubles the number
//! of waits that go straight to sleep, so an idle or crowded host spins at one wait in 257.

use std::time::Duration;

const MOST_SKIPPED: u32 = 256;

pub(crate) struct Spin {
    limit: Duration,
    /// The waits to skip after the next miss.
    penalty: u32,
    to_skip: u32,
}

impl Spin {
    pub fn new(limit: Duration) -> Self {
        Self { limit, penalty: 1, to_skip: 0 }
    }

    /// How long a wait with this timeout may spin.
    pub fn allowance(&mut self, timeout: Option<Duration>) -> Option<Duration> {
        if self.limit.is_zero() || timeout.is_some_and(|timeout| timeout < self.limit) {
            return None;
        }
        let is_due = self.to_skip == 0;
        self.to_skip = self.to_skip.saturating_sub(1);
        is_due.then_some(self.limit)
    }

    pub fn record(&mut self, was_hit: bool) {
        if was_hit {
            self.penalty = (self.penalty / 2).max(1);
        } else {
            self.to_skip = self.penalty;
            self.penalty = (self.penalty * 2).min(MOST_SKIPPED);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LIMIT: Duration = Duration::from_micros(100);

    fn spins_among(waits: usize, spin: &mut Spin, is_hit: bool) -> usize {
        (0..waits).filter(|_| spin.allowance(None).map(|_| spin.record(is_hit)).is_some()).count()
    }

    #[test]
    fn misses_make_spinning_rare_and_a_hit_brings_it_back() {
        let mut spin = Spin::new(LIMIT);
        assert_eq!(spins_among(100, &mut spin, true), 100);
        // Eight spins, with 1, 2, 4 … 128 waits skipped after them.
        assert_eq!(spins_among(263, &mut spin, false), 8);
        assert_eq!(spins_among(2570, &mut spin, false), 10);
        assert_eq!(spins_among(100, &mut spin, true), 100);
    }

    #[test]
    fn it_never_outlasts_the_timeout_and_zero_turns_it_off() {
        assert_eq!(Spin::new(LIMIT).allowance(Some(LIMIT / 2)), None);
        assert_eq!(Spin::new(Duration::ZERO).allowance(None), None);
    }
}
