//! A shard's rows of a sparse table.
//!
//! Rows lie in fixed chunks, in the order in which they were made, each with its optimizer state
//! beside its weights. A snapshot shares the chunks, and an update copies only those it changes.

use std::hint::black_box;
use std::sync::Arc;

use super::index::{Hash, Index};
use super::init::Initializer;
use super::rule::Rule;
use crate::{Error, Optimizer, Severity};

/// About this many values make a chunk: 256 KiB.
const CHUNK_VALUES: usize = 1 << 16;
/// Keys are looked up this many at a time, so that their cache misses overlap.
const BATCH: usize = 64;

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
    index: Index,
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
            index: Index::with_capacity(0),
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
        for (keys, weights) in keys.chunks(BATCH).zip(weights.chunks_mut(BATCH * self.width)) {
            let hashes = self.warm_up(keys);
            for ((&key, hash), weights) in
                keys.iter().zip(hashes).zip(weights.chunks_exact_mut(self.width))
            {
                match self.find(key, hash) {
                    Some(row) => {
                        let (chunk, slot) = self.locate(row);
                        weights.copy_from_slice(
                            &self.chunks[chunk].values[slot * self.stride..][..self.width],
                        );
                    }
                    None => self.initializer.fill(key, 0, weights),
                }
            }
        }
    }

    pub fn update(&mut self, keys: &[u64], sums: &[f32], rule: &Rule) -> Result<(), Error> {
        let (width, stride) = (self.width, self.stride);
        for (keys, sums) in keys.chunks(BATCH).zip(sums.chunks(BATCH * width)) {
            let hashes = self.warm_up(keys);
            for ((&key, hash), sums) in keys.iter().zip(hashes).zip(sums.chunks_exact(width)) {
                let row = match self.find(key, hash) {
                    Some(row) => row,
                    None => self.make_row(key, hash)?,
                };
                let (chunk, slot) = self.locate(row);
                let values = &mut Arc::make_mut(&mut self.chunks[chunk]).values;
                let (weights, state) = values[slot * stride..][..stride].split_at_mut(width);
                rule.apply(weights, state.split_at_mut(width.min(state.len())).into(), sums);
            }
        }
        Ok(())
    }

    /// Adds rows from a checkpoint. `fill` writes their weights and state, some rows at a time.
    /// Nothing finds them before `build_index`.
    pub fn restore<E: From<Error>>(
        &mut self,
        mut keys: &[u64],
        mut fill: impl FnMut(&mut [f32]) -> Result<(), E>,
    ) -> Result<(), E> {
        while !keys.is_empty() {
            let stride = self.stride;
            let values = self.append(keys)?;
            keys = &keys[values.len() / stride..];
            fill(values)?;
        }
        Ok(())
    }

    /// Says whether every key is there only once.
    pub fn build_index(&mut self) -> bool {
        self.index = Index::with_capacity(self.len);
        let mut hashes = [Hash::default(); BATCH];
        let mut rows = 0..;
        for keys in self.chunks.iter().flat_map(|chunk| chunk.keys.chunks(BATCH)) {
            self.index.prepare(keys, &mut hashes);
            for ((&key, &hash), row) in keys.iter().zip(&hashes).zip(&mut rows) {
                if self.find(key, hash).is_some() {
                    return false;
                }
                self.index.insert(hash, row);
            }
        }
        true
    }

    /// Hashes a batch of keys, and brings their rows into cache.
    fn warm_up(&self, keys: &[u64]) -> [Hash; BATCH] {
        let (mut hashes, mut rows) = ([Hash::default(); BATCH], [None; BATCH]);
        self.index.prepare(keys, &mut hashes);
        for (row, &hash) in rows.iter_mut().zip(&hashes[..keys.len()]) {
            *row = self.index.find(hash, |_| true);
        }
        let touch = |row| {
            let (chunk, slot) = self.locate(row);
            let (chunk, start) = (&self.chunks[chunk], slot * self.stride);
            chunk.keys[slot]
                ^ u64::from(
                    chunk.values[start].to_bits() ^ chunk.values[start + self.stride - 1].to_bits(),
                )
        };
        black_box(rows.into_iter().flatten().map(touch).fold(0, |all, bits| all ^ bits));
        hashes
    }

    fn find(&self, key: u64, hash: Hash) -> Option<u32> {
        self.index.find(hash, |row| {
            let (chunk, slot) = self.locate(row);
            self.chunks[chunk].keys[slot] == key
        })
    }

    fn make_row(&mut self, key: u64, hash: Hash) -> Result<u32, Error> {
        let row = self.len as u32;
        self.append(&[key])?;
        self.index.insert(hash, row);
        let (chunk, slot) = self.locate(row);
        let values = &mut Arc::make_mut(&mut self.chunks[chunk]).values[slot * self.stride..];
        let (weights, state) = values.split_at_mut(self.width);
        self.initializer.fill(key, 0, weights);
        state
            .chunks_exact_mut(self.width)
            .zip(&self.first_state)
            .for_each(|(plane, &value)| plane.fill(value));
        Ok(row)
    }

    /// Adds rows of zeros for as many of the keys as fit the last chunk, and gives their values.
    fn append(&mut self, keys: &[u64]) -> Result<&mut [f32], Error> {
        if self.len + keys.len() > u32::MAX as usize {
            return Err(Error::Aborted {
                cause:
                    "a shard holds fewer than 2^32 rows of one table; start afresh on more shards"
                        .into(),
                severity: Severity::Fatal,
            });
        }
        let (chunk, slot) = self.locate(self.len as u32);
        if slot == 0 {
            self.chunks.push(Arc::default());
        }
        let chunk = Arc::make_mut(&mut self.chunks[chunk]);
        // Exactly to the chunk's full size, also after a copy made it tight.
        let room = (1 << self.chunk_bits) - slot;
        chunk.keys.reserve_exact(room);
        chunk.values.reserve_exact(room * self.stride);
        let count = keys.len().min(room);
        self.len += count;
        chunk.keys.extend_from_slice(&keys[..count]);
        chunk.values.resize((slot + count) * self.stride, 0.0);
        Ok(&mut chunk.values[slot * self.stride..])
    }

    /// A row's chunk, and its place in that.
    fn locate(&self, row: u32) -> (usize, usize) {
        ((row >> self.chunk_bits) as usize, (row & ((1 << self.chunk_bits) - 1)) as usize)
    }
}
