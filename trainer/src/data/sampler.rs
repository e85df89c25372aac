//! Deals a rank's records into batches, each record once a pass, in bounded memory.
//!
//! A pass is cut into windows that fit in memory, and each window is shuffled whole. With `n`
//! windows, every run of `n` neighbouring blocks gives one block to each, so a window is an even
//! sample of all the data however that is sorted. The order depends only on the seed, the rank and
//! the pass, and a [`Position`] is all that is needed to resume.

use prefetch_index::prefetch_index;
use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::{Rng, SeedableRng};
use serde::{Deserialize, Serialize};

use super::batch::{Batch, Encoder};
use super::cache::{Blocks, Cache};
use crate::error::Result;

pub(super) const WINDOW_BYTES: u64 = 32 << 20;
/// Shuffled records lie anywhere in the window, so each is fetched this many turns early.
const AHEAD: usize = 6;

/// The next record to be dealt.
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

#[derive(Clone, Copy)]
pub(crate) enum Order {
    AsInFiles,
    Shuffled { seed: u64, rank: u32 },
}

pub(crate) struct Sampler<'a> {
    cache: &'a Cache,
    encoder: Encoder<'a>,
    order: Order,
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

    /// Replaces `batch` with the `rows` records at `position`, and moves that past them.
    /// The last batch of a pass may be short, and those after it are empty.
    pub fn fill(&mut self, batch: &mut Batch, rows: usize, position: &mut Position) -> Result<()> {
        batch.clear();
        while batch.rows() < rows && position.window < self.windows {
            self.load(position.pass, position.window)?;
            let left = self.window.records.get(position.record..).unwrap_or_default();
            for (index, record) in left.iter().take(rows - batch.rows()).enumerate() {
                if let Some(later) = left.get(index + AHEAD) {
                    let lines = later.clone().step_by(64).take(8);
                    lines.for_each(|byte| prefetch_index(&self.window.bytes, byte));
                }
                let record = &self.window.bytes[record.clone()];
                self.encoder.append(record, batch).ok_or_else(|| self.cache.discard())?;
                position.record += 1;
            }
            if position.record >= self.window.records.len() {
                *position = Position { window: position.window + 1, record: 0, ..*position };
            }
        }
        Ok(())
    }

    fn load(&mut self, pass: u64, window: u64) -> Result<()> {
        if self.loaded == Some((pass, window)) {
            return Ok(());
        }
        self.loaded = None;
        self.window.clear();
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

pub(super) fn generator(key: [u64; 4]) -> ChaCha8Rng {
    ChaCha8Rng::from_seed(bytemuck::cast(key.map(u64::to_le)))
}

// These two use raw words, because the `rand` crate's algorithms may change between its releases.

pub(super) fn below(bound: u64, generator: &mut ChaCha8Rng) -> u64 {
    ((u128::from(generator.next_u64()) * u128::from(bound)) >> 64) as u64
}

fn shuffle<T>(items: &mut [T], generator: &mut ChaCha8Rng) {
    for last in (1..items.len()).rev() {
        items.swap(last, below(last as u64 + 1, generator) as usize);
    }
}
