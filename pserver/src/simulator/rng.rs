//! Every choice that a simulation makes, from one seed.

use std::ops::RangeInclusive;
use std::time::Duration;

use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::{Rng, SeedableRng};

/// The random numbers of a simulation. The same seed gives the same numbers on every host.
pub struct SeededRng(ChaCha8Rng);

impl SeededRng {
    pub fn new(seed: u64) -> Self {
        Self(ChaCha8Rng::seed_from_u64(seed))
    }

    pub fn next_u64(&mut self) -> u64 {
        self.0.next_u64()
    }

    pub fn below(&mut self, bound: usize) -> usize {
        (self.next_u64() % bound as u64) as usize
    }

    pub fn within(&mut self, range: RangeInclusive<usize>) -> usize {
        range.start() + self.below(range.end() - range.start() + 1)
    }

    pub fn one_in(&mut self, count: usize) -> bool {
        self.below(count) == 0
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> Option<T> {
        (!choices.is_empty()).then(|| choices[self.below(choices.len())])
    }

    /// A time of whole milliseconds, each as likely as any other.
    pub fn duration_below(&mut self, bound: Duration) -> Duration {
        Duration::from_millis(self.below(bound.as_millis() as usize) as u64)
    }

    /// A time from a microsecond up to `longest`, spread evenly on a logarithmic scale.
    pub fn delay(&mut self, longest: Duration) -> Duration {
        let scale =
            longest.as_micros() as usize >> self.below(longest.as_micros().ilog2() as usize + 1);
        Duration::from_micros(self.within(scale / 2..=scale) as u64)
    }
}
