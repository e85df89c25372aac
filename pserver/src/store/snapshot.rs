//! A store as it was at one version, on its way to the disk while the store moves on.

use std::collections::BTreeMap;
use std::sync::Arc;

use outrigger_transport::Buf;

use super::dirty_tracker::CopiedGroup;
use super::keyed::KeyedRows;
use super::{RowSet, ShardIdentity, Store, StoredTable, Values};
use crate::Error;
use crate::wire::Progress;

/// The work in one slice of copying, in chunks: well under a millisecond.
const SLICE_CHUNKS: usize = 4;

/// It shares the dense memory that has not changed since. Of a sparse table it has each set's length.
pub struct Snapshot {
    pub identity: Arc<ShardIdentity>,
    pub progress: Progress,
    pub tables: Vec<StoredTable<[u32; 2]>>,
    pub states: BTreeMap<u32, Buf>,
    pub rows: SavedRows,
}

pub enum SavedRows {
    /// All of them, for the checkpoint's own file.
    Inline(CopiedGroups),
    /// In so many of the newest row files. The last is to be filled from `Store::take_groups`.
    InFiles(usize),
}

/// Each with the number of its set.
pub type CopiedGroups = Vec<(usize, CopiedGroup)>;

pub fn bytes_in(groups: &CopiedGroups) -> usize {
    groups.iter().map(|(_, group)| group.rows.len()).sum()
}

impl Store {
    /// Call it only once `copy_some` has finished the last one.
    pub fn snapshot(&mut self) -> Result<Snapshot, Error> {
        let rows = if self.row_bytes() <= self.allocator.chunk_config.inline_bytes {
            self.sets_mut().try_for_each(|(_, set)| set.copy_all())?;
            SavedRows::Inline(self.take_groups())
        } else {
            let depths = self.sets_mut().map(|(_, set)| set.begin_snapshot());
            SavedRows::InFiles(depths.max().unwrap_or(1) as usize)
        };
        let tables = self.tables.iter().map(|table| StoredTable {
            updates: table.updates,
            values: match &table.values {
                Values::Dense(dense) => Values::Dense(dense.clone()),
                Values::Sparse(sparse) => Values::Sparse(sparse.sets().map(KeyedRows::len)),
            },
        });
        Ok(Snapshot {
            identity: self.identity.clone(),
            progress: self.progress,
            tables: tables.collect(),
            states: self.states.clone(),
            rows,
        })
    }

    /// Copies a slice of the snapshot's rows, and says whether it has no more.
    pub fn copy_some(&mut self) -> Result<bool, Error> {
        let mut budget = SLICE_CHUNKS * 4 * self.allocator.chunk_config.chunk_len;
        self.sets_mut().try_fold(true, |all, (_, set)| Ok(set.copy_some(&mut budget)? && all))
    }

    /// What has been copied, by `copy_some` or ahead of a change.
    pub fn take_groups(&mut self) -> CopiedGroups {
        let numbered = |(number, set): (usize, &mut KeyedRows)| {
            set.take_groups().into_iter().map(move |group| (number, group))
        };
        self.sets_mut().flat_map(numbered).collect()
    }

    pub fn row_bytes(&self) -> usize {
        let tables = (0..self.tables.len()).filter_map(|table| self.sparse(table));
        tables.flat_map(|table| table.sets()).map(KeyedRows::row_bytes).sum()
    }

    pub fn sets_mut(&mut self) -> impl Iterator<Item = (usize, &mut KeyedRows)> {
        let sets = self.tables.iter_mut().enumerate().filter_map(|(index, table)| {
            let Values::Sparse(sparse) = &mut table.values else { return None };
            Some(RowSet::ALL.map(|set| set.number(index)).into_iter().zip(sparse.sets_mut()))
        });
        sets.flatten()
    }
}
