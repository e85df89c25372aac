//! Draws batches from a rank's cached records, each record once a pass, in bounded memory.
//!
//! A pass is cut into windows that fit in memory, and each window is shuffled whole. With `n`
//! windows, every run of `n` neighbouring blocks gives one block to each, so a window is an even
//! sample of all the data however that is sorted. The order depends only on the seed, the rank and
//! the pass, and a [`Position`] is all that is needed to resume.

use prefetch_index::prefetch_index;
use serde::{Deserialize, Serialize};

use super::batch::{Batch, Encoder};
use super::cache::{Blocks, Cache};
use super::random::{below, generator, shuffle};
use crate::error::Result;

pub(super) const WINDOW_BYTES: u64 = 32 << 20;
/// Shuffled records lie anywhere in the window, so each is prefetched into the CPU's cache this
/// many records early.
const PREFETCH_DISTANCE: usize = 16;
/// The CPU itself prefetches the rest of a longer record.
const MAX_PREFETCH_BYTES: usize = 512;
const CACHE_LINE_BYTES: usize = 64;

/// Where a [`Sampler`] is in the data: the next record to draw. Checkpoints store the position, so
/// that a job can resume.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Position {
    pub pass: u64,
    window: u64,
    record: usize,
}

impl Position {
    pub fn next_pass(self) -> Self {
        Self { pass: self.pass + 1, window: 0, record: 0 }
    }
}

/// The order in which a [`Sampler`] draws records.
#[derive(Clone, Copy)]
pub(crate) enum Order {
    AsInFiles,
    Shuffled { seed: u64, rank: u32 },
}

/// Fills batches from a cache, and holds one window of the data in memory.
pub(crate) struct Sampler<'a> {
    cache: &'a Cache,
    encoder: Encoder<'a>,
    order: Order,
    /// The number of windows in one pass.
    windows: u64,
    window: Blocks,
    /// The pass and number of the window in memory.
    loaded: Option<(u64, u64)>,
}

impl<'a> Sampler<'a> {
    pub(super) fn new(
        cache: &'a Cache,
        encoder: Encoder<'a>,
        order: Order,
        window_bytes: u64,
    ) -> Self {
        let windows = match order {
            Order::AsInFiles => cache.blocks(),
            Order::Shuffled { .. } => cache.nominal_bytes().div_ceil(window_bytes),
        };
        Self { cache, encoder, order, windows, window: Blocks::default(), loaded: None }
    }

    /// Replaces `batch` with the `rows` records at `position`, and moves `position` past them.
    /// The last batch of a pass may be short, and those after it are empty.
    pub fn fill(&mut self, batch: &mut Batch, rows: usize, position: &mut Position) -> Result<()> {
        batch.clear();
        while batch.rows() < rows && position.window < self.windows {
            self.load(position.pass, position.window)?;
            let bytes = &*self.window.bytes;
            let remaining = self.window.records.get(position.record..).unwrap_or_default();
            for (index, record) in remaining.iter().take(rows - batch.rows()).enumerate() {
                if let Some(upcoming) = remaining.get(index + PREFETCH_DISTANCE) {
                    let end = upcoming.end.min(upcoming.start + MAX_PREFETCH_BYTES);
                    for line in upcoming.start / CACHE_LINE_BYTES..end.div_ceil(CACHE_LINE_BYTES) {
                        prefetch_index(bytes, line * CACHE_LINE_BYTES);
                    }
                }
                let record = &bytes[record.clone()];
                self.encoder.append(record, batch).ok_or_else(|| self.cache.discard())?;
                position.record += 1;
            }
            if position.record >= self.window.records.len() {
                *position = Position { window: position.window + 1, record: 0, ..*position };
            }
        }
        Ok(())
    }

    /// Reads a window of a pass into memory, unless that window is there already.
    fn load(&mut self, pass: u64, window: u64) -> Result<()> {
        if self.loaded == Some((pass, window)) {
            return Ok(());
        }
        self.loaded = None;
        self.window.clear();
        self.window.reserve((self.cache.block_bytes() / self.windows) as usize)?;
        match self.order {
            Order::AsInFiles => self.cache.read(window, &mut self.window)?,
            Order::Shuffled { seed, rank } => {
                let generator = |stream| generator([seed, rank.into(), pass, stream]);
                let mut rotations = generator(0);
                for run in (0..self.cache.blocks()).step_by(self.windows as usize) {
                    let block = run + (window + below(self.windows, &mut rotations)) % self.windows;
                    if block < self.cache.blocks() {
                        self.cache.read(block, &mut self.window)?;
                    }
                }
                shuffle(&mut self.window.records, &mut generator(1 + window));
            }
        }
        self.loaded = Some((pass, window));
        Ok(())
    }
}
