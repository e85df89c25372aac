//! Decides when a store keeps an undo log, and returns its rows to the log's base version.
//!
//! With the log, a rollback to the last checkpoint takes time for the rows that have changed since,
//! and none for the others. The log is only a shortcut: without one, the checkpoint is loaded.
//!
//! A trainer may die when only some shards have its push of a checkpoint's step. Those shards must
//! then go back to the checkpoint before. So the previous log is kept until the next step begins,
//! which shows that every shard has reached the checkpoint.

use super::{KeyedRows, Store, Values};
use crate::Error;

impl Store {
    /// Whether the undo log leads back to `version`.
    pub fn can_undo_to(&self, version: u64) -> bool {
        [self.undo_base, self.previous_undo_base].contains(&Some(version))
    }

    /// Starts the log of a store that has just been loaded, unless a load is quick anyway.
    pub fn start_undo_log(&mut self) {
        self.restart_undo_log(true);
    }

    /// Makes the present version the log's base. No row may count as changed. Stops logging
    /// instead if the last period's changes did not fit, since the next period's hardly will.
    pub(super) fn restart_undo_log(&mut self, did_changes_fit: bool) {
        let is_large = self.row_bytes() >= self.allocator.chunk_config.undo_from_bytes;
        if !is_large || !did_changes_fit || self.allocator.is_tight() {
            return self.drop_undo_log();
        }
        self.sets_mut().for_each(|(_, set)| set.start_undo_log());
        self.previous_undo_base = self.undo_base.replace(self.version());
    }

    /// Frees the log that leads to the checkpoint before the last. Call this before each step.
    pub(super) fn drop_previous_undo_log(&mut self) {
        if self.previous_undo_base.take().is_some() {
            self.sets_mut().for_each(|(_, set)| set.drop_previous_undo_log());
        }
    }

    /// Whether a log of all changes since the last snapshot is within its size limit. A larger one
    /// would save little: a load then reads only a few rows for each row that has changed.
    pub(super) fn do_changes_fit_undo_log(&self) -> bool {
        let log_bytes: usize = self.sets().map(KeyedRows::undo_bytes).sum();
        100 * log_bytes <= self.allocator.chunk_config.undo_percent * self.row_bytes()
    }

    /// Drops the log if it is incomplete or too large, or if the tables need its memory. Call this
    /// after each step.
    pub(super) fn review_undo_log(&mut self) {
        if self.undo_base.is_none() {
            return;
        }
        let is_complete = self.sets().all(KeyedRows::has_undo_log);
        if !is_complete || !self.do_changes_fit_undo_log() || self.allocator.is_tight() {
            self.drop_undo_log();
        }
    }

    fn drop_undo_log(&mut self) {
        (self.undo_base, self.previous_undo_base) = (None, None);
        self.sets_mut().for_each(|(_, set)| set.drop_undo_log());
    }

    /// Returns the sets as they were at `version`, in the order of [`sets_mut`](Self::sets_mut),
    /// and frees the rest of the store.
    pub fn into_undone_sets(self, version: u64) -> Result<Vec<KeyedRows>, Error> {
        assert!(self.can_undo_to(version), "no undo log leads to this version");
        let uses_previous_log = self.undo_base != Some(version);
        let tables = self.tables.into_iter().filter_map(|table| match table.values {
            Values::Sparse(sparse) => Some(sparse.into_sets()),
            Values::Dense(_) => None,
        });
        tables.flatten().map(|set| set.undo(uses_previous_log)).collect()
    }
}
