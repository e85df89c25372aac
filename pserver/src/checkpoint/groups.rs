//! Rows as bytes: groups of them, each with the rows' numbers in front.
//!
//! A checkpoint's files are read newest first, and the first copy of each row counts.

use std::io::{self, Read, Write};
use std::ops::Range;

use bytemuck::cast_slice_mut;
use prost::Message as _;

use super::blocks::{BlockReader, BlockWriter, damaged};
use crate::store::{CopiedGroups, RowBitSet};
use crate::wire::RowGroup;

/// The most bytes in a group's head, and in its rows unless it has only one.
const MAX_BYTES: usize = 1 << 20;

/// One set of a checkpoint's rows.
#[derive(Clone, Copy)]
pub struct SetShape {
    /// The values in a row. A dense table's sets have `None`.
    pub row_len: Option<usize>,
    pub len: u32,
}

/// A group that has been read. It is kept for its memory.
#[derive(Default)]
pub struct ReadGroup {
    pub set: usize,
    runs: Vec<Range<u32>>,
    row_len: usize,
    values: Vec<f32>,
}

/// Lets each row of a set through once.
pub struct FirstCopyFilter {
    seen: RowBitSet,
    len: u32,
    missing: u32,
}

pub fn write(blocks: &mut BlockWriter<impl Write>, groups: CopiedGroups) -> io::Result<()> {
    for (set, group) in groups {
        let (mut head, mut end) = (RowGroup { set: set as u32, ..RowGroup::default() }, 0);
        for run in group.runs {
            head.gaps.push(i64::from(run.start) - i64::from(end));
            head.lens.push(run.end - run.start);
            end = run.end;
        }
        let head = head.encode_to_vec();
        blocks.write_u64(head.len() as u64)?;
        blocks.write(&head)?;
        blocks.write(&group.rows)?;
    }
    Ok(())
}

pub fn write_end(blocks: &mut BlockWriter<impl Write>) -> io::Result<()> {
    blocks.write_u64(0)
}

impl ReadGroup {
    /// Becomes the next group, and says whether there was one.
    pub fn read(
        &mut self,
        blocks: &mut BlockReader<impl Read>,
        sets: &[SetShape],
    ) -> io::Result<bool> {
        let impossible = || damaged("a group of rows is impossible");
        let mut head = match blocks.read_u64()? {
            0 => return Ok(false),
            len if len <= MAX_BYTES as u64 => vec![0; len as usize],
            _ => return Err(impossible()),
        };
        blocks.read_exact(&mut head)?;
        let RowGroup { set, gaps, lens } = RowGroup::decode(&head[..]).map_err(|_| impossible())?;
        self.set = set as usize;
        self.row_len = sets.get(self.set).and_then(|set| set.row_len).ok_or_else(impossible)?;
        self.runs.clear();
        for (&gap, &len) in gaps.iter().zip(&lens) {
            let before = i64::from(self.runs.last().map_or(0, |run| run.end));
            let start = u32::try_from(before.saturating_add(gap)).map_err(|_| impossible())?;
            self.runs.push(start..start.checked_add(len).ok_or_else(impossible)?);
        }
        let count: usize = self.runs.iter().map(Range::len).sum();
        if gaps.len() != lens.len() || count > (MAX_BYTES / 4 / self.row_len).max(1) {
            return Err(impossible());
        }
        self.values.resize(count * self.row_len, 0.0);
        blocks.read_exact(cast_slice_mut(&mut self.values)).map(|()| true)
    }

    /// Those that have not passed `filter` before, with their numbers.
    pub fn new_rows(&self, filter: &mut FirstCopyFilter) -> impl Iterator<Item = (u32, &[f32])> {
        let rows = self.runs.iter().cloned().flatten().zip(self.values.chunks_exact(self.row_len));
        rows.filter(|&(row, _)| filter.lets_through(row))
    }
}

impl FirstCopyFilter {
    pub fn new(set: &SetShape) -> Self {
        Self { seen: RowBitSet::default(), len: set.len, missing: set.len }
    }

    pub fn check_complete(&self) -> io::Result<()> {
        if self.missing == 0 { Ok(()) } else { Err(damaged("some of its rows are in no file")) }
    }

    /// An older file may have rows past the end, from when the set was longer.
    #[inline(always)]
    fn lets_through(&mut self, row: u32) -> bool {
        let is_new = row < self.len && self.seen.insert(row);
        self.missing -= u32::from(is_new);
        is_new
    }
}
