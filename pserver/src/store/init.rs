//! Initial values, as a pure function of (seed, table, key or index), the same on every host.

use std::array;
use std::f32::consts::{FRAC_1_SQRT_2, FRAC_PI_2, LN_2};

use crate::placement::mix;
use crate::{Init, Table, vectors};

/// SplitMix64's increment.
const GAMMA: u64 = 0x9e37_79b9_7f4a_7c15;

/// The width of the vectors that make values. Each round generates twice this many values.
const LANES: usize = 4;

/// One random 32-bit word for each lane.
type Words = [u32; LANES];

/// Makes a table's initial values, as the shards do.
///
/// Each row is a SplitMix64 stream of its own, and each word of the stream makes two values.
#[derive(Clone, Debug, PartialEq)]
pub struct Initializer {
    /// The distribution of the values.
    pub init: Init,
    /// The seed of the table's streams. A job derives it with [`table_seed`](Self::table_seed).
    pub seed: u64,
}

impl Initializer {
    /// The initializer that `table` begins with. `seed` is the job's seed.
    pub fn new(seed: u64, table: &Table) -> Self {
        Self { init: table.init, seed: Self::table_seed(seed, &table.name) }
    }

    /// The seed that a job derives for the table of this name.
    pub fn table_seed(job_seed: u64, table_name: &str) -> u64 {
        // This text is part of the stored format: it decides every initial value.
        let mut hasher = blake3::Hasher::new_derive_key("outrigger 2026-12 first values");
        let mut digest = [0; 8];
        hasher
            .update(&job_seed.to_le_bytes())
            .update(table_name.as_bytes())
            .finalize_xof()
            .fill(&mut digest);
        u64::from_le_bytes(digest)
    }

    /// Fills `values` from index `start` of a row. A dense table is the one row with key 0.
    #[inline]
    pub fn fill(&self, key: u64, start: usize, values: &mut [f32]) {
        match self.init {
            Init::Constant(value) => values.fill(value),
            Init::Uniform { bound } => {
                let spread = |word| bound * (2.0 * unit_interval(word) - 1.0);
                self.fill_groups(key, start, values, |first, second| {
                    [first.map(spread), second.map(spread)]
                });
            }
            Init::Normal { std } => vectors::with_widest_simd(
                #[inline(always)]
                || {
                    self.fill_groups(
                        key,
                        start,
                        values,
                        #[inline(always)]
                        |first, second| normals(std, first, second),
                    )
                },
            ),
        }
    }

    /// Fills `values` in groups of `2 * LANES`. `distribution` turns a group's random words into
    /// its values.
    #[inline(always)]
    fn fill_groups(
        &self,
        key: u64,
        start: usize,
        mut values: &mut [f32],
        distribution: impl Fn(Words, Words) -> [[f32; LANES]; 2],
    ) {
        let stream = mix(self.seed.wrapping_add(mix(key)));
        let mut group = start / (2 * LANES);
        let mut skipped = start % (2 * LANES);
        while !values.is_empty() {
            let word = |lane| {
                mix(stream.wrapping_add(GAMMA.wrapping_mul((group * LANES + lane + 1) as u64)))
            };
            let words: [u64; LANES] = array::from_fn(word);
            let generated =
                distribution(words.map(|word| word as u32), words.map(|word| (word >> 32) as u32));
            let generated = &generated.as_flattened()[skipped..];
            let (front, rest) = values.split_at_mut(generated.len().min(values.len()));
            front.copy_from_slice(&generated[..front.len()]);
            values = rest;
            group += 1;
            skipped = 0;
        }
    }
}

/// Box and Muller's transform, on a quarter of the circle and with random signs.
///
/// The series below stand in for `libm`, whose branches take ten times as long. Each is within
/// 10⁻⁶.
#[inline(always)]
fn normals(std: f32, first: Words, second: Words) -> [[f32; LANES]; 2] {
    let mut generated = [[0.0; LANES]; 2];
    for lane in 0..LANES {
        let radius = std * (-2.0 * logarithm(unit_interval(first[lane]))).sqrt();
        let angle = FRAC_PI_2 * unit_interval(second[lane]);
        let signed =
            |value: f32, bit: u32| f32::from_bits(value.to_bits() ^ (second[lane] >> bit << 31));
        generated[0][lane] = signed(radius * sine(FRAC_PI_2 - angle), 0);
        generated[1][lane] = signed(radius * sine(angle), 1);
    }
    generated
}

