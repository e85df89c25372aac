//! The memory of a sparse table: rows in fixed chunks, in the order in which they were made.
//!
//! A snapshot shares the chunks. Until it lets go of one, that chunk's changed rows lie aside, so
//! writing a checkpoint costs memory only for the rows that change meanwhile.

use std::mem;

use outrigger_transport::{Buf, BufMut, Pool};
use prefetch_index::prefetch_index;

use crate::Error;

/// A row starts with its key, in the place of this many values.
pub const KEY_LEN: usize = 2;
/// A chunk has at most this many values, or one row: 256 KiB.
const CHUNK_LEN: usize = 1 << 16;
const LINE_LEN: usize = 16;
/// Past this many values, the processor has noticed that a row is read in order.
const PREFETCHED_LEN: usize = 8 * LINE_LEN;

pub struct Rows {
    /// The values of a row, its key included.
    row_len: usize,
    chunk_rows: u32,
    len: u32,
    chunks: Vec<Chunk>,
    /// No chunk before this one is shared.
    first_shared: usize,
    /// Chunks of changed rows, and how many rows they hold.
    aside: Vec<BufMut>,
    aside_len: u32,
    pool: Pool,
}

enum Chunk {
    Own(BufMut),
    Shared {
        base: Buf,
        /// For each slot, one more than its row's place aside, or zero. Empty while none has changed.
        moved: Vec<u32>,
    },
}

/// Starts to bring a row into cache.
#[inline(always)]
pub fn prefetch(row: &[f32]) {
    // A row need not start on a line, so it may reach into one more.
    let (end, mut index) = (row.len().min(PREFETCHED_LEN), 0);
    while index < end {
        prefetch_index(row, index);
        index += LINE_LEN;
    }
    prefetch_index(row, end.saturating_sub(1));
}

#[inline(always)]
pub fn key_of(row: &[f32]) -> u64 {
    bytemuck::cast([row[0], row[1]])
}

impl Rows {
    pub fn new(values: usize, pool: &Pool) -> Self {
        let row_len = KEY_LEN + values;
        Self {
            row_len,
            chunk_rows: (CHUNK_LEN / row_len).max(1) as u32,
            len: 0,
            chunks: Vec::new(),
            first_shared: 0,
            aside: Vec::new(),
            aside_len: 0,
            pool: pool.clone(),
        }
    }

    pub fn len(&self) -> u32 {
        self.len
    }

    pub fn row_len(&self) -> usize {
        self.row_len
    }

    #[inline(always)]
    pub fn get(&self, row: u32) -> &[f32] {
        let (chunk, slot) = self.locate(row);
        let (bytes, slot): (&[u8], _) = match &self.chunks[chunk] {
            Chunk::Own(own) => (own, slot),
            Chunk::Shared { base, moved } => match moved.get(slot) {
                None | Some(0) => (base, slot),
                Some(place) => {
                    let (chunk, slot) = self.locate(place - 1);
                    (&self.aside[chunk], slot)
                }
            },
        };
        bytemuck::cast_slice(&bytes[4 * slot * self.row_len..][..4 * self.row_len])
    }

    #[inline(always)]
    pub fn get_mut(&mut self, row: u32) -> Result<&mut [f32], Error> {
        let (chunk, slot) = self.locate(row);
        let (own, slot) = if let Chunk::Shared { .. } = self.chunks[chunk] {
            let place = self.set_aside(chunk, slot)?;
            let (chunk, slot) = self.locate(place);
            (&mut self.aside[chunk], slot)
        } else {
            let Chunk::Own(own) = &mut self.chunks[chunk] else { unreachable!() };
            (own, slot)
        };
        Ok(bytemuck::cast_slice_mut(&mut own[4 * slot * self.row_len..][..4 * self.row_len]))
    }

    /// Adds up to `count` rows, as many as fit one chunk, for the caller to fill.
    pub fn append(&mut self, count: usize) -> Result<&mut [f32], Error> {
        let (chunk, slot) = self.locate(self.len);
        let (row_bytes, full) = (4 * self.row_len, self.chunk_rows as usize);
        let end = full.min(slot + count);
        if slot == 0 {
            self.chunks.push(Chunk::Own(BufMut::default()));
        }
        if !matches!(&self.chunks[chunk], Chunk::Own(own) if own.len() >= end * row_bytes) {
            // A small table stays small.
            self.copy_chunk(chunk, if chunk == 0 { full.min(4 * end) } else { full })?;
        }
        self.len += (end - slot) as u32;
        let Chunk::Own(own) = &mut self.chunks[chunk] else { unreachable!() };
        Ok(bytemuck::cast_slice_mut(&mut own[slot * row_bytes..end * row_bytes]))
    }

    /// The rows of each chunk as they are now. Let go of them in order.
    pub fn share(&mut self) -> Result<Vec<Buf>, Error> {
        self.reclaim();
        for index in self.first_shared..self.chunks.len() {
            if matches!(&self.chunks[index], Chunk::Shared { moved, .. } if !moved.is_empty()) {
                self.copy_chunk(index, self.rows_in(index))?;
            }
        }
        (self.first_shared, self.aside, self.aside_len) = (0, Vec::new(), 0);
        let chunks = 0..self.chunks.len();
        let share = |index| {
            let base = match self.take_chunk(index) {
                Chunk::Own(own) => own.freeze(),
                Chunk::Shared { base, .. } => base,
            };
            let rows = base.slice(0..4 * self.row_len * self.rows_in(index));
            self.chunks[index] = Chunk::Shared { base, moved: Vec::new() };
            rows
        };
        Ok(chunks.map(share).collect())
    }

