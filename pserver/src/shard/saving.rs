//! From a version to its checkpoint. The rows go to the disk bit by bit, between steps and in them.

use super::{Activity, Shard, ShardAction};
use crate::checkpoint::DiskTask;
use crate::store::{SavedRows, Snapshot, Store, bytes_in};

/// The earlier checkpoints that stay when a new one is written: the job's base, and one in case
/// that is damaged.
const KEPT_CHECKPOINTS: usize = 2;

pub struct CheckpointWrite {
    pub version: u64,
    /// It follows its rows to the disk.
    snapshot: Option<Snapshot>,
    /// Of the copied rows that wait for the disk.
    queued_bytes: usize,
}

impl CheckpointWrite {
    /// Steps copy the rows that they change. If the disk cannot keep up with that, they wait.
    pub fn is_far_behind(&self, store: &Store) -> bool {
        let queue_bytes = store.allocator.chunk_config.queue_bytes;
        self.queued_bytes > queue_bytes
            && (store.allocator.is_tight()
                || self.queued_bytes > (4 * queue_bytes).max(store.row_bytes() / 8))
    }
}

impl Shard {
    pub(super) fn begin_checkpoint(&mut self) {
        let Some(store) = &mut self.store else { return };
        let (version, snapshot) = match store.snapshot() {
            Ok(snapshot) => (store.version(), snapshot),
            Err(error) => return self.fail(&error),
        };
        let obsolete: Vec<_> =
            self.checkpoints.range(..version).rev().skip(KEPT_CHECKPOINTS).copied().collect();
        self.checkpoints.retain(|kept| !obsolete.contains(kept));
        self.metrics.begin_write(self.now);
        self.actions.push_back(ShardAction::Disk(DiskTask::Retire(obsolete)));
        let mut snapshot = Some(snapshot);
        let whole = snapshot.take_if(|snapshot| matches!(snapshot.rows, SavedRows::Inline(_)));
        self.actions.extend(whole.map(|snapshot| ShardAction::Disk(DiskTask::Write(snapshot))));
        self.writing = Some(CheckpointWrite { version, snapshot, queued_bytes: 0 });
    }

    pub(super) fn is_copying(&self) -> bool {
        self.writing.as_ref().is_some_and(|writing| writing.snapshot.is_some())
            && !matches!(self.activity, Activity::Ended(_))
    }

    pub(super) fn has_rows_to_copy(&self) -> bool {
        let has_room = |(writing, store): (&CheckpointWrite, &Store)| {
            writing.queued_bytes < store.allocator.chunk_config.queue_bytes
        };
        self.is_copying() && self.writing.as_ref().zip(self.store.as_ref()).is_some_and(has_room)
    }

    /// Says whether these were the last rows.
    pub(super) fn copy_slice(&mut self) -> bool {
        let (is_copying, has_room) = (self.is_copying(), self.has_rows_to_copy());
        let (true, Some(writing), Some(store)) = (is_copying, &mut self.writing, &mut self.store)
        else {
            return false;
        };
        let is_done = match if has_room { store.copy_some() } else { Ok(false) } {
            Ok(is_done) => is_done,
            Err(error) => {
                self.fail(&error);
                return false;
            }
        };
        let groups = store.take_groups();
        if !groups.is_empty() {
            writing.queued_bytes += bytes_in(&groups);
            let version = writing.version;
            self.actions.push_back(ShardAction::Disk(DiskTask::Append { version, groups }));
        }
        let snapshot = writing.snapshot.take_if(|_| is_done);
        self.actions.extend(snapshot.map(|snapshot| ShardAction::Disk(DiskTask::Write(snapshot))));
        is_done
    }

    pub(super) fn note_appended(&mut self, bytes: usize) {
        if let Some(writing) = &mut self.writing {
            writing.queued_bytes -= bytes;
        }
        self.begin_step_if_ready();
    }
}
