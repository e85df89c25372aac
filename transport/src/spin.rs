//! Decides whether a wait begins by spinning. No I/O, no clock.
//!
//! Spinning pays only if the peer answers soon, and from another core. A spin that ends without
//! input is a *miss*. Each miss doubles the number of waits that go straight to sleep, so an idle
//! or overloaded host spins at one wait in 257.

use std::time::Duration;

const MAX_SKIPPED_WAITS: u32 = 256;

/// Decides which of a poller's waits busy-poll before they sleep, from how earlier spins ended.
pub(crate) struct SpinPolicy {
    /// The length of the longest spin. Zero turns spinning off.
    limit: Duration,
    /// How many waits will skip spinning after the next miss.
    skips_after_miss: u32,
    /// How many more waits skip spinning because of the last miss.
    skips_left: u32,
}

impl SpinPolicy {
    pub fn new(limit: Duration) -> Self {
        Self { limit, skips_after_miss: 1, skips_left: 0 }
    }

    /// Counts a wait with this timeout, and returns how long it may spin. `None` means not at all.
    pub fn begin_wait(&mut self, timeout: Option<Duration>) -> Option<Duration> {
        if self.limit.is_zero() || timeout.is_some_and(|timeout| timeout < self.limit) {
            return None;
        }
        if self.skips_left > 0 {
            self.skips_left -= 1;
            return None;
        }
        Some(self.limit)
    }

    /// Records whether a spin found input.
    pub fn record(&mut self, was_hit: bool) {
        if was_hit {
            self.skips_after_miss = (self.skips_after_miss / 2).max(1);
        } else {
            self.skips_left = self.skips_after_miss;
            self.skips_after_miss = (self.skips_after_miss * 2).min(MAX_SKIPPED_WAITS);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LIMIT: Duration = Duration::from_micros(100);

    fn spins_among(waits: usize, spin: &mut SpinPolicy, is_hit: bool) -> usize {
        let mut spins = 0;
        for _ in 0..waits {
            if spin.begin_wait(None).is_some() {
                spin.record(is_hit);
                spins += 1;
            }
        }
        spins
    }

    #[test]
    fn misses_make_spinning_rare_and_a_hit_brings_it_back() {
        let mut spin = SpinPolicy::new(LIMIT);
        assert_eq!(spins_among(100, &mut spin, true), 100);
        // Eight spins, with 1, 2, 4 … 128 waits skipped after them.
        assert_eq!(spins_among(263, &mut spin, false), 8);
        assert_eq!(spins_among(2570, &mut spin, false), 10);
        assert_eq!(spins_among(100, &mut spin, true), 100);
    }

    #[test]
    fn a_spin_never_outlasts_the_timeout_and_zero_turns_it_off() {
        assert_eq!(SpinPolicy::new(LIMIT).begin_wait(Some(LIMIT / 2)), None);
        assert_eq!(SpinPolicy::new(Duration::ZERO).begin_wait(None), None);
    }
}
