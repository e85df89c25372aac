//! Reads a folder's files again and again, a chunk at a time, to find damage before a load does.

use std::time::Duration;

use super::StorageConfig;
use super::catalog::Catalog;
use crate::Error;
use crate::checkpoint::checker::CheckedReader;
use crate::checkpoint::names::FileName;

/// How far a pass over one folder has come.
#[derive(Default)]
pub struct Scrub {
    /// The file that is being read, or that was read last in this pass.
    name: Option<FileName>,
    reader: Option<CheckedReader>,
}

impl Scrub {
    /// Checks the next chunk, and records any damage in the catalog. Returns the pause until the next.
    pub fn advance(
        &mut self,
        catalog: &mut Catalog,
        config: StorageConfig,
    ) -> Result<Duration, Error> {
        let reader = match (self.name, self.reader.take()) {
            (Some(name), Some(reader)) if catalog.is_intact(name) => Ok(reader),
            (last, _) => {
                let is_next = |&name: &FileName| {
                    last.is_none_or(|last| name > last) && catalog.is_intact(name)
                };
                self.name = catalog.needed_files().into_iter().find(is_next);
                let Some(name) = self.name else { return Ok(config.pause_between_scrubs) };
                CheckedReader::open(&*catalog.files, &name.to_string(), catalog.expected_crc(name))
            }
        };
        let checked = reader.and_then(|mut reader| {
            if !reader.skip(config.chunk_bytes as u64)? {
                return reader.finish();
            }
            self.reader = Some(reader);
            Ok(())
        });
        if let (Err(_), Some(name)) = (checked, self.name) {
            // The file may have been replaced since it was opened, so only a new read counts.
            catalog.check(name, &name.to_string())?;
        }
        Ok(config.scrub_pause)
    }
}
