//! Reads a folder's files again and again, a chunk at a time, to find damage before a load does.

use std::time::Duration;

use super::StorageConfig;
use super::catalog::Catalog;
use crate::Error;
use crate::checkpoint::checker::CheckedReader;
use crate::checkpoint::names::FileName;

/// How far a pass over one folder has come. A pass reads the files that were there when it began, so
/// it ends even if new files come faster than they are read.
#[derive(Default)]
pub struct Scrub {
    /// The files that this pass has yet to open. The last is next, so the newest row file comes before
    /// the older ones, which will be deleted sooner. `None` between two passes.
    remaining: Option<Vec<FileName>>,
    open: Option<(FileName, CheckedReader)>,
}

impl Scrub {
    /// Checks the next chunk, and returns the pause until the next. If that finds damage, records it
    /// in the catalog, and returns a sentence that describes it too.
    pub fn advance(
        &mut self,
        catalog: &mut Catalog,
        config: StorageConfig,
    ) -> Result<(Duration, Option<String>), Error> {
        let (name, reader) = match self.open.take() {
            Some((name, reader)) if catalog.is_intact(name) => (name, Ok(reader)),
            _ => {
                let Some(name) = self.next_file(catalog) else {
                    return Ok((config.pause_between_scrubs, None));
                };
                let crc = catalog.expected_crc(name);
                (name, CheckedReader::open(&*catalog.files, &name.to_string(), crc))
            }
        };
        let checked = reader.and_then(|mut reader| {
            if !reader.skip(config.chunk_bytes as u64)? {
                return reader.finish();
            }
            self.open = Some((name, reader));
            Ok(())
        });
        if checked.is_err() {
            // The file may have been replaced since it was opened, so only a new read counts.
            catalog.check(name, &name.to_string())?;
        }
        Ok((config.scrub_pause, catalog.damage_of(name).map(str::to_owned)))
    }

    /// Begins a pass if need be. `None` ends the pass.
    fn next_file(&mut self, catalog: &Catalog) -> Option<FileName> {
        let mut remaining =
            self.remaining.take().unwrap_or_else(|| Vec::from_iter(catalog.needed_files()));
        remaining.retain(|&name| catalog.is_intact(name));
        let name = remaining.pop()?;
        self.remaining = Some(remaining);
        Some(name)
    }
}
