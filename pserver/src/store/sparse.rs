//! A shard's rows of a sparse table.
//!
//! Rows lie in fixed chunks, in the order in which they were made, each with its optimizer state
//! beside its weights. A snapshot shares the chunks, and an update copies only those it changes.

use std::hash::BuildHasher;
use std::sync::Arc;

use hashbrown::hash_table::Entry;
use hashbrown::{DefaultHashBuilder, HashTable};

use super::init::Initializer;
use super::rule::Rule;
use crate::{Error, Optimizer, Severity};

/// About this many values make a chunk: 256 KiB.
const CHUNK_VALUES: usize = 1 << 16;
/// The index is this many tables that grow one at a time, so growth makes only short pauses.
const SEGMENTS: usize = 256;

#[derive(Clone, Default)]
pub struct Chunk {
    pub keys: Vec<u64>,
    /// For each key its weights, then each plane of its state.
    pub values: Vec<f32>,
}

pub struct Sparse {
    width: usize,
    /// The values of a row, state included.
    stride: usize,
    /// A chunk has two to this power of rows.
    chunk_bits: u32,
    chunks: Vec<Arc<Chunk>>,
    len: usize,
    /// Row numbers. The hasher is seeded at random, and its order reaches nothing.
    index: Vec<HashTable<u32>>,
    hasher: DefaultHashBuilder,
    initializer: Initializer,
    first_state: Vec<f32>,
}

impl Sparse {
    pub fn new(width: usize, initializer: Initializer, optimizer: &Optimizer) -> Self {
        let first_state = optimizer.first_state().to_vec();
        let stride = width * (1 + first_state.len());
        Self {
            width,
            stride,
            chunk_bits: (CHUNK_VALUES / stride).max(1).ilog2(),
            chunks: Vec::new(),
            len: 0,
            index: (0..SEGMENTS).map(|_| HashTable::new()).collect(),
            hasher: DefaultHashBuilder::default(),
            initializer,
            first_state,
        }
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn width(&self) -> usize {
        self.width
    }

    pub fn stride(&self) -> usize {
        self.stride
    }

    pub fn chunks(&self) -> &[Arc<Chunk>] {
        &self.chunks
    }

    /// Copies out each key's weights, or its first values if it has no row. It makes no rows.
    pub fn gather(&self, keys: &[u64], weights: &mut [f32]) {
        for (&key, weights) in keys.iter().zip(weights.chunks_exact_mut(self.width)) {
            let hash = self.hasher.hash_one(key);
            let is_key = |&row: &u32| key_of(&self.chunks, self.chunk_bits, row) == key;
            match self.index[segment(hash)].find(hash, is_key) {
                Some(&row) => {
                    let (chunk, slot) = locate(self.chunk_bits, row);
                    weights.copy_from_slice(
                        &self.chunks[chunk].values[slot * self.stride..][..self.width],
                    );
                }
                None => self.initializer.fill(key, 0, weights),
            }
        }
    }

    pub fn update(&mut self, keys: &[u64], sums: &[f32], rule: &Rule) -> Result<(), Error> {
        let width = self.width;
        for (&key, sums) in keys.iter().zip(sums.chunks_exact(width)) {
            let (row, is_new) = self.find_or_append(key)?;
            let (chunk, slot) = locate(self.chunk_bits, row);
            let values = &mut Arc::make_mut(&mut self.chunks[chunk]).values;
            let (weights, state) = values[slot * self.stride..][..self.stride].split_at_mut(width);
            if is_new {
                self.initializer.fill(key, 0, weights);
                state
                    .chunks_exact_mut(width)
                    .zip(&self.first_state)
                    .for_each(|(plane, &value)| plane.fill(value));
            }
            rule.apply(weights, state.split_at_mut(width.min(state.len())).into(), sums);
        }
        Ok(())
    }

    /// Sets a row's weights and state, as a checkpoint has them.
    pub fn restore(&mut self, key: u64, values: &[f32]) -> Result<(), Error> {
        let (row, _) = self.find_or_append(key)?;
        let (chunk, slot) = locate(self.chunk_bits, row);
        Arc::make_mut(&mut self.chunks[chunk]).values[slot * self.stride..][..self.stride]
            .copy_from_slice(values);
        Ok(())
    }

    /// The key's row number, and whether that row is new and all zeros.
    fn find_or_append(&mut self, key: u64) -> Result<(u32, bool), Error> {
        let hash = self.hasher.hash_one(key);
        let key_of = |&row: &u32| key_of(&self.chunks, self.chunk_bits, row);
        let rehash = |row: &u32| self.hasher.hash_one(key_of(row));
        let vacancy = match self.index[segment(hash)].entry(hash, |row| key_of(row) == key, rehash)
        {
            Entry::Occupied(entry) => return Ok((*entry.get(), false)),
            Entry::Vacant(vacancy) => vacancy,
        };
        let row = u32::try_from(self.len).map_err(|_| Error::Aborted {
            cause: "a shard holds at most 2^32 rows of one table; start afresh on more shards"
                .into(),
            severity: Severity::Fatal,
        })?;
        vacancy.insert(row);
        self.len += 1;

        let (chunk, slot) = locate(self.chunk_bits, row);
        if slot == 0 {
            self.chunks.push(Arc::default());
        }
        let chunk = Arc::make_mut(&mut self.chunks[chunk]);
        // Exactly to the chunk's full size, also after a copy made it tight.
        let rows_to_come = (1 << self.chunk_bits) - slot;
        chunk.keys.reserve_exact(rows_to_come);
        chunk.values.reserve_exact(rows_to_come * self.stride);
        chunk.keys.push(key);
        chunk.values.resize(chunk.values.len() + self.stride, 0.0);
        Ok((row, true))
    }
}

fn locate(chunk_bits: u32, row: u32) -> (usize, usize) {
    ((row >> chunk_bits) as usize, (row & ((1 << chunk_bits) - 1)) as usize)
}

fn key_of(chunks: &[Arc<Chunk>], chunk_bits: u32, row: u32) -> u64 {
    let (chunk, slot) = locate(chunk_bits, row);
    chunks[chunk].keys[slot]
}

/// hashbrown uses the hash's lowest bits and its highest seven, so these come from the middle.
fn segment(hash: u64) -> usize {
    (hash >> 40) as usize % SEGMENTS
}
