//! First values, as a pure function of (seed, table, key or index), the same on every host.

use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::{Rng, SeedableRng};

use crate::{Init, Table};

#[derive(Clone)]
pub struct Initializer {
    init: Init,
    seed: [u8; 32],
}

impl Initializer {
    pub fn new(seed: u64, table: &Table) -> Self {
        let mut hasher = blake3::Hasher::new_derive_key("outrigger 2026-12 first values");
        hasher.update(&seed.to_le_bytes()).update(table.name.as_bytes());
        Self { init: table.init, seed: hasher.finalize().into() }
    }

    /// Fills `values` from index `start` of a row. A dense table is the one row with key 0.
    pub fn fill(&self, key: u64, start: usize, values: &mut [f32]) {
        let words = |per_value: u128| {
            let mut words = ChaCha8Rng::from_seed(self.seed);
            words.set_stream(key);
            if start > 0 {
                words.set_word_pos(start as u128 * per_value);
            }
            words
        };
        match self.init {
            Init::Constant(value) => values.fill(value),
            Init::Uniform { bound } => {
                let mut words = words(1);
                values.fill_with(|| bound * (2.0 * unit(words.next_u32()) - 1.0));
            }
            Init::Normal { std } => {
                let mut words = words(2);
                // Box and Muller's transform.
                values.fill_with(|| {
                    let radius = (-2.0 * libm::logf(unit(words.next_u32()))).sqrt();
                    std * radius * libm::cosf(std::f32::consts::TAU * unit(words.next_u32()))
                });
            }
        }
    }
}

/// Strictly between 0 and 1.
fn unit(word: u32) -> f32 {
    ((word >> 9) as f32 + 0.5) / (1 << 23) as f32
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Optimizer, Shape};

    fn values(init: Init, seed: u64, name: &str, key: u64, start: usize, len: usize) -> Vec<f32> {
        let (shape, optimizer) = (Shape::Dense { len: 1 }, Optimizer::Sgd { rate: 1.0 });
        let mut values = vec![0.0; len];
        Initializer::new(seed, &Table { name: name.into(), shape, init, optimizer }).fill(
            key,
            start,
            &mut values,
        );
        values
    }

    #[test]
    fn values_depend_on_seed_table_and_key_but_not_on_the_split() {
        for init in [Init::Uniform { bound: 1.0 }, Init::Normal { std: 1.0 }] {
            let whole = values(init, 1, "w", 0, 0, 200);
            assert_eq!(values(init, 1, "w", 0, 77, 123), whole[77..]);
            for (seed, name, key) in [(2, "w", 0), (1, "v", 0), (1, "w", 1 << 32)] {
                assert_ne!(values(init, seed, name, key, 0, 200), whole);
            }
        }
    }

    #[test]
    fn values_have_the_stated_spread() {
        for (init, variance) in
            [(Init::Uniform { bound: 3.0 }, 3.0), (Init::Normal { std: 2.0 }, 4.0)]
        {
            let values = values(init, 0, "w", 0, 0, 100_000);
            let mean = |of: fn(&f32) -> f32| values.iter().map(of).sum::<f32>() / 1e5;
            assert!(mean(|value| *value).abs() < 0.03);
            assert!((mean(|value| value * value) - variance).abs() < 0.06);
        }
    }
}