/// The sine of an angle from 0 to π/2.
#[inline(always)]
fn sine(angle: f32) -> f32 {
    let square = angle * angle;
    let terms = [1.0 / 110.0, 1.0 / 72.0, 1.0 / 42.0, 1.0 / 20.0, 1.0 / 6.0];
    angle * terms.iter().fold(1.0, |rest, term| 1.0 - square * term * rest)
}

/// The natural logarithm of a positive number that is not subnormal. It splits the number into a
/// power of two and a factor near 1.
#[inline(always)]
fn logarithm(value: f32) -> f32 {
    let exponent = (value.to_bits() as i32 - FRAC_1_SQRT_2.to_bits() as i32) >> 23;
    let factor = f32::from_bits((value.to_bits() as i32 - (exponent << 23)) as u32);
    let ratio = (factor - 1.0) / (factor + 1.0);
    let series = [2.0 / 5.0, 2.0 / 3.0, 2.0]
        .iter()
        .fold(2.0 / 7.0, |rest, term| term + ratio * ratio * rest);
    exponent as f32 * LN_2 + ratio * series
}

/// Maps a random word to a number strictly between 0 and 1.
#[inline(always)]
fn unit_interval(word: u32) -> f32 {
    ((word >> 9) as i32 as f32 + 0.5) / (1 << 23) as f32
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Optimizer, Shape};

    fn values(init: Init, seed: u64, name: &str, key: u64, start: usize, len: usize) -> Vec<f32> {
        let (shape, optimizer) = (Shape::Dense { len: 1 }, Optimizer::Sgd { rate: 1.0 });
        let mut values = vec![0.0; len];
        Initializer::new(seed, &Table::new(name, shape, init, optimizer)).fill(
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

    /// A checkpoint leaves out the rows that were never pushed, so their initial values are part of
    /// its format.
    #[test]
    fn initial_values_keep_the_bits_of_format_1() {
        let bits = [Init::Uniform { bound: 1.0 }, Init::Normal { std: 1.0 }]
            .map(|init| bytemuck::cast_vec::<_, u32>(values(init, 1, "w", 2, 3, 2)));
        assert_eq!(bits, [[0xBE98_20B4, 0x3EDA_02FC], [0x3FB8_F8D2, 0xBF52_C44F]]);
    }

    #[test]
    fn the_series_agree_with_libm() {
        for value in (0..=u32::MAX).step_by(40_009).chain([u32::MAX]).map(unit_interval) {
            assert!((logarithm(value) / libm::logf(value) - 1.0).abs() < 1e-6, "{value}");
            assert!(
                (sine(FRAC_PI_2 * value) - libm::sinf(FRAC_PI_2 * value)).abs() < 1e-6,
                "{value}"
            );
        }
    }

    #[test]
    fn normal_values_of_neighbouring_keys_have_normal_tails_and_no_correlation() {
        let rows: Vec<_> =
            (0..50_000).map(|key| values(Init::Normal { std: 1.0 }, 0, "w", key, 0, 8)).collect();
        let all = rows.concat();
        for (bound, share) in [(-2.0, 0.022_75), (-1.0, 0.158_66), (0.0, 0.5), (3.0, 0.998_65)] {
            let found = all.iter().filter(|&&value| value < bound).count() as f32 / 4e5;
            assert!((found - share).abs() < 0.002, "{found} below {bound}");
        }
        for lag in [1, 4, 8] {
            let covariance = all.iter().zip(&all[lag..]).map(|(a, b)| a * b).sum::<f32>() / 4e5;
            assert!(covariance.abs() < 0.007, "{covariance} at {lag}");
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
