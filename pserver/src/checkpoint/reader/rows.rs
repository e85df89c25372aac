//! One shard's rows on disk: checked from end to end once, and then read set by set.

use std::io::{self, Read};

use super::file::{DenseTables, OpenFile, ShardCheckpoint};
use crate::Error;
use crate::checkpoint::blocks::{BlockReader, Bookmark};
use crate::checkpoint::format::{CheckpointHeader, FileError};
use crate::checkpoint::groups::{FirstCopyFilter, ReadGroup};
use crate::checkpoint::{names, row_file};
use crate::store::{RowSet, UpdateNumber};

/// The open row files of one shard's checkpoint, newest first, before they have been checked.
pub struct RowFiles(Vec<OpenFile>);

/// The checked rows of one shard's checkpoint, with an index of where each set's rows are.
pub struct ShardRows {
    files: RowFiles,
    /// The index of each set, by the set's number.
    sets: Vec<SetIndex>,
}

/// Where the rows of one set are in a checkpoint's files.
#[derive(Default)]
struct SetIndex {
    /// The groups that hold the newest copy of some row, each as the index of its row file and its
    /// position in that file.
    groups: Vec<(usize, Bookmark)>,
    /// The number of rows that have not expired.
    live_count: u64,
}

/// Iterates over the rows of one set that have not expired, reading one group at a time.
pub struct RowCursor {
    set: usize,
    /// The index in [`SetIndex::groups`] of the next group to read.
    next_group: usize,
    filter: FirstCopyFilter,
    group: ReadGroup,
    /// The values of the current group's live rows.
    rows: Vec<f32>,
    /// How many values of `rows` have been given out.
    position: usize,
}

impl RowFiles {
    /// Opens the row files that the shard's manifest lists, and checks their lengths.
    pub fn open(shard: &ShardCheckpoint) -> Result<Self, FileError> {
        let mut files = Vec::new();
        for listed in shard.header.row_files.iter().rev() {
            let name = names::row_file(listed);
            let len = OpenFile::open(&*shard.folder, &name).map(|file| files.push_mut(file).len());
            row_file::check_len(len, listed).map_err(FileError::of(&name))?;
        }
        Ok(Self(files))
    }

    pub fn newest_first(&self) -> impl Iterator<Item = &OpenFile> {
        self.0.iter()
    }

    /// Reads and checks all rows, and notes where each set's rows are.
    pub fn check(
        self,
        shard: &ShardCheckpoint,
        dense: &DenseTables,
    ) -> Result<ShardRows, FileError> {
        let header = &shard.header;
        let mut sets: Vec<_> = header
            .sets
            .iter()
            .map(|set| (FirstCopyFilter::new(set), SetIndex::default()))
            .collect();
        if self.0.is_empty() {
            let read = |mut blocks| index_groups(&mut blocks, 0, header, &mut sets);
            shard.file.resume(dense.end).and_then(read).map_err(FileError::of(&shard.name()))?;
        }
        for (number, (file, listed)) in self.0.iter().zip(header.row_files.iter().rev()).enumerate()
        {
            row_file::read(file.at(0), listed, |blocks| {
                index_groups(blocks, number, header, &mut sets)
            })
            .map_err(FileError::of(&names::row_file(listed)))?;
        }
        let sets = sets.into_iter().map(|(filter, index)| filter.check_complete().map(|()| index));
        let sets = sets.collect::<Result<_, _>>().map_err(FileError::of(&shard.name()))?;
        Ok(ShardRows { files: self, sets })
    }
}

/// Reads the groups of one file, and adds them to the indexes of their sets.
fn index_groups(
    blocks: &mut BlockReader<impl Read>,
    file: usize,
    header: &CheckpointHeader,
    sets: &mut [(FirstCopyFilter, SetIndex)],
) -> io::Result<()> {
    let mut group = ReadGroup::default();
    let mut start = blocks.bookmark();
    while group.read(blocks, &header.sets)? {
        let (filter, index) = &mut sets[group.set];
        let is_live = live_row_filter(header, group.set);
        let mut has_new_row = false;
        for (_, row) in group.new_rows(filter) {
            index.live_count += u64::from(is_live(row));
            has_new_row = true;
        }
        if has_new_row {
            index.groups.push((file, start));
        }
        start = blocks.bookmark();
    }
    Ok(())
}

/// Returns a function that says whether a row of this set had not expired at the checkpoint's
/// version.
fn live_row_filter(header: &CheckpointHeader, set: usize) -> impl Fn(&[f32]) -> bool + use<> {
    let evict_after = header.identity.job.tables[RowSet::numbered(set).0].evict_after;
    let now = UpdateNumber::after(header.progress.updates);
    move |row| !now.has_expired(row, evict_after)
}

impl ShardRows {
    pub fn live_count(&self, set: usize) -> u64 {
        self.sets.get(set).map_or(0, |set| set.live_count)
    }
}

impl RowCursor {
    pub fn new(shard: &ShardCheckpoint, set: usize) -> Self {
        let (filter, group) = (FirstCopyFilter::new(&shard.header.sets[set]), ReadGroup::default());
        Self { set, next_group: 0, filter, group, rows: Vec::new(), position: 0 }
    }

    /// The next live row with its key in front, or `None` at the end of the set.
    pub fn next(
        &mut self,
        shard: &ShardCheckpoint,
        rows: &ShardRows,
    ) -> Result<Option<&[f32]>, Error> {
        while self.position == self.rows.len() {
            let Some(&(file, start)) = rows.sets[self.set].groups.get(self.next_group) else {
                return Ok(None);
            };
            // A checkpoint without row files has its rows in its own file.
            let file = if rows.files.0.is_empty() { &shard.file } else { &rows.files.0[file] };
            let read = |mut blocks| self.group.read(&mut blocks, &shard.header.sets);
            file.resume(start).and_then(read).map_err(Error::disk("read", &file.path))?;
            self.next_group += 1;
            self.position = 0;
            self.rows.clear();
            let is_live = live_row_filter(&shard.header, self.set);
            for (_, row) in self.group.new_rows(&mut self.filter).filter(|(_, row)| is_live(row)) {
                self.rows.extend_from_slice(row);
            }
        }
        let start = self.position;
        self.position += shard.header.sets[self.set].row_len.expect("a set with rows is sparse");
        Ok(self.rows.get(start..self.position))
    }
}
