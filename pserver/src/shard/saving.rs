//! Writes a version's checkpoint. The rows go to the disk in slices, while steps go on.

use std::time::Duration;

use super::inbox::Inbox;
use super::state::{Activity, ShardState};
use super::{Shard, ShardAction};
use crate::storage::DiskTask;
use crate::store::{SavedRows, Snapshot, Store, bytes_in};
use crate::{Error, Period};

/// The earlier checkpoints that stay when a new one is written: the last common checkpoint of the
/// job, and one more in case that one is damaged.
const KEPT_CHECKPOINTS: usize = 2;
/// After a checkpoint, a shard asks for a pause that is this many times as long as the write.
const PAUSE_PER_WRITE: u32 = 9;
/// The longest pause, which bounds the work that a crash loses after one very slow write.
const MAX_PAUSE: Duration = Duration::from_secs(60);

/// A checkpoint that a shard has begun, and that is not safely on disk yet.
pub struct CheckpointWrite {
    pub version: u64,
    /// The snapshot, while its rows are being copied. It goes to the disk after the last of them.
    snapshot: Option<Snapshot>,
    /// The bytes of copied rows that wait for the disk.
    queued_bytes: usize,
    /// The bytes of rows to copy at a time.
    slice_bytes: usize,
}

impl CheckpointWrite {
    /// Whether the next step must wait. A step copies each row that it changes and that the
    /// checkpoint still needs, so copies pile up if the disk cannot keep pace.
    pub fn is_far_behind(&self, store: &Store) -> bool {
        let queue_bytes = store.allocator.chunk_config.queue_bytes;
        self.queued_bytes > queue_bytes
            && (store.allocator.is_tight()
                || self.queued_bytes > (4 * queue_bytes).max(store.row_bytes() / 8))
    }

    /// Whether rows are left to copy, and the disk's queue has room for them.
    pub fn can_copy_more(&self, store: &Store) -> bool {
        self.snapshot.is_some() && self.queued_bytes < store.allocator.chunk_config.queue_bytes
    }
}

impl Shard {
    /// Takes a snapshot of the store, retires old checkpoints, and starts to write the new one.
    pub(super) fn begin_checkpoint(&mut self) -> Result<(), Error> {
        assert!(self.write.is_none(), "a shard writes one checkpoint at a time");
        let store = &mut self.state.expect_loaded().store;
        if self.copies.report.must_rewrite_rows {
            store.sets_mut().for_each(|(_, set)| set.forget_files());
        }
        let (version, snapshot) = (store.version(), store.snapshot()?);
        let slice_bytes = store.slice_bytes();
        let obsolete: Vec<_> =
            self.checkpoints.range(..version).rev().skip(KEPT_CHECKPOINTS).copied().collect();
        self.checkpoints.retain(|kept| !obsolete.contains(kept));
        self.metrics.begin_write(self.now);
        self.actions.push_back(ShardAction::Disk(DiskTask::Retire(obsolete)));
        let mut write = CheckpointWrite { version, snapshot: None, queued_bytes: 0, slice_bytes };
        match snapshot.rows {
            SavedRows::Inline(_) => {
                self.actions.push_back(ShardAction::Disk(DiskTask::Write(snapshot)));
            }
            SavedRows::InFiles(_) => write.snapshot = Some(snapshot),
        }
        self.write = Some(write);
        Ok(())
    }

    /// Whether a checkpoint is being written, or will begin after the step that is being applied.
    pub(super) fn is_writing(&self) -> bool {
        let ShardState::Loaded(tables) = &self.state else { return self.write.is_some() };
        self.write.is_some()
            || matches!(tables.activity, Activity::Applying { makes_checkpoint: true, .. })
    }

    /// Whether the shard would rather skip a periodic checkpoint now, and its job allows that.
    pub(super) fn wants_pause(&self) -> bool {
        let period = self.state.identity().map(|identity| identity.job.checkpoint_period);
        matches!(period, Some(Period::AtLeast(_)))
            && (self.is_writing() || self.now < self.pause_end)
    }

    /// Whether a checkpoint still needs rows from the store.
    pub(super) fn is_copying(&self) -> bool {
        self.write.as_ref().is_some_and(|write| write.snapshot.is_some()) && !self.has_ended()
    }

    /// Whether a checkpoint is being written, and a step or a request cannot go on until it is done.
    pub(super) fn is_write_awaited(&self) -> bool {
        self.write.is_some()
            && (self.ranks.have_all_pushed() || self.inboxes.values().any(Inbox::awaits_write))
    }

    /// Copies a slice of rows if the disk's queue has room, and queues all copies made so far.
    pub(super) fn copy_slice(&mut self) -> Result<(), Error> {
        let store = &mut self.state.expect_loaded().store;
        let write = self.write.as_mut().expect("rows are copied only for a checkpoint");
        let has_copied_all = write.can_copy_more(store) && store.copy_some(write.slice_bytes)?;
        let groups = store.take_groups();
        if !groups.is_empty() {
            write.queued_bytes += bytes_in(&groups);
            let version = write.version;
            self.actions.push_back(ShardAction::Disk(DiskTask::Append { version, groups }));
        }
        if has_copied_all {
            let snapshot = write.snapshot.take().expect("the snapshot is kept until now");
            self.actions.push_back(ShardAction::Disk(DiskTask::Write(snapshot)));
        }
        Ok(())
    }

    /// Records that the disk has written `bytes` of queued rows, which may let a waiting step
    /// begin.
    pub(super) fn handle_appended(&mut self, bytes: usize) {
        let write = self.write.as_mut().expect("rows are appended only for a checkpoint");
        write.queued_bytes -= bytes;
        self.begin_step_if_ready();
    }

    pub(super) fn handle_written(&mut self, version: u64) {
        let write = self.write.take().expect("the disk writes only what the shard began");
        assert_eq!((write.version, write.queued_bytes), (version, 0), "the disk works in order");
        self.deadlines.note_progress(self.now);
        self.metrics.end_write(self.now);
        self.pause_end = self.now + MAX_PAUSE.min(PAUSE_PER_WRITE * self.metrics.checkpoint_time);
        self.checkpoints.insert(version);
        self.begin_due_uploads();
        self.copies.stall = None;
        self.begin_step_if_ready();
    }
}
