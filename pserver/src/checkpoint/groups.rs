//! How rows are stored: in groups, each with a header that gives its rows' numbers.
//!
//! A checkpoint's files are read newest first, and only the first copy of each row is used.

use std::io::{self, Read, Write};
use std::ops::Range;

use bytemuck::cast_slice_mut;
use prost::Message as _;

use super::blocks::{BlockReader, BlockWriter, damaged};
use crate::store::{CopiedGroups, PickedRow, RowBitSet, key_of};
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

/// A [`RowGroup`] whose lists are still packed varints. A large table's files have a run for most of
/// their rows, and decoding those with `prost` would take longer than reading them.
#[derive(prost::Message)]
struct PackedRowGroup {
    #[prost(uint32, tag = "1")]
    set: u32,
    #[prost(bytes = "vec", tag = "2")]
    gaps: Vec<u8>,
    #[prost(bytes = "vec", tag = "3")]
    lens: Vec<u8>,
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
    /// The rows that `pick_new_rows` found to be new.
    picked: Vec<PickedRow>,
}

/// Accepts only the first copy that is read of each row of a set. That is the newest copy, since
/// files are read newest first.
pub struct FirstCopyFilter {
    seen: RowBitSet,
    len: u32,
    /// How many of the set's `len` rows have not been seen yet.
    missing: u32,
}

/// Reads the groups in one checkpoint's files, and picks the first copy of each row.
pub struct RowPicker<'a> {
    shapes: &'a [SetShape],
    /// A filter for each set, by the set's number.
    filters: Vec<FirstCopyFilter>,
    /// The last group that was read.
    pub group: ReadGroup,
}

impl SetShape {
    /// The size of all rows together.
    pub fn bytes(&self) -> u128 {
        4 * u128::from(self.len) * self.row_len.unwrap_or(0) as u128
    }
}

/// Writes each group's header, followed by its rows.
pub fn write(blocks: &mut BlockWriter<impl Write>, groups: CopiedGroups) -> io::Result<()> {
    groups.into_iter().try_for_each(|(set, group)| write_one(blocks, set, &group.runs, &group.rows))
}

/// Writes one group: the bytes of the `rows` of a set whose numbers are in `runs`.
pub fn write_one(
    blocks: &mut BlockWriter<impl Write>,
    set: usize,
    runs: &[Range<u32>],
    rows: &[u8],
) -> io::Result<()> {
    let mut header = RowGroup { set: set as u32, ..RowGroup::default() };
    let mut end = 0;
    for run in runs {
        header.gaps.push(i64::from(run.start) - i64::from(end));
        header.lens.push(run.end - run.start);
        end = run.end;
    }
    let header = header.encode_to_vec();
    blocks.write_u64(header.len() as u64)?;
    blocks.write(&header)?;
    blocks.write(rows)
}

/// Writes the marker that follows the last group.
pub fn write_end(blocks: &mut BlockWriter<impl Write>) -> io::Result<()> {
    blocks.write_u64(0)
}

impl PackedRowGroup {
    /// Replaces the contents of `runs`, and returns their number of rows. Returns `None` if the
    /// lists are malformed.
    fn decode_runs(&self, runs: &mut Vec<Range<u32>>) -> Option<usize> {
        let (mut gaps, mut lens) = (&self.gaps[..], &self.lens[..]);
        let (mut end, mut count) = (0u32, 0);
        runs.clear();
        while !gaps.is_empty() {
            let zigzag = take_varint(&mut gaps)?;
            let gap = (zigzag >> 1) as i64 ^ -((zigzag & 1) as i64);
            let len = u32::try_from(take_varint(&mut lens)?).ok()?;
            let start = u32::try_from(i64::from(end).checked_add(gap)?).ok()?;
            end = start.checked_add(len)?;
            count += len as usize;
            runs.push(start..end);
        }
        lens.is_empty().then_some(count)
    }
}

