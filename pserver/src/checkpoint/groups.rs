//! How rows are stored: in groups, each with a header that gives its rows' numbers.
//!
//! A checkpoint's files are read newest first, and only the first copy of each row is used.

use std::io::{self, Read, Write};
use std::ops::Range;

use bytemuck::cast_slice_mut;
use prost::Message as _;

use super::blocks::{BlockReader, BlockWriter, damaged};
use crate::store::{CopiedGroups, RowBitSet};
use crate::wire::RowGroup;

/// The limit on the bytes of a group's header. It also limits the bytes of the group's rows, unless
/// the group has only one row.
const MAX_BYTES: usize = 1 << 20;

/// The size of one set of rows in a checkpoint.
#[derive(Clone, Copy)]
pub struct SetShape {
    /// The number of values in a row. `None` for the sets of a dense table, which have no rows.
    pub row_len: Option<usize>,
    /// The number of rows.
    pub len: u32,
}

/// A buffer that holds the last group of rows that was read. It is reused from group to group.
#[derive(Default)]
pub struct ReadGroup {
    /// Which table, and whether its rows or its admission counters. See `RowSet::number`.
    pub set: usize,
    /// The rows' numbers, as runs of consecutive numbers.
    runs: Vec<Range<u32>>,
    row_len: usize,
    values: Vec<f32>,
}

/// Accepts only the first copy that is read of each row of a set. That is the newest copy, since
/// files are read newest first.
pub struct FirstCopyFilter {
    seen: RowBitSet,
    len: u32,
    /// How many of the set's `len` rows have not been seen yet.
    missing: u32,
}

/// Writes each group's header, followed by its rows.
pub fn write(blocks: &mut BlockWriter<impl Write>, groups: CopiedGroups) -> io::Result<()> {
    for (set, group) in groups {
        let mut header = RowGroup { set: set as u32, ..RowGroup::default() };
        let mut end = 0;
        for run in group.runs {
            header.gaps.push(i64::from(run.start) - i64::from(end));
            header.lens.push(run.end - run.start);
            end = run.end;
        }
        let header = header.encode_to_vec();
        blocks.write_u64(header.len() as u64)?;
        blocks.write(&header)?;
        blocks.write(&group.rows)?;
    }
    Ok(())
}

/// Writes the marker that follows the last group.
pub fn write_end(blocks: &mut BlockWriter<impl Write>) -> io::Result<()> {
    blocks.write_u64(0)
}

impl ReadGroup {
    /// Reads the next group into `self`. Returns `false` at the end of the groups.
    pub fn read(
        &mut self,
        blocks: &mut BlockReader<impl Read>,
        sets: &[SetShape],
    ) -> io::Result<bool> {
        let impossible = || damaged("a group of rows is impossible");
        let mut header = match blocks.read_u64()? {
            0 => return Ok(false),
            len if len <= MAX_BYTES as u64 => vec![0; len as usize],
            _ => return Err(impossible()),
        };
        blocks.read_exact(&mut header)?;
        let RowGroup { set, gaps, lens } =
            RowGroup::decode(&header[..]).map_err(|_| impossible())?;
        self.set = set as usize;
        self.row_len = sets.get(self.set).and_then(|set| set.row_len).ok_or_else(impossible)?;
        self.runs.clear();
        for (&gap, &len) in gaps.iter().zip(&lens) {
            let previous_end = i64::from(self.runs.last().map_or(0, |run| run.end));
            let start =
                u32::try_from(previous_end.saturating_add(gap)).map_err(|_| impossible())?;
            self.runs.push(start..start.checked_add(len).ok_or_else(impossible)?);
        }
        let count: usize = self.runs.iter().map(Range::len).sum();
        if gaps.len() != lens.len() || count > (MAX_BYTES / 4 / self.row_len).max(1) {
            return Err(impossible());
        }
        self.values.resize(count * self.row_len, 0.0);
        blocks.read_exact(cast_slice_mut(&mut self.values))?;
        Ok(true)
    }

    /// The group's rows that `filter` has not seen before, each with its number. The filter records
    /// each row as the iterator gives it.
    pub fn new_rows(&self, filter: &mut FirstCopyFilter) -> impl Iterator<Item = (u32, &[f32])> {
        let rows = self.runs.iter().cloned().flatten().zip(self.values.chunks_exact(self.row_len));
        rows.filter(|&(row, _)| filter.accept(row))
    }
}

impl FirstCopyFilter {
    pub fn new(set: &SetShape) -> Self {
        Self { seen: RowBitSet::default(), len: set.len, missing: set.len }
    }

    /// Fails unless every row of the set has been seen.
    pub fn check_complete(&self) -> io::Result<()> {
        if self.missing == 0 { Ok(()) } else { Err(damaged("some of its rows are in no file")) }
    }

    /// Records a row, and returns whether it is new. A row past the set's end is never new: an
    /// older file may have such rows, from when the set was longer.
    #[inline(always)]
    fn accept(&mut self, row: u32) -> bool {
        let is_new = row < self.len && self.seen.insert(row);
        self.missing -= u32::from(is_new);
        is_new
    }
}
