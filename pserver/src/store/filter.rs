//! A set of keys that is quick to build and to test, and that seems to hold a few other keys too.

use crate::vectors;

/// A filter has at least this many bits for each key, so that under 1% of other keys pass it.
const BITS_PER_KEY: usize = 32;

/// A Bloom filter that keeps both bits of a key in one word.
pub struct KeyFilter {
    words: Vec<u64>,
    /// The hash multiplies by this odd number. It decides only which other keys pass.
    multiplier: u64,
}

impl KeyFilter {
    /// A filter of all keys in `lists`. `seed` may be any number.
    pub fn new(lists: &[&[u64]], seed: u64) -> Self {
        let count: usize = lists.iter().map(|keys| keys.len()).sum();
        let mut words = vec![0; (count * BITS_PER_KEY).div_ceil(64).next_power_of_two()];
        let multiplier = crate::placement::mix(!seed) | 1;
        vectors::with_widest_simd(
            #[inline(always)]
            || {
                for keys in lists {
                    for &key in *keys {
                        let (word, bits) = locate(key, multiplier, words.len());
                        words[word] |= bits;
                    }
                }
            },
        );
        Self { words, multiplier }
    }

    /// The positions of the keys that pass the filter, and those of the other keys.
    pub fn partition(&self, keys: &[u64]) -> [Vec<u32>; 2] {
        let (mut passed, mut others) = (vec![0; keys.len()], vec![0; keys.len()]);
        let count = vectors::with_widest_simd(
            #[inline(always)]
            || {
                let (words, passed, others) = (&self.words[..], &mut passed[..], &mut others[..]);
                let mut count = 0;
                for (position, &key) in keys.iter().enumerate() {
                    let (word, bits) = locate(key, self.multiplier, words.len());
                    // Write the position to both lists, and keep it in one, to avoid a branch.
                    passed[count] = position as u32;
                    others[position - count] = position as u32;
                    count += usize::from(words[word] & bits == bits);
                }
                count
            },
        );
        passed.truncate(count);
        others.truncate(keys.len() - count);
        [passed, others]
    }
}

/// The index of a key's word among a power of two of them, and the mask of its bits in that word.
#[inline(always)]
fn locate(key: u64, multiplier: u64, words: usize) -> (usize, u64) {
    let product = u128::from(key) * u128::from(multiplier);
    let hash = product as u64 ^ (product >> 64) as u64;
    ((hash >> 12) as usize & (words - 1), 1 << (hash % 64) | 1 << (hash >> 58))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_member_passes_and_few_other_keys_do() {
        for (seed, stride) in (0..20).zip([1, 1 << 20, 1 << 48, 0x9e37_79b9].into_iter().cycle()) {
            let keys: Vec<u64> = (0..16_384).map(|index| index * stride).collect();
            let [passed, others] =
                KeyFilter::new(&[&keys[..96], &keys[96..4096]], seed).partition(&keys);
            assert!(passed[..4096].iter().copied().eq(0..4096));
            assert_eq!(passed.len() + others.len(), keys.len());
            assert!(passed.len() - 4096 < 250, "{} passed with seed {seed}", passed.len());
        }
    }
}
