//! One shard's rows on disk: checked from end to end once, and then read set by set.

use std::io::{self, Read};

use super::file::{DenseTables, OpenFile, ShardCheckpoint};
use crate::Error;
use crate::checkpoint::blocks::{BlockReader, Bookmark};
use crate::checkpoint::format::{CheckpointHeader, FileError};
use crate::checkpoint::groups::{FirstCopyFilter, ReadGroup};
use crate::checkpoint::{names, row_file};
use crate::store::{RowSet, UpdateNumber};

/// Newest first.
pub struct RowFiles(Vec<OpenFile>);

pub struct ShardRows {
    files: RowFiles,
    /// By their numbers.
    sets: Vec<SetIndex>,
}

#[derive(Default)]
struct SetIndex {
    /// Those that have a row that counts: which file, and where in it.
    groups: Vec<(usize, Bookmark)>,
    live_count: u64,
}

/// Gives each row of a set that has not expired.
pub struct RowCursor {
    set: usize,
    next_group: usize,
    filter: FirstCopyFilter,
    group: ReadGroup,
    /// The present group's.
    rows: Vec<f32>,
    given: usize,
}

impl RowFiles {
    pub fn open(shard: &ShardCheckpoint) -> Result<Self, FileError> {
        let open = |listed| {
            let name = names::row_file(listed);
            let mut file = None;
            let len =
                OpenFile::open(&shard.folder.join(&name)).and_then(|it| file.insert(it).len());
            row_file::check_len(len, listed).map_err(FileError::of(&name)).map(|()| file)
        };
        let files = shard.head.row_files.iter().rev().map(open);
        files.filter_map(Result::transpose).collect::<Result<_, _>>().map(Self)
    }

    /// Reads them all, and notes where each set's rows are.
    pub fn check(
        self,
        shard: &ShardCheckpoint,
        dense: &DenseTables,
    ) -> Result<ShardRows, FileError> {
        let head = &shard.head;
        let mut sets: Vec<_> =
            head.sets.iter().map(|set| (FirstCopyFilter::new(set), SetIndex::default())).collect();
        if self.0.is_empty() {
            let read = |mut blocks| index_groups(&mut blocks, 0, head, &mut sets);
            shard.file.resume(dense.end).and_then(read).map_err(FileError::of(&shard.name()))?;
        }
        for (number, (file, listed)) in self.0.iter().zip(head.row_files.iter().rev()).enumerate() {
            row_file::read(file.at(0), listed, |blocks| {
                index_groups(blocks, number, head, &mut sets)
            })
            .map_err(FileError::of(&names::row_file(listed)))?;
        }
        let sets = sets.into_iter().map(|(filter, index)| filter.check_complete().map(|()| index));
        let sets = sets.collect::<Result<_, _>>().map_err(FileError::of(&shard.name()))?;
        Ok(ShardRows { files: self, sets })
    }
}

fn index_groups(
    blocks: &mut BlockReader<impl Read>,
    file: usize,
    head: &CheckpointHeader,
    sets: &mut [(FirstCopyFilter, SetIndex)],
) -> io::Result<()> {
    let (mut group, mut start) = (ReadGroup::default(), blocks.bookmark());
    while group.read(blocks, &head.sets)? {
        let ((filter, index), is_live) = (&mut sets[group.set], liveness(head, group.set));
        let mut counts = false;
        for (_, row) in group.new_rows(filter) {
            index.live_count += u64::from(is_live(row));
            counts = true;
        }
        index.groups.extend(counts.then_some((file, start)));
        start = blocks.bookmark();
    }
    Ok(())
}

fn liveness(head: &CheckpointHeader, set: usize) -> impl Fn(&[f32]) -> bool + use<> {
    let evict_after = head.identity.job.tables[RowSet::numbered(set).0].evict_after;
    let now = UpdateNumber::after(head.progress.updates);
    move |row| !now.has_expired(row, evict_after)
}

impl ShardRows {
    pub fn live_count(&self, set: usize) -> u64 {
        self.sets.get(set).map_or(0, |set| set.live_count)
    }
}

impl RowCursor {
    pub fn new(shard: &ShardCheckpoint, set: usize) -> Self {
        let (filter, group) = (FirstCopyFilter::new(&shard.head.sets[set]), ReadGroup::default());
        Self { set, next_group: 0, filter, group, rows: Vec::new(), given: 0 }
    }

    pub fn next(
        &mut self,
        shard: &ShardCheckpoint,
        rows: &ShardRows,
    ) -> Result<Option<&[f32]>, Error> {
        while self.given == self.rows.len() {
            let Some(&(file, start)) = rows.sets[self.set].groups.get(self.next_group) else {
                return Ok(None);
            };
            let file = rows.files.0.get(file).unwrap_or(&shard.file);
            let read = |mut blocks| self.group.read(&mut blocks, &shard.head.sets);
            file.resume(start).and_then(read).map_err(Error::disk("read", &file.path))?;
            (self.next_group, self.given) = (self.next_group + 1, 0);
            self.rows.clear();
            let is_live = liveness(&shard.head, self.set);
            for (_, row) in self.group.new_rows(&mut self.filter).filter(|(_, row)| is_live(row)) {
                self.rows.extend_from_slice(row);
            }
        }
        let start = self.given;
        self.given += shard.head.sets[self.set].row_len.unwrap_or(0);
        Ok(self.rows.get(start..self.given))
    }
}
