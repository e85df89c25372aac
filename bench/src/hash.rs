//! Hashing, for repeatable pseudo-random numbers.

/// SplitMix64's output function.
pub fn mix(word: u64) -> u64 {
    let word = (word ^ (word >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let word = (word ^ (word >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    word ^ (word >> 31)
}

/// Hashes a sequence of words. A change to any one word changes the result.
pub fn hash(words: impl IntoIterator<Item = u64>) -> u64 {
    words.into_iter().fold(0, |sum, word| mix(sum.wrapping_add(0x9e37_79b9_7f4a_7c15) ^ word))
}
