//! What a folder does between its shard's tasks: it restores lost protection, and scrubs. Each piece
//! of this work is short, since the next task waits for it.

use std::time::Duration;

use super::holder_link::TaskError;
use super::{CheckpointFolder, Protection};
use crate::Error;

impl CheckpointFolder {
    /// Whether the folder has checkpoints to look after, and none is being written.
    pub(super) fn is_ready_for_upkeep(&self) -> bool {
        self.protection != Protection::Unknown
            && self.catalog.identity().is_some()
            && self.row_writer.is_none()
            && self.staged.is_none()
    }

    /// Fills a part of the gaps in the protection.
    pub(super) async fn restore_protection(&mut self) -> Result<(), Error> {
        if self.cover_next_file()? {
            return Ok(());
        }
        let is_complete = match self.holder() {
            Some(holder) => self.refill_copy(&holder).await,
            None => Ok(true),
        };
        match is_complete {
            Ok(is_complete) => self.is_protection_due = !is_complete,
            // The work is tried again on the next connection.
            Err(TaskError::Stalled(_)) => {}
            Err(TaskError::Failed(error)) => return Err(error),
        }
        Ok(())
    }

    /// Scrubs one chunk, and returns the pause until the next.
    pub(super) fn scrub_chunk(&mut self) -> Result<Duration, Error> {
        let (pause, damage) = self.scrub.advance(&mut self.catalog, self.config)?;
        if let Some(damage) = damage {
            self.is_protection_due = true;
            self.repair_from_parity()?;
            if self.catalog.damaged().any(|(_, unrepaired)| unrepaired == damage) {
                tracing::warn!("{damage}; its copy or a later checkpoint will replace it");
            }
        }
        Ok(pause)
    }
}