    /// Takes back the chunks that no snapshot holds any more, and puts their changed rows back.
    pub fn reclaim(&mut self) {
        while self.first_shared < self.chunks.len() {
            let index = self.first_shared;
            self.chunks[index] = match self.take_chunk(index) {
                Chunk::Shared { base, moved } => match base.try_into_mut() {
                    Ok(own) => self.with_changes(own, &moved),
                    Err(base) => return self.chunks[index] = Chunk::Shared { base, moved },
                },
                own => own,
            };
            self.first_shared += 1;
        }
        (self.aside, self.aside_len) = (Vec::new(), 0);
    }

    /// Gives the place aside of a shared chunk's row, which it copies there if need be.
    fn set_aside(&mut self, chunk: usize, slot: usize) -> Result<u32, Error> {
        let (row_bytes, full) = (4 * self.row_len, self.chunk_rows as usize);
        let (aside_chunk, aside_slot) = self.locate(self.aside_len);
        let Chunk::Shared { base, moved } = &mut self.chunks[chunk] else { unreachable!() };
        moved.resize(base.len() / row_bytes, 0);
        if moved[slot] == 0 {
            if aside_slot == 0 {
                // A table of one chunk needs no more, since growing ends that chunk's sharing.
                let bytes = if self.len > self.chunk_rows { full * row_bytes } else { base.len() };
                self.aside.push(self.pool.take(bytes)?);
            }
            self.aside[aside_chunk][aside_slot * row_bytes..][..row_bytes]
                .copy_from_slice(&base[slot * row_bytes..][..row_bytes]);
            self.aside_len += 1;
            moved[slot] = self.aside_len;
        }
        Ok(moved[slot] - 1)
    }

    /// Replaces a chunk with a copy of its own that has room for `rows`.
    fn copy_chunk(&mut self, index: usize, rows: usize) -> Result<(), Error> {
        let mut copy = self.pool.take(4 * self.row_len * rows)?;
        let used = 4 * self.row_len * self.rows_in(index);
        let (base, moved) = match self.take_chunk(index) {
            Chunk::Own(own) => (own.freeze(), Vec::new()),
            Chunk::Shared { base, moved } => (base, moved),
        };
        copy[..used].copy_from_slice(&base[..used]);
        self.chunks[index] = self.with_changes(copy, &moved);
        Ok(())
    }

    fn with_changes(&self, mut own: BufMut, moved: &[u32]) -> Chunk {
        let row_bytes = 4 * self.row_len;
        for (row, place) in
            own.chunks_exact_mut(row_bytes).zip(moved).filter(|(_, place)| **place > 0)
        {
            let (chunk, slot) = self.locate(place - 1);
            row.copy_from_slice(&self.aside[chunk][slot * row_bytes..][..row_bytes]);
        }
        Chunk::Own(own)
    }

    fn take_chunk(&mut self, index: usize) -> Chunk {
        mem::replace(&mut self.chunks[index], Chunk::Own(BufMut::default()))
    }

    fn rows_in(&self, chunk: usize) -> usize {
        (self.len as usize - chunk * self.chunk_rows as usize).min(self.chunk_rows as usize)
    }

    /// A row's chunk, and its slot in that.
    #[inline(always)]
    fn locate(&self, row: u32) -> (usize, usize) {
        ((row / self.chunk_rows) as usize, (row % self.chunk_rows) as usize)
    }
}

#[cfg(test)]
mod tests {
    use rand_chacha::ChaCha8Rng;
    use rand_chacha::rand_core::{Rng, SeedableRng};

    use super::*;

    #[test]
    fn snapshots_keep_their_rows_through_any_changes_and_growth() {
        for seed in 0..200 {
            let mut words = ChaCha8Rng::seed_from_u64(seed);
            let mut below = |bound: usize| words.next_u32() as usize % bound;
            // One row to a chunk, or three, or thirty-two.
            let mut rows = Rows::new([CHUNK_LEN, 20_000, 2000][below(3)], &Pool::new());
            let (row_len, mut expected) = (rows.row_len, Vec::new());
            let mut snapshots = Vec::<(Vec<Buf>, Vec<f32>)>::new();
            for value in (0..150u8).map(f32::from) {
                match below(10) {
                    0..2 => {
                        rows.append(1).unwrap()[0] = value;
                        expected.push(value);
                    }
                    2..7 if !expected.is_empty() => {
                        let row = below(expected.len());
                        (rows.get_mut(row as u32).unwrap()[0], expected[row]) = (value, value);
                    }
                    7 => snapshots.push((rows.share().unwrap(), expected.clone())),
                    _ => {
                        snapshots.retain_mut(|(chunks, values)| {
                            for chunk in chunks.drain(..below(chunks.len() + 1)) {
                                let found =
                                    chunk.as_slice::<f32>().iter().step_by(row_len).copied();
                                assert!(values.drain(..found.len()).eq(found), "seed {seed}");
                            }
                            !values.is_empty()
                        });
                        rows.reclaim();
                    }
                }
                assert!(
                    (0..rows.len()).map(|row| rows.get(row)[0]).eq(expected.clone()),
                    "seed {seed}"
                );
            }
        }
    }

    #[test]
    fn a_snapshot_costs_memory_only_for_the_rows_that_change() {
        let pool = Pool::new();
        let mut rows = Rows::new(62, &pool);
        (0..100).for_each(|_| assert_eq!(rows.append(1024).unwrap().len(), CHUNK_LEN));
        let _snapshot = rows.share().unwrap();
        (0..1024).for_each(|row| rows.get_mut(100 * row).unwrap()[2] = 1.0);
        assert_eq!(pool.allocated_bytes(), 101 << 18);
    }
}