/// Takes a varint off the front of `bytes`.
#[inline(always)]
fn take_varint(bytes: &mut &[u8]) -> Option<u64> {
    if let [first, second, ..] = **bytes
        && first & second < 0x80
    {
        // One byte and two are about equally common, so a branch between them would be mispredicted.
        let has_second = first >> 7;
        *bytes = &bytes[1 + usize::from(has_second)..];
        return Some(u64::from(first & 0x7f) | u64::from(second * has_second) << 7);
    }
    let mut rest = *bytes;
    let value = prost::decode_length_delimiter(&mut rest).ok()?;
    *bytes = rest;
    Some(value as u64)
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
        let header = PackedRowGroup::decode(&header[..]).map_err(|_| impossible())?;
        self.set = header.set as usize;
        self.row_len = sets.get(self.set).and_then(|set| set.row_len).ok_or_else(impossible)?;
        let count = header.decode_runs(&mut self.runs).ok_or_else(impossible)?;
        if count > (MAX_BYTES / 4 / self.row_len).max(1) {
            return Err(impossible());
        }
        self.values.resize(count * self.row_len, 0.0);
        blocks.read_exact(cast_slice_mut(&mut self.values))?;
        Ok(true)
    }

    /// Picks the rows that `filter` has not seen before, and records them in the filter.
    fn pick_new_rows(&mut self, filter: &mut FirstCopyFilter) {
        self.picked.resize(self.values.len() / self.row_len, PickedRow::default());
        let (picked, mut count, mut position) = (&mut self.picked[..], 0, 0);
        for run in &self.runs {
            // An older file may have rows past the set's end, from when the set was longer.
            let rows = run.start..run.end.min(filter.len);
            if rows.len() == 1 {
                // Always write the row, and count it only if it is new, to avoid a branch.
                picked[count] = PickedRow { row: run.start, position };
                count += usize::from(filter.seen.insert(run.start));
            } else {
                filter.seen.insert_all_and_visit_new(rows, |row| {
                    picked[count] = PickedRow { row, position: position + (row - run.start) };
                    count += 1;
                });
            }
            position += run.end - run.start;
        }
        self.picked.truncate(count);
        filter.missing -= count as u32;
    }

    /// Keeps only those picked rows whose keys are wanted.
    pub fn keep_picked_keys(&mut self, is_wanted: impl Fn(u64) -> bool) {
        let mut count = 0;
        for index in 0..self.picked.len() {
            // Always write the row, and count it only if it is wanted, to avoid a branch.
            let picked = self.picked[index];
            self.picked[count] = picked;
            let key = key_of(&self.values[picked.position as usize * self.row_len..]);
            count += usize::from(is_wanted(key));
        }
        self.picked.truncate(count);
    }

    pub fn picked(&self) -> &[PickedRow] {
        &self.picked
    }

    /// The values of all rows, one row after another.
    pub fn values(&self) -> &[f32] {
        &self.values
    }

    /// Picks the rows that `filter` has not seen before, and gives each with its number.
    pub fn new_rows(
        &mut self,
        filter: &mut FirstCopyFilter,
    ) -> impl Iterator<Item = (u32, &[f32])> {
        self.pick_new_rows(filter);
        let values_at =
            |position: u32| &self.values[position as usize * self.row_len..][..self.row_len];
        self.picked.iter().map(move |picked| (picked.row, values_at(picked.position)))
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
}

impl<'a> RowPicker<'a> {
    pub fn new(shapes: &'a [SetShape]) -> Self {
        let filters = shapes.iter().map(FirstCopyFilter::new).collect();
        Self { shapes, filters, group: ReadGroup::default() }
    }

    /// The most bytes that one group can take, with its header.
    pub fn max_group_bytes(&self) -> usize {
        let longest_row = self.shapes.iter().filter_map(|set| set.row_len).max().unwrap_or(0);
        size_of::<u64>() + MAX_BYTES + MAX_BYTES.max(4 * longest_row)
    }

    /// Reads the next group into `self.group`. Returns `false` at the end of the groups.
    pub fn next_group(&mut self, blocks: &mut BlockReader<impl Read>) -> io::Result<bool> {
        let has_group = self.group.read(blocks, self.shapes)?;
        if has_group {
            self.group.pick_new_rows(&mut self.filters[self.group.set]);
        }
        Ok(has_group)
    }

    /// Fails unless every row of every set has been picked.
    pub fn check_complete(&self) -> io::Result<()> {
        self.filters.iter().try_for_each(FirstCopyFilter::check_complete)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn runs_of(gaps: &[i64], lens: &[u32]) -> Option<Vec<Range<u32>>> {
        let bytes = RowGroup { set: 3, gaps: gaps.into(), lens: lens.into() }.encode_to_vec();
        let mut runs = Vec::new();
        PackedRowGroup::decode(&bytes[..]).unwrap().decode_runs(&mut runs).map(|_| runs)
    }

    #[test]
    fn varints_of_every_length_give_their_runs() {
        let runs =
            runs_of(&[63, 64, 8191, 8192, -16_000, 4_000_000_000], &[1, 127, 128, 1, 20_000, 2]);
        let expected = [
            63..64,
            128..255,
            8446..8574,
            16_766..16_767,
            767..20_767,
            4_000_020_767..4_000_020_769,
        ];
        assert_eq!(runs.unwrap(), expected);
    }

    #[test]
    fn lists_of_unequal_lengths_and_rows_out_of_range_are_refused() {
        assert_eq!(runs_of(&[1, 1], &[1]), None);
        assert_eq!(runs_of(&[1], &[1, 1]), None);
        assert_eq!(runs_of(&[-1], &[1]), None);
        assert_eq!(runs_of(&[1], &[u32::MAX]), None);
        assert_eq!(runs_of(&[1, i64::MAX], &[1, 1]), None);
    }
}
