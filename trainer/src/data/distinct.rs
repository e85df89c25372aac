//! Estimates how many different values a column has: HyperLogLog, in 1 KiB.
//!
//! The estimate does not depend on the order of the values, and is usually within 4%.

const INDEX_BITS: u32 = 10;
const REGISTERS: usize = 1 << INDEX_BITS;

/// A HyperLogLog counter of the different values in a column.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct DistinctCounter(Box<[u8; REGISTERS]>);

impl Default for DistinctCounter {
    fn default() -> Self {
        Self(Box::new([0; REGISTERS]))
    }
}

impl DistinctCounter {
    #[inline]
    pub fn add(&mut self, hash: u64) {
        let register = &mut self.0[(hash >> (u64::BITS - INDEX_BITS)) as usize];
        // Few values raise their register, and a branch is faster than a store for every value.
        let rank = hash.trailing_zeros() as u8 + 1;
        if rank > *register {
            *register = rank;
        }
    }

    /// Hashes a number, and counts it.
    #[inline]
    pub fn add_number(&mut self, number: u64) {
        let product = u128::from(number ^ 0x243f_6a88_85a3_08d3) * 0x9e37_79b9_7f4a_7c15;
        let mixed = (product as u64 ^ (product >> 64) as u64).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        self.add(mixed ^ (mixed >> 31));
    }

    /// Counts the values that `other` has counted.
    pub fn merge(&mut self, other: &Self) {
        for (register, &rank) in self.0.iter_mut().zip(other.0.iter()) {
            *register = (*register).max(rank);
        }
    }

    pub fn estimate(&self) -> u64 {
        let registers = REGISTERS as f64;
        let empty = self.0.iter().filter(|&&rank| rank == 0).count();
        let harmonic: f64 = self.0.iter().map(|&rank| 1.0 / (1u128 << rank) as f64).sum();
        let estimate = 0.7213 / (1.0 + 1.079 / registers) * registers * registers / harmonic;
        // While many registers are empty, counting the empty ones gives the better estimate.
        if estimate < 2.5 * registers && empty > 0 {
            return (registers * libm::log(registers / empty as f64)).round() as u64;
        }
        estimate as u64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn few_values_are_counted_exactly_and_many_closely() {
        for (count, tolerance) in
            [(0, 0), (1, 0), (2, 0), (3, 0), (10, 0), (500, 35), (100_000, 7_000)]
        {
            let mut counter = DistinctCounter::default();
            (0..3 * count).for_each(|number| counter.add_number(number % count));
            assert!(
                counter.estimate().abs_diff(count) <= tolerance,
                "{} for {count}",
                counter.estimate()
            );
        }
    }
}
