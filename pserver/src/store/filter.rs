//! A Bloom filter of keys: a set that is quick to build and to test, but has false positives.

use crate::placement::mix;
use crate::vectors;

/// A filter has at least this many bits for each key, so that under 1% of other keys pass it.
const BITS_PER_KEY: usize = 32;
/// Keys are hashed this many at a time, and their results fill one `u64`.
const BLOCK_LEN: usize = u64::BITS as usize;

/// A Bloom filter that keeps both bits of a key in one word.
pub struct KeyFilter {
    /// The number of words is a power of two.
    words: Vec<u64>,
    /// Seeds the hash, and so decides only which keys are false positives.
    seed: u64,
}

/// For each key of a list, whether it has passed a filter.
pub struct Verdicts {
    /// A bit for each key, which is set if the key has passed.
    bits: Vec<u64>,
    len: usize,
}

impl KeyFilter {
    /// A filter of all keys in `lists`. `seed` may be any number.
    pub fn new(lists: &[&[u64]], seed: u64) -> Self {
        let count: usize = lists.iter().map(|keys| keys.len()).sum();
        let mut words = vec![0; (count * BITS_PER_KEY).div_ceil(64).next_power_of_two()];
        vectors::with_widest_simd(
            #[inline(always)]
            || {
                for block in lists.iter().flat_map(|keys| keys.chunks(BLOCK_LEN)) {
                    let (indices, masks) = locate(block, seed, words.len());
                    for (&index, mask) in indices[..block.len()].iter().zip(masks) {
                        words[index] |= mask;
                    }
                }
            },
        );
        Self { words, seed }
    }

    pub fn test(&self, keys: &[u64]) -> Verdicts {
        let mut bits = Vec::with_capacity(keys.len().div_ceil(BLOCK_LEN));
        vectors::with_widest_simd(
            #[inline(always)]
            || {
                for block in keys.chunks(BLOCK_LEN) {
                    let (indices, masks) = locate(block, self.seed, self.words.len());
                    let mut found = [0; BLOCK_LEN];
                    for (word, &index) in found.iter_mut().zip(&indices) {
                        *word = self.words[index];
                    }
                    let passes = |bit: usize| u64::from(found[bit] & masks[bit] == masks[bit]);
                    bits.push((0..BLOCK_LEN).fold(0, |word, bit| word | passes(bit) << bit));
                }
            },
        );
        Verdicts { bits, len: keys.len() }
    }
}

impl Verdicts {
    /// The positions of the keys that have passed, in rising order.
    pub fn passed(&self) -> Vec<u32> {
        self.positions(|word| word)
    }

    /// The positions of the other keys, in rising order.
    pub fn rejected(&self) -> Vec<u32> {
        self.positions(|word| !word)
    }

    /// The positions of the bits that are set once `select` has been applied to each word.
    fn positions(&self, select: impl Fn(u64) -> u64) -> Vec<u32> {
        let mut positions = Vec::with_capacity(self.len);
        for (first, &word) in (0..self.len).step_by(BLOCK_LEN).zip(&self.bits) {
            let mut word = select(word) & u64::MAX >> BLOCK_LEN.saturating_sub(self.len - first);
            positions.extend((0..word.count_ones()).map(|_| {
                let bit = word.trailing_zeros();
                word &= word - 1;
                first as u32 + bit
            }));
        }
        positions
    }
}

/// For each key of a block, the index of its word among `words`, and the mask of its two bits. The
/// compiler turns this loop into vector instructions.
#[inline(always)]
fn locate(block: &[u64], seed: u64, words: usize) -> ([usize; BLOCK_LEN], [u64; BLOCK_LEN]) {
    let (mut indices, mut masks) = ([0; BLOCK_LEN], [0; BLOCK_LEN]);
    for ((index, mask), &key) in indices.iter_mut().zip(&mut masks).zip(block) {
        let hash = mix(key ^ seed);
        *index = (hash >> 12) as usize & (words - 1);
        *mask = 1 << (hash % 64) | 1 << (hash / 64 % 64);
    }
    (indices, masks)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_member_passes_and_few_other_keys_do() {
        for (seed, stride) in (0..20).zip([1, 1 << 20, 1 << 48, 0x9e37_79b9].into_iter().cycle()) {
            let keys: Vec<u64> = (0..16_390).map(|index| index * stride).collect();
            let verdicts = KeyFilter::new(&[&keys[..96], &keys[96..4096]], seed).test(&keys);
            let (passed, others) = (verdicts.passed(), verdicts.rejected());
            assert!(passed[..4096].iter().copied().eq(0..4096));
            assert_eq!(passed.len() + others.len(), keys.len());
            assert!(passed.len() - 4096 < 250, "{} passed with seed {seed}", passed.len());
        }
    }
}
