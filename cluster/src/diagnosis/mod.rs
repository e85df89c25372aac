//! Reads the statuses of a job's shards, and says where the job stands and what holds it up.
//!
//! The input is one [`ShardView`] for each shard, all from the same poll. Nothing here does I/O.

mod json;
mod lateness;
mod names;
mod shard;
mod table;
#[cfg(test)]
mod tests;
mod verdict;

pub use json::to_json;
pub use shard::ShardView;
pub use table::to_lines;
pub use verdict::{JobDiagnosis, JobState};
