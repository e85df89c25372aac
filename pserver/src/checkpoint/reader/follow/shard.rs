//! Loads the rows of one shard's checkpoint, on top of those of an earlier one if it can.

use std::collections::BTreeSet;
use std::io::Read;
use std::sync::Arc;

use super::index::RowIndex;
use super::segment::{Segment, SegmentWriter};
use crate::checkpoint::blocks::{BlockReader, damaged};
use crate::checkpoint::format::{CheckpointHeader, FileError, ReadError};
use crate::checkpoint::groups::{FirstCopyFilter, ReadGroup};
use crate::checkpoint::reader::file::{DenseTables, ShardCheckpoint};
use crate::checkpoint::reader::rows::RowFiles;
use crate::checkpoint::{names, row_file};
use crate::generation::Generation;
use crate::store::RowSet;
use crate::wire::RowFile;
use crate::{Error, Shape};

/// The weights of one shard's sparse tables at one version.
pub struct LoadedShard {
    generation: Generation,
    /// The checkpoint's row files, oldest first.
    row_files: Vec<RowFile>,
    /// The index of each table. A table that is left out has none, and a dense one's is empty.
    indexes: Vec<Option<RowIndex>>,
    segments: Segments,
    pub bytes_read: u64,
}

/// The segments of one shard. An *address* counts the weights of all that were ever made, in order.
#[derive(Clone, Default)]
struct Segments {
    /// By ascending address.
    list: Vec<SegmentUse>,
    next_address: u64,
}

/// A segment, and how much one version needs it.
#[derive(Clone)]
struct SegmentUse {
    segment: Arc<Segment>,
    first_address: u64,
    /// Where the weights came from. `None` stands for a checkpoint's own file.
    source: Option<RowFile>,
    /// How many of the version's rows have their weights here.
    rows: u64,
}

impl LoadedShard {
    /// Reads only the row files that `earlier` has not read, unless the checkpoint does not build
    /// on that one. At most `memory` bytes of weights stay in memory. The tables that
    /// are named in `left_out` are passed over.
    pub fn load(
        checkpoint: &ShardCheckpoint,
        dense: &DenseTables,
        files: &RowFiles,
        earlier: Option<&Self>,
        left_out: &BTreeSet<String>,
        memory: usize,
    ) -> Result<Self, FileError> {
        let header = &checkpoint.header;
        let read = |base: Option<&Self>, new_files: usize| {
            let mut shard = Self::before_reading(checkpoint, base, left_out);
            let mut filters = Vec::from_iter(header.sets.iter().map(FirstCopyFilter::new));
            if header.row_files.is_empty() {
                let blocks = checkpoint.file.resume(dense.end).map_err(ReadError::from);
                let add = |mut it| shard.add_file(&mut it, None, header, &mut filters, memory);
                blocks.and_then(add).map_err(FileError::of(&checkpoint.name()))?;
            }
            let newest_first = files.newest_first().zip(header.row_files.iter().rev());
            for (file, listed) in newest_first.take(new_files) {
                row_file::read(file.at(0), listed, |blocks| {
                    shard.add_file(blocks, Some(*listed), header, &mut filters, memory)
                })
                .map_err(FileError::of(&names::row_file(listed)))?;
                shard.bytes_read += listed.bytes;
            }
            shard.segments.list.retain(|segment| segment.rows > 0);
            Ok::<_, FileError>(shard.is_complete().then_some(shard))
        };
        if let Some(new_files) = earlier.and_then(|earlier| earlier.files_added_by(header))
            && let Some(shard) = read(earlier, new_files)?
        {
            return Ok(shard);
        }
        read(None, header.row_files.len())?.ok_or_else(|| {
            FileError::of(&checkpoint.name())(damaged("some of its rows are in no file"))
        })
    }

    pub fn index(&self, table: usize) -> Option<&RowIndex> {
        self.indexes.get(table)?.as_ref()
    }

