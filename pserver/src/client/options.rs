//! What a client needs to know before it dials.

use std::collections::HashSet;
use std::num::{NonZeroU32, NonZeroUsize};
use std::thread;

use outrigger_transport::Address;

use crate::Error;
use crate::memory::MemoryBudget;
use crate::placement::Layout;
use crate::settings::PSERVERS;

/// The most threads that move a client's bytes by default.
const MAX_DEFAULT_IO_THREADS: usize = 8;

/// Where the shards are, and which trainer this is. Start from [`ClientOptions::new`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ClientOptions {
    /// The shards, in the same order on every trainer.
    pub shards: Vec<Address>,
    /// Shards that hold the sparse tables. If there are none, `shards` hold the sparse tables too.
    pub sparse_shards: Vec<Address>,
    /// How many pservers run the shards. Each must have an equal run of `shards`, and of
    /// `sparse_shards`. A shard's second copy goes to another pserver. By default each shard counts as
    /// a pserver of its own.
    pub pservers: Option<NonZeroUsize>,
    /// This trainer's number, from 0. Without `workers`, that is its rank.
    pub rank: u32,
    /// How many trainer processes share the job's ranks. By default there is one for each rank. See
    /// [`Client::ranks`](crate::Client::ranks).
    pub workers: Option<NonZeroU32>,
    /// The bytes of past pushes to hold for a replay. The last two pushes are held whatever their size.
    pub replay_memory: u64,
    /// How many threads, the caller's included, move large transfers to and from different shards. By
    /// default half of the cores, and at most 8. There are never more threads than shards.
    pub io_threads: Option<NonZeroUsize>,
}

/// The default for [`ClientOptions::replay_memory`], where this many `trainers` share one cgroup or
/// host. Each gets one GiB, or its part of a quarter of that memory if that is less.
pub fn default_replay_memory(trainers: usize) -> u64 {
    replay_memory_within(MemoryBudget::new(None).capacity(), trainers)
}

fn replay_memory_within(memory: u64, trainers: usize) -> u64 {
    ClientOptions::DEFAULT_REPLAY_MEMORY.min(memory / 4 / trainers.max(1) as u64)
}

impl ClientOptions {
    /// The most that [`default_replay_memory`] gives: one GiB.
    pub const DEFAULT_REPLAY_MEMORY: u64 = 1 << 30;

    /// Options with no sparse-only shards, and with the [default replay memory](default_replay_memory).
    pub fn new(shards: Vec<Address>, rank: u32) -> Self {
        Self {
            shards,
            sparse_shards: Vec::new(),
            pservers: None,
            rank,
            workers: None,
            replay_memory: default_replay_memory(1),
            io_threads: None,
        }
    }

    pub(super) fn io_threads(&self) -> NonZeroUsize {
        let half_of_the_cores =
            || thread::available_parallelism().map_or(1, |cores| cores.get() / 2);
        let wanted = self
            .io_threads
            .map_or_else(|| half_of_the_cores().min(MAX_DEFAULT_IO_THREADS), NonZeroUsize::get);
        let shards = self.shards.len() + self.sparse_shards.len();
        NonZeroUsize::new(wanted.min(shards)).unwrap_or(NonZeroUsize::MIN)
    }

    pub(super) fn layout(&self) -> Layout {
        Layout { dense: self.shards.len() as u32, sparse: self.sparse_shards.len() as u32 }
    }

    /// Every shard, in the order of their indices.
    pub(super) fn addresses(&self) -> Result<Vec<Address>, Error> {
        if self.shards.is_empty() {
            return Err(Error::Invalid(format!(
                "a job needs at least one shard for dense tables; check {PSERVERS}"
            )));
        }
        if let Some(pservers) = self.pservers
            && [&self.shards, &self.sparse_shards].iter().any(|list| list.len() % pservers != 0)
        {
            return Err(Error::Invalid(format!(
                "{pservers} pservers cannot share the shards equally"
            )));
        }
        let (all, mut seen) = ([&self.shards[..], &self.sparse_shards].concat(), HashSet::new());
        match all.iter().find(|address| !seen.insert(*address)) {
            Some(duplicate) => Err(Error::Invalid(format!(
                "{duplicate} is listed as two shards; check {PSERVERS}"
            ))),
            None => Ok(all),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_default_replay_memory_is_a_quarter_of_a_small_cgroup() {
        assert_eq!(replay_memory_within(512 << 20, 1), 128 << 20);
        assert_eq!(replay_memory_within(512 << 20, 4), 32 << 20);
        assert_eq!(replay_memory_within(64 << 30, 4), 1 << 30);
    }
}
