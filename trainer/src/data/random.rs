//! Random numbers that are the same on every host and in every release.
//!
//! These functions use the generator's raw words, because the `rand` crate's algorithms may change
//! between its releases.

use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::{Rng, SeedableRng};

pub(super) fn generator(key: [u64; 4]) -> ChaCha8Rng {
    ChaCha8Rng::from_seed(bytemuck::cast(key.map(u64::to_le)))
}

/// Draws a number from 0 to `bound - 1`.
pub(super) fn below(bound: u64, generator: &mut ChaCha8Rng) -> u64 {
    ((u128::from(generator.next_u64()) * u128::from(bound)) >> 64) as u64
}

pub(super) fn shuffle<T>(items: &mut [T], generator: &mut ChaCha8Rng) {
    for last in (1..items.len()).rev() {
        items.swap(last, below(last as u64 + 1, generator) as usize);
    }
}
