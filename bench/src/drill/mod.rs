//! Puts a running job through seeded faults, and audits what comes of it.
//!
//! A [`Director`] takes faults from a [`Plan`], deals them to the job's [`Processes`] and proxies,
//! and times each in an [`Entry`]. The [`Workload`] is a job whose every update can be counted. It
//! runs as far as its [`Horizon`], and ends in an [`Audit`].

mod audit;
mod director;
mod horizon;
mod ledger;
mod schedule;
mod timeline;
mod workload;

pub use audit::Audit;
pub use director::{Director, Killed, Processes};
pub use horizon::Horizon;
pub use schedule::{Kind, Plan, Process};
pub use timeline::{Entry, Tally};
pub use workload::{Sabotage, Workload};

/// SplitMix64's output function.
fn mix(word: u64) -> u64 {
    let word = (word ^ (word >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let word = (word ^ (word >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    word ^ (word >> 31)
}

/// A change to any one word changes the result.
fn hash(words: impl IntoIterator<Item = u64>) -> u64 {
    words.into_iter().fold(0, |sum, word| mix(sum.wrapping_add(0x9e37_79b9_7f4a_7c15) ^ word))
}
