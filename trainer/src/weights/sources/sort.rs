//! Sorts any number of rows by key in bounded memory: an external merge sort.
//!
//! Sorted runs go to a file that has no name, so not even a kill leaves it behind. A run is a
//! series of blocks. Each block holds keys, their values and a CRC-32 of both.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::collections::binary_heap::PeekMut;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use bytemuck::{cast_slice, cast_slice_mut};

use super::RowSink;
use crate::error::Result;
use crate::folder::parent_of;
use crate::weights::output::OutputFile;

/// The number of blocks that fit in memory, and so the number of runs that one round can merge.
const BLOCKS_IN_MEMORY: usize = 256;

/// Takes rows in any order, and gives them back by ascending key. Rows that exceed its memory go to
/// disk.
pub struct Sorter<'a> {
    sizes: SortSizes,
    /// Each unsorted key, and the number of its row in `values`.
    keys: Vec<(u64, usize)>,
    values: Vec<f32>,
    /// The runs that have been written to disk, or `None` while all rows fit in memory.
    run_file: Option<RunFile<'a>>,
    output: OutputFile<'a>,
}

/// The number of values in a row, and the number of rows in a run and in a block.
#[derive(Clone, Copy)]
struct SortSizes {
    width: usize,
    run_rows: usize,
    block_rows: usize,
}

/// Consecutive sorted rows, which are written, read and checksummed together.
#[derive(Default)]
struct Block {
    keys: Vec<u64>,
    values: Vec<f32>,
}

/// A temporary file of sorted runs.
struct RunFile<'a> {
    file: File,
    end: u64,
    runs: Vec<SortedRun>,
    sizes: SortSizes,
    output: OutputFile<'a>,
}

/// The part of one sorted run that is still to be read.
#[derive(Clone, Copy)]
struct SortedRun {
    offset: u64,
    rows: usize,
}

impl<'a> Sorter<'a> {
    /// Makes a sorter that takes about `memory` bytes. Its temporary file lies beside `output`.
    pub fn new(width: usize, memory: usize, output: OutputFile<'a>) -> Self {
        let run_rows = (memory / (size_of::<(u64, usize)>() + 4 * width)).max(2);
        let sizes = SortSizes { width, run_rows, block_rows: run_rows.div_ceil(BLOCKS_IN_MEMORY) };
        Self { sizes, keys: Vec::new(), values: Vec::new(), run_file: None, output }
    }

    pub fn add(&mut self, key: u64, row: &[f32]) -> Result<()> {
        if self.keys.len() == self.sizes.run_rows {
            self.run_file = Some(self.spill()?);
        }
        self.keys.push((key, self.keys.len()));
        self.values.extend_from_slice(row);
        Ok(())
    }

    /// Gives all the rows to `sink`, by ascending key.
    pub fn finish(mut self, sink: RowSink<'_>) -> Result<()> {
        if self.run_file.is_none() {
            return self.drain(sink);
        }
        let (mut run_file, sizes, output) = (self.spill()?, self.sizes, self.output);
        // Free the sorter's memory, which the merge needs.
        drop(self);
        let fan_in = sizes.run_rows / sizes.block_rows;
        while run_file.runs.len() > fan_in {
            let mut merged_runs = RunFile::new(sizes, output)?;
            for group in run_file.runs.chunks(fan_in) {
                merged_runs.append(|sink| run_file.merge(group, sink))?;
            }
            run_file = merged_runs;
        }
        run_file.merge(&run_file.runs, sink)
    }

    /// Writes the rows in memory as one more run, and returns the file of all runs so far.
    fn spill(&mut self) -> Result<RunFile<'a>> {
        let mut run_file = match self.run_file.take() {
            Some(run_file) => run_file,
            None => RunFile::new(self.sizes, self.output)?,
        };
        run_file.append(|sink| self.drain(sink))?;
        Ok(run_file)
    }

    /// Sorts the rows in memory, and moves them to `sink` block by block.
    fn drain(&mut self, sink: RowSink<'_>) -> Result<()> {
        let (width, mut block) = (self.sizes.width, Block::default());
        self.keys.sort_unstable_by_key(|&(key, _)| key);
        for (key, row) in self.keys.drain(..) {
            block.add(key, &self.values[row * width..][..width], self.sizes, sink)?;
        }
        self.values.clear();
        block.flush(sink)
    }
}

impl Block {
    fn add(&mut self, key: u64, row: &[f32], sizes: SortSizes, sink: RowSink<'_>) -> Result<()> {
        self.keys.push(key);
        self.values.extend_from_slice(row);
        if self.keys.len() == sizes.block_rows { self.flush(sink) } else { Ok(()) }
    }

    fn flush(&mut self, sink: RowSink<'_>) -> Result<()> {
        if !self.keys.is_empty() {
            sink(&self.keys, &self.values)?;
        }
        self.keys.clear();
        self.values.clear();
        Ok(())
    }
}

