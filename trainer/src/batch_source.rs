//! Builds the batches of a pass. If a core is free, a thread builds them ahead of the steps.
//!
//! Each batch carries the position that follows it. A rank's state holds the position of the last
//! batch that the rank took, so a checkpoint never counts a batch that was only built.

use std::num::NonZeroUsize;
use std::sync::mpsc::{self, Receiver, Sender};
use std::{mem, thread};

use outrigger_pserver::{Buf, Pool};

use crate::data::{Batch, Position, Sampler};
use crate::error::{Error, Result};
use crate::model::{BatchKeys, Lookup};

/// Batches cross between the threads in groups of about this size, so that small batches do not
/// cost a wake-up each. There are two groups: one is used while the other is filled.
const GROUP_BYTES: usize = 1 << 20;
const MAX_GROUP_BATCHES: usize = 64;

/// A batch with its keys, ready for a step.
#[derive(Default)]
pub(crate) struct PreparedBatch {
    pub batch: Batch,
    /// On GPUs, a copy of the batch's numbers in pooled memory, which is pinned once and then reused.
    pub pooled_numbers: Buf,
    /// The batch's keys, for each of the graph's lookups.
    pub keys: Vec<BatchKeys>,
    /// Where the next batch begins.
    pub position_after: Position,
    /// Whether this batch is the last of a round in which every sampler's batch was empty.
    ends_pass: bool,
}

/// Consecutive batches, and the error that follows them, if there is one.
#[derive(Default)]
struct BatchGroup {
    batches: Vec<PreparedBatch>,
    error: Option<Error>,
}

/// Receives the batches that another thread builds.
struct BatchQueue {
    full_groups: Receiver<BatchGroup>,
    /// Returns used groups to the building thread.
    used_groups: Sender<BatchGroup>,
    group: BatchGroup,
    /// How many batches of `group` have been handed out.
    taken: usize,
}

/// The batches of one pass, in order. They come in rounds, with one from each sampler.
pub(crate) trait Batches {
    /// Replaces `prepared` with the next batch. A round of empty batches ends the pass. Do not call
    /// this again after such a round or an error.
    fn next_batch(&mut self, prepared: &mut PreparedBatch) -> Result<()>;
}

/// Draws batches from a sampler for each rank, and gathers their keys.
pub(crate) struct BatchSource<'a> {
    samplers: Vec<Sampler<'a>>,
    lookups: &'a [Lookup],
    batch_size: usize,
    /// The pool of `pooled_numbers`, if the layers run on GPUs.
    pool: Option<Pool>,
    /// Whether a thread builds the batches ahead. The batches are the same either way.
    pub builds_ahead: bool,
}

impl<'a> BatchSource<'a> {
    /// `threads` is the number of threads that compute the layers.
    pub fn new(
        samplers: Vec<Sampler<'a>>,
        lookups: &'a [Lookup],
        batch_size: usize,
        threads: NonZeroUsize,
        pool: Option<Pool>,
    ) -> Self {
        // One core is left to a shard. A thread that took turns with the shard or the trainer would
        // stop them from spinning, which costs more than building ahead saves.
        let cores = thread::available_parallelism().map_or(1, NonZeroUsize::get);
        Self { samplers, lookups, batch_size, pool, builds_ahead: cores - 1 > threads.get() }
    }

    /// Calls `consume` with the batches from the samplers' `positions` to the end of their pass. No
    /// thread outlives the call.
    pub fn with_batches<T>(
        &mut self,
        mut positions: Vec<Position>,
        consume: impl FnOnce(&mut dyn Batches) -> Result<T>,
    ) -> Result<T> {
        let (mut next, mut rows_in_round) = (0, 0);
        let mut prepare = |prepared: &mut PreparedBatch| {
            self.samplers[next].fill(&mut prepared.batch, self.batch_size, &mut positions[next])?;
            prepared.position_after = positions[next];
            if let Some(pool) = &self.pool {
                // The old buffer goes back first, so that the pool can lend it again.
                prepared.pooled_numbers = Buf::default();
                let copy = pool.copy(&prepared.batch.numbers);
                prepared.pooled_numbers = copy.map_err(outrigger_pserver::Error::from)?;
            }
            next = (next + 1) % positions.len();
            rows_in_round += prepared.batch.rows();
            prepared.ends_pass = next == 0 && mem::take(&mut rows_in_round) == 0;
            prepared.keys.resize_with(self.lookups.len(), BatchKeys::default);
            for (lookup, keys) in self.lookups.iter().zip(&mut prepared.keys) {
                lookup.gather(&prepared.batch, keys);
            }
            Ok(())
        };
        if self.builds_ahead { BatchQueue::run(prepare, consume) } else { consume(&mut prepare) }
    }
}

