//! Writes a checkpoint: its row file, then its own file, then their protection, and last its name.

use std::sync::Arc;

use super::catalog::CheckpointEntry;
use super::holder_link::TaskError;
use super::{CheckpointFolder, DiskDone};
use crate::Error;
use crate::checkpoint::format;
use crate::checkpoint::names::{self, FileName};
use crate::checkpoint::row_file::RowWriter;
use crate::store::{Allocator, CopiedGroups, SavedRows, ShardIdentity, Snapshot, Store};
use crate::wire::RowFile;

/// A checkpoint whose files are durable, and whose own file still has its temporary name.
#[derive(Clone)]
pub struct StagedCheckpoint {
    pub version: u64,
    pub entry: CheckpointEntry,
}

impl CheckpointFolder {
    /// Makes version 0 and writes it. If that does not succeed, the shard begins anew.
    pub(super) async fn create(
        &mut self,
        identity: Arc<ShardIdentity>,
        allocator: &Allocator,
    ) -> Result<DiskDone, TaskError> {
        let mut store = Store::new(identity, allocator)?;
        self.stage(store.snapshot()?)?;
        self.commit_first(store).await
    }

    /// Commits the staged checkpoint of a store that has just been made, and gives that store.
    pub(super) async fn commit_first(&mut self, store: Store) -> Result<DiskDone, TaskError> {
        let committed = self.commit().await;
        self.staged = None;
        Ok(match committed? {
            DiskDone::Written(version) => DiskDone::Loaded { store, checkpoints: [version].into() },
            abandoned => abandoned,
        })
    }

    /// A number that no row file or parity file of this version has in the folder.
    pub(super) fn new_file_number(&mut self, version: u64) -> u32 {
        loop {
            let number = self.next_file_number;
            self.next_file_number = number.wrapping_add(1);
            let names = [FileName::Rows { version, number }, FileName::Parity { version, number }];
            if !names.into_iter().any(|name| self.catalog.is_intact(name)) {
                return number;
            }
        }
    }

    /// Adds rows to the row file of `version`, which is created if need be. Takes the writer out of
    /// `self` and returns it, so that a failure drops it.
    pub(super) fn append(
        &mut self,
        version: u64,
        groups: CopiedGroups,
    ) -> Result<RowWriter, Error> {
        let mut writer = match self.row_writer.take() {
            Some(writer) => writer,
            None => {
                let number = self.new_file_number(version);
                let file = RowFile { version, number, ..RowFile::default() };
                let name = &names::row_file(&file);
                let sink = self.catalog.files.create(name);
                let new_writer = sink.and_then(|sink| RowWriter::begin(file, sink));
                new_writer.map_err(self.catalog.write_error(name, name))?
            }
        };
        assert_eq!(writer.file.version, version, "an earlier row file was left unfinished");
        let name = &names::row_file(&writer.file);
        writer.append(groups).map_err(self.catalog.write_error(name, name))?;
        Ok(writer)
    }

    /// Finishes the row file, if any, and writes the checkpoint's own file under a temporary name.
    pub(super) fn stage(&mut self, snapshot: Snapshot) -> Result<(), Error> {
        let version = snapshot.progress.version;
        self.previous_row_files.clone_from(&self.row_files);
        match snapshot.rows {
            SavedRows::Inline(_) => {
                assert!(self.row_writer.is_none(), "a checkpoint with inline rows has a row file");
                self.row_files.clear();
            }
            SavedRows::InFiles(count) => {
                let writer = self.append(version, Vec::new())?;
                let name = &names::row_file(&writer.file);
                let file = writer.finish().map_err(self.catalog.write_error(name, name))?;
                // The row file's name must be durable before the checkpoint's name is.
                self.catalog.sync()?;
                self.catalog.add(FileName::from(&file))?;
                self.row_files.push(file);
                self.row_files.drain(..self.row_files.len().saturating_sub(count));
            }
        }
        let entry = CheckpointEntry {
            identity: snapshot.identity.clone(),
            is_last: snapshot.progress.is_last,
            row_files: self.row_files.clone(),
        };
        let write = || {
            let mut file = self.catalog.files.create(names::TEMPORARY)?;
            format::write(snapshot, &self.row_files, &mut file)?;
            file.sync()
        };
        let name = &names::checkpoint(version);
        write().map_err(self.catalog.write_error(name, names::TEMPORARY))?;
        self.staged = Some(StagedCheckpoint { version, entry });
        Ok(())
    }

    /// Protects the staged checkpoint, and then gives it its name. After a stall it stays staged.
    pub(super) async fn commit(&mut self) -> Result<DiskDone, TaskError> {
        let staged = self.staged.clone().expect("a checkpoint is staged before it is committed");
        let name = FileName::Checkpoint(staged.version);
        let is_committed =
            self.protect(&staged).await? && self.catalog.rename(names::TEMPORARY, name)?;
        self.staged = None;
        if !is_committed {
            let damages = Vec::from_iter(self.catalog.damaged().map(|(_, damage)| damage));
            let cause = damages.first().unwrap_or(&"its file was deleted");
            tracing::warn!("cannot finish the checkpoint of step {}: {cause}", staged.version);
            self.catalog.remove(name)?;
            self.catalog.remove_other(names::TEMPORARY)?;
            return Ok(DiskDone::Abandoned);
        }
        self.catalog.add_checkpoint(staged.version, staged.entry);
        Ok(DiskDone::Written(staged.version))
    }

    /// Makes the staged checkpoint safe from the loss of any one file, and of this disk if there is a
    /// holder. Returns `false` if the checkpoint must be abandoned.
    async fn protect(&mut self, staged: &StagedCheckpoint) -> Result<bool, TaskError> {
        self.cover_named_files()?;
        let holder = self.holder();
        if let Some(holder) = &holder {
            self.send_row_files(holder, staged).await?;
        }
        // With no intact checkpoint to go back to, the rows in memory are the only good ones. The
        // shard then goes on, and its next checkpoint rewrites them all.
        // The first checkpoint of a generation can be built again.
        let versions = self.catalog.versions();
        let can_go_back =
            versions.is_empty() || versions.iter().any(|&it| self.catalog.may_load(it));
        if self.catalog.has_damage_in(&staged.entry.row_files) && can_go_back {
            return Ok(false);
        }
        if let Some(holder) = &holder
            && !self.send_staged_file(holder, staged).await?
        {
            return Ok(false);
        }
        Ok(self.cover_staged_file(staged)?)
    }
}