impl<'a> RunFile<'a> {
    fn new(sizes: SortSizes, output: OutputFile<'a>) -> Result<Self> {
        let file = tempfile::tempfile_in(parent_of(output.path));
        let file = file.map_err(|cause| output.failure(cause))?;
        Ok(Self { file, end: 0, runs: Vec::new(), sizes, output })
    }

    /// Adds a run of the blocks that `fill` gives. All but the last are full.
    fn append(&mut self, fill: impl FnOnce(RowSink<'_>) -> Result<()>) -> Result<()> {
        let mut run = SortedRun { offset: self.end, rows: 0 };
        let output = OutputFile { file: &self.file, ..self.output };
        fill(&mut |keys, values| {
            run.rows += keys.len();
            for part in [cast_slice(keys), cast_slice(values), &checksum(keys, values)[..]] {
                self.end = output.write_at::<u8>(part, self.end)?;
            }
            Ok(())
        })?;
        self.runs.push(run);
        Ok(())
    }

    /// Merges `runs` into `sink`, with one block of each run in memory.
    fn merge(&self, runs: &[SortedRun], sink: RowSink<'_>) -> Result<()> {
        // `heads` holds each run's next key, with the run's index and the key's row in its block.
        let (mut heads, mut readers) = (BinaryHeap::new(), Vec::new());
        for (index, mut run) in runs.iter().copied().enumerate() {
            let mut block = Block::default();
            self.read_block(&mut run, &mut block)?;
            heads.extend(block.keys.first().map(|&key| Reverse((key, index, 0))));
            readers.push((run, block));
        }
        let (width, mut merged) = (self.sizes.width, Block::default());
        while let Some(mut head) = heads.peek_mut() {
            let Reverse((key, index, row)) = *head;
            let (run, block) = &mut readers[index];
            merged.add(key, &block.values[row * width..][..width], self.sizes, sink)?;
            let next = if row + 1 < block.keys.len() { row + 1 } else { 0 };
            if next == 0 {
                self.read_block(run, block)?;
            }
            match block.keys.get(next) {
                Some(&key) => *head = Reverse((key, index, next)),
                None => {
                    PeekMut::pop(head);
                }
            }
        }
        merged.flush(sink)
    }

    /// Reads the next block of `run`. The block is empty at the run's end.
    fn read_block(&self, run: &mut SortedRun, block: &mut Block) -> Result<()> {
        let (rows, mut crc) = (run.rows.min(self.sizes.block_rows), [0; 4]);
        block.keys.resize(rows, 0);
        block.values.resize(rows * self.sizes.width, 0.0);
        if rows == 0 {
            return Ok(());
        }
        for part in [cast_slice_mut(&mut block.keys), cast_slice_mut(&mut block.values), &mut crc] {
            self.file
                .read_exact_at(part, run.offset)
                .map_err(|cause| self.output.failure(cause))?;
            run.offset += part.len() as u64;
        }
        run.rows -= rows;
        if crc != checksum(&block.keys, &block.values) {
            let cause = io::Error::other("the disk gave back other rows than were sorted onto it");
            return Err(self.output.failure(cause));
        }
        Ok(())
    }
}

fn checksum(keys: &[u64], values: &[f32]) -> [u8; 4] {
    let mut crc = crc32fast::Hasher::new();
    crc.update(cast_slice(keys));
    crc.update(cast_slice(values));
    crc.finalize().to_le_bytes()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Sorts the keys below 10,007, each with its own number twice, and gives what comes out.
    fn sorted(memory: usize, tamper: impl FnOnce(&Sorter<'_>)) -> Result<Block> {
        let draft = tempfile::NamedTempFile::new().unwrap();
        let mut sorter = Sorter::new(2, memory, OutputFile::new(draft.as_file(), draft.path()));
        for key in (0..10_007).map(|index| index * 3571 % 10_007) {
            sorter.add(key, &[key as f32; 2])?;
        }
        tamper(&sorter);
        let mut all = Block::default();
        sorter.finish(&mut |keys, values| {
            all.keys.extend(keys);
            all.values.extend(values);
            Ok(())
        })?;
        Ok(all)
    }

    #[test]
    fn rows_come_out_in_order_from_memory_one_merge_or_many() {
        for memory in [1 << 20, 24 * 10_007, 24 * 1000, 24 * 7, 0] {
            let Block { keys, values } = sorted(memory, |_| {}).unwrap();
            assert!(keys.into_iter().eq(0..10_007), "{memory} bytes");
            assert!(values.into_iter().eq((0..20_014).map(|index| (index / 2) as f32)));
        }
    }

    #[test]
    fn a_changed_byte_in_a_run_is_never_used() {
        let tamper = |sorter: &Sorter<'_>| {
            sorter.run_file.as_ref().unwrap().file.write_all_at(&[0xff], 40).unwrap();
        };
        let error = sorted(24 * 1000, tamper).map(drop).unwrap_err();
        assert!(error.to_string().contains("other rows"), "{error}");
    }
}
