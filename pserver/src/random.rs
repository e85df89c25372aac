//! The crate's only source of randomness. The state machines never call it: they are given their
//! seeds and ids, so that a simulation replays exactly.

pub fn random_u64() -> u64 {
    getrandom::u64().expect("the kernel supplies random bytes")
}
