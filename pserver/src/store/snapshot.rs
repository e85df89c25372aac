//! A store as it was at one version, on its way to the disk while the store moves on.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::Arc;

use outrigger_transport::Buf;

use super::dirty_tracker::CopiedGroup;
use super::keyed::KeyedRows;
use super::{Initializer, RowSet, ShardIdentity, Store, StoredTable, Values};
use crate::Error;
use crate::wire::Progress;

/// The fewest and the most chunks that one slice copies. That takes up to about a millisecond.
const SLICE_CHUNKS: RangeInclusive<usize> = 4..=32;

/// What a checkpoint needs of a store at one version. Dense chunks are shared with the store until
/// it changes them. Sparse rows are copied separately; see [`SavedRows`].
pub struct Snapshot {
    pub identity: Arc<ShardIdentity>,
    pub progress: Progress,
    /// For a sparse table, only the numbers of its rows and of its admission counters.
    pub tables: Vec<StoredTable<[u32; 2]>>,
    /// The initializers that differ from the job's, by the index of their table.
    pub initializers: BTreeMap<usize, Initializer>,
    /// The opaque state that each rank last pushed, by rank.
    pub states: BTreeMap<u32, Buf>,
    pub rows: SavedRows,
}

/// Where a checkpoint keeps its sparse rows.
pub enum SavedRows {
    /// These are all of the rows, which go into the checkpoint's own file.
    Inline(CopiedGroups),
    /// The rows are in this many of the newest row files. The newest file has yet to be filled from
    /// [`Store::take_groups`].
    InFiles(usize),
}

/// Groups of copied rows, each with the number of its [`RowSet`].
pub type CopiedGroups = Vec<(usize, CopiedGroup)>;

/// The total size of the groups' rows.
pub fn bytes_in(groups: &CopiedGroups) -> usize {
    groups.iter().map(|(_, group)| group.rows.len()).sum()
}

impl Store {
    /// Takes a snapshot of the current version. `copy_some` must have finished the last snapshot.
    pub fn snapshot(&mut self) -> Result<Snapshot, Error> {
        let did_changes_fit = self.do_changes_fit_undo_log();
        let rows = if self.row_bytes() <= self.allocator.chunk_config.inline_bytes {
            for (_, set) in self.sets_mut() {
                set.copy_all()?;
            }
            SavedRows::Inline(self.take_groups())
        } else {
            let mut row_files = 0;
            for (_, set) in self.sets_mut() {
                row_files = row_files.max(set.begin_snapshot());
            }
            assert!(row_files > 0, "rows that are not inline need a row file");
            SavedRows::InFiles(row_files as usize)
        };
        self.restart_undo_log(did_changes_fit);
        Ok(self.snapshot_with(rows))
    }

    /// A snapshot of the current version, whose rows are as given.
    pub fn snapshot_with(&self, rows: SavedRows) -> Snapshot {
        let tables = self.tables.iter().map(|table| StoredTable {
            updates: table.updates,
            values: match &table.values {
                Values::Dense(dense) => Values::Dense(dense.clone()),
                Values::Sparse(sparse) => Values::Sparse(sparse.sets().map(KeyedRows::len)),
            },
        });
        Snapshot {
            identity: self.identity.clone(),
            progress: self.progress,
            tables: tables.collect(),
            initializers: self.replaced_initializers(),
            states: self.states.clone(),
            rows,
        }
    }

    fn replaced_initializers(&self) -> BTreeMap<usize, Initializer> {
        let job = &self.identity.job;
        let replaced = |(index, table)| {
            let present = &self.sparse(index)?.initializer;
            (*present != Initializer::new(job.seed, table)).then(|| (index, present.clone()))
        };
        job.tables.iter().enumerate().filter_map(replaced).collect()
    }

    /// The bytes to copy in each slice of the snapshot that was just taken. Even a busy shard copies
    /// a slice in each step, so it is done within half of the period, and the next checkpoint need
    /// not wait.
    pub fn slice_bytes(&mut self) -> usize {
        let pending: usize = self.sets_mut().map(|(_, set)| set.pending_bytes()).sum();
        let steps = self.identity.job.checkpoint_period.steps().div_ceil(2) as usize;
        let chunk_bytes = 4 * self.allocator.chunk_config.chunk_len;
        (pending / steps)
            .clamp(SLICE_CHUNKS.start() * chunk_bytes, SLICE_CHUNKS.end() * chunk_bytes)
    }

    /// Copies about `budget` bytes of the snapshot's rows, and returns whether all of them have been
    /// copied.
    pub fn copy_some(&mut self, mut budget: usize) -> Result<bool, Error> {
        let mut is_copied = true;
        for (_, set) in self.sets_mut() {
            is_copied &= set.copy_some(&mut budget)?;
        }
        Ok(is_copied)
    }

    /// Takes the rows that have been copied so far, either by `copy_some` or just before a step
    /// changed them.
    pub fn take_groups(&mut self) -> CopiedGroups {
        let numbered = |(number, set): (usize, &mut KeyedRows)| {
            set.take_groups().into_iter().map(move |group| (number, group))
        };
        self.sets_mut().flat_map(numbered).collect()
    }

    /// The total size of the rows and counters of all sparse tables.
    pub fn row_bytes(&self) -> usize {
        self.sets().map(KeyedRows::row_bytes).sum()
    }

    /// The sets of all sparse tables.
    pub fn sets(&self) -> impl Iterator<Item = &KeyedRows> {
        let tables = (0..self.tables.len()).filter_map(|table| self.sparse(table));
        tables.flat_map(|table| table.sets())
    }

    /// The sets of all sparse tables, each with its [number](RowSet::number).
    pub fn sets_mut(&mut self) -> impl Iterator<Item = (usize, &mut KeyedRows)> {
        let sets = self.tables.iter_mut().enumerate().filter_map(|(index, table)| {
            let Values::Sparse(sparse) = &mut table.values else { return None };
            Some(RowSet::ALL.map(|set| set.number(index)).into_iter().zip(sparse.sets_mut()))
        });
        sets.flatten()
    }
}