/// A function builds each batch when it is asked for.
impl<F: FnMut(&mut PreparedBatch) -> Result<()>> Batches for F {
    fn next_batch(&mut self, prepared: &mut PreparedBatch) -> Result<()> {
        self(prepared)
    }
}

impl BatchQueue {
    /// Runs `consume`, while another thread calls `prepare` until the pass ends or it fails.
    fn run<T>(
        mut prepare: impl FnMut(&mut PreparedBatch) -> Result<()> + Send,
        consume: impl FnOnce(&mut dyn Batches) -> Result<T>,
    ) -> Result<T> {
        let (full_sender, full_groups) = mpsc::channel();
        let (used_groups, used_receiver) = mpsc::channel();
        let build = move || {
            for mut group in [BatchGroup::default()].into_iter().chain(used_receiver) {
                let has_more = group.fill(&mut prepare);
                if full_sender.send(group).is_err() || !has_more {
                    return;
                }
            }
        };
        thread::scope(|scope| {
            let spawned = thread::Builder::new().name("batches".into()).spawn_scoped(scope, build);
            spawned.map_err(|cause| Error::Threads { cause: cause.to_string() })?;
            // Dropping the queue ends the thread.
            consume(&mut Self { full_groups, used_groups, group: BatchGroup::default(), taken: 0 })
        })
    }
}

impl Batches for BatchQueue {
    fn next_batch(&mut self, prepared: &mut PreparedBatch) -> Result<()> {
        while self.taken == self.group.batches.len() {
            if let Some(error) = self.group.error.take() {
                return Err(error);
            }
            let full = self.full_groups.recv().expect("the thread says how it ended");
            // Sending fails only if the thread has built its last batch.
            let _ = self.used_groups.send(mem::replace(&mut self.group, full));
            self.taken = 0;
        }
        mem::swap(prepared, &mut self.group.batches[self.taken]);
        self.taken += 1;
        Ok(())
    }
}

impl BatchGroup {
    /// Replaces the batches with the next ones, and reuses their memory. Returns false if the group
    /// is the last.
    fn fill(&mut self, prepare: &mut impl FnMut(&mut PreparedBatch) -> Result<()>) -> bool {
        let (mut used, mut bytes) = (mem::take(&mut self.batches).into_iter(), 0);
        while bytes < GROUP_BYTES && self.batches.len() < MAX_GROUP_BATCHES {
            let mut prepared = used.next().unwrap_or_default();
            if let Err(error) = prepare(&mut prepared) {
                self.error = Some(error);
                return false;
            }
            let is_end = prepared.ends_pass;
            bytes += prepared.batch.bytes();
            self.batches.push(prepared);
            if is_end {
                return false;
            }
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Prepares batches whose labels count up from 1, each with `floats` numbers. After `count` of
    /// them, it fails.
    fn counting(
        built: &mut usize,
        count: usize,
        floats: usize,
    ) -> impl FnMut(&mut PreparedBatch) -> Result<()> + Send {
        move |prepared| {
            if *built == count {
                return Err(Error::Foreign { what: "batch" });
            }
            *built += 1;
            prepared.batch.labels = vec![*built as f32];
            prepared.batch.numbers.resize(floats, 0.0);
            Ok(())
        }
    }

    #[test]
    fn an_error_comes_after_every_batch_that_was_built_before_it() {
        for count in [0, 1, 63, 64, 65, 1000] {
            let mut labels = Vec::new();
            let outcome = BatchQueue::run::<()>(counting(&mut 0, count, 1), |batches| {
                let mut prepared = PreparedBatch::default();
                loop {
                    batches.next_batch(&mut prepared)?;
                    labels.push(prepared.batch.labels[0] as usize);
                }
            });
            assert!(matches!(outcome, Err(Error::Foreign { what: "batch" })));
            assert!(labels.into_iter().eq(1..=count), "{count} batches");
        }
    }

    #[test]
    fn the_thread_stays_one_large_batch_ahead_and_ends_with_its_consumer() {
        let mut built = 0;
        let take_three = |batches: &mut dyn Batches| {
            (0..3).try_for_each(|_| batches.next_batch(&mut Default::default()))
        };
        BatchQueue::run(counting(&mut built, usize::MAX, GROUP_BYTES), take_three).unwrap();
        assert_eq!(built, 4);
    }
}