    /// Copies the weights at an address that one of the indexes has given.
    pub fn read(&self, address: u64, weights: &mut [f32]) -> Result<(), Error> {
        let found = &self.segments.list[self.segments.position(address)];
        found.segment.read(address - found.first_address, weights)
    }

    /// How many row files a checkpoint has after the newest ones of `self`. `None` if it does not
    /// begin with those, as after the job has gone back to an earlier checkpoint or has moved.
    fn files_added_by(&self, header: &CheckpointHeader) -> Option<usize> {
        let newest = self.row_files.last()?;
        let shared = header.row_files.iter().position(|file| file == newest)? + 1;
        let builds_on_self = header.identity.generation == self.generation
            && header.identity.job.tables.len() == self.indexes.len()
            && self.row_files.ends_with(&header.row_files[..shared]);
        builds_on_self.then_some(header.row_files.len() - shared)
    }

    /// The rows of `base`, in tables that have the lengths of the checkpoint's.
    fn before_reading(
        checkpoint: &ShardCheckpoint,
        base: Option<&Self>,
        left_out: &BTreeSet<String>,
    ) -> Self {
        let (header, empty) = (&checkpoint.header, RowIndex::default());
        let mut segments = base.map(|base| base.segments.clone()).unwrap_or_default();
        let resize = |table: usize| {
            let len = header.sets[RowSet::Rows.number(table)].len as usize;
            let index = base.and_then(|base| base.index(table)).unwrap_or(&empty);
            let is_loaded = !left_out.contains(&header.identity.job.tables[table].name);
            is_loaded.then(|| index.resized(len, |address| segments.release(address)))
        };
        Self {
            generation: header.identity.generation,
            row_files: header.row_files.clone(),
            indexes: (0..header.identity.job.tables.len()).map(resize).collect(),
            segments,
            bytes_read: checkpoint.file.len(),
        }
    }

    /// Makes a segment of those rows of one file that no newer file has.
    fn add_file(
        &mut self,
        blocks: &mut BlockReader<impl Read>,
        source: Option<RowFile>,
        header: &CheckpointHeader,
        filters: &mut [FirstCopyFilter],
        memory: usize,
    ) -> Result<(), ReadError> {
        let used = self.segments.list.iter().map(|it| it.segment.memory()).sum();
        let mut writer = SegmentWriter::new(memory.saturating_sub(used));
        let (first_address, mut rows) = (self.segments.next_address, 0);
        let mut group = ReadGroup::default();
        while group.read(blocks, &header.sets)? {
            let (table, RowSet::Rows) = RowSet::numbered(group.set) else { continue };
            let described = &header.identity.job.tables[table];
            let Shape::Sparse { width, .. } = described.shape else { continue };
            let Some(index) = &mut self.indexes[table] else { continue };
            let filter = &mut filters[group.set];
            for (number, row) in group.new_rows(filter) {
                let (prefix, values) = row.split_at(described.prefix_len(RowSet::Rows));
                writer.append(&values[..width as usize])?;
                let replaced = index.set(number, prefix, self.segments.next_address);
                if let Some(address) = replaced {
                    self.segments.release(address);
                }
                self.segments.next_address += u64::from(width);
                rows += 1;
            }
        }
        if rows > 0 {
            let segment = Arc::new(writer.finish()?);
            self.segments.list.push(SegmentUse { segment, first_address, source, rows });
        }
        Ok(())
    }

    /// Whether every row has been read, and from a file of this checkpoint.
    fn is_complete(&self) -> bool {
        let is_listed = |it: &SegmentUse| it.source.is_none_or(|it| self.row_files.contains(&it));
        self.indexes.iter().flatten().all(RowIndex::is_complete)
            && self.segments.list.iter().all(is_listed)
    }
}

impl Segments {
    /// The position in the list of the segment that holds `address`.
    fn position(&self, address: u64) -> usize {
        self.list.partition_point(|segment| segment.first_address <= address) - 1
    }

    /// Notes that the row at `address` has been replaced or removed.
    fn release(&mut self, address: u64) {
        let position = self.position(address);
        self.list[position].rows -= 1;
    }
}
