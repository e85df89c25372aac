//! Opens each source with the reader for its format, and refuses or skips the bad lines.

use super::cache::Size;
use super::files::{Files, Kind, Source};
use super::generated::GeneratedReader;
use super::libsvm::LibSvmReader;
use super::pictures::folder::FolderReader;
use super::pictures::idx::IdxReader;
use super::reading::{Reading, other_format};
use super::record::{Next, Reader, Record};
use super::schema::Format;
use super::table::TableReader;
use crate::error::{OneLine, Place, Result};

/// After this many, bad lines are logged only when their count reaches a power of two.
const BAD_LINES_LOGGED: u64 = 10;
const FILES_LOGGED: usize = 20;

impl<'a> Reading<'a, '_> {
    pub fn open(&self, source: &Source) -> Result<Box<dyn Reader + 'a>> {
        let path = &source.path;
        Ok(match (&source.kind, self.schema.format) {
            (Kind::Text | Kind::Parquet, Format::Table) => {
                Box::new(TableReader::open(source, self)?)
            }
            (Kind::Text, Format::LibSvm) => Box::new(LibSvmReader::open(path, self)?),
            (Kind::Pictures, Format::Pictures) => Box::new(FolderReader::open(path, self)?),
            (Kind::IdxImages { labels }, Format::Pictures) => {
                Box::new(IdxReader::open(path, labels.as_deref(), self)?)
            }
            (Kind::Generated(recipe), Format::Table | Format::Pictures) => {
                Box::new(GeneratedReader::open(path, recipe, self)?)
            }
            (_, format) => return Err(Place::file(path).refuse(other_format(format))),
        })
    }

    /// Shows `visit` every record with its number from 0. It may find the record to be a bad line.
    pub fn all(
        &self,
        files: &Files,
        skips_bad_lines: bool,
        mut visit: impl FnMut(u64, &Record, &dyn Reader) -> Result<Result<(), String>>,
    ) -> Result<Size> {
        let (mut record, mut size) = (Record::default(), Size::default());
        for (index, source) in files.sources.iter().enumerate() {
            let (mut reader, before) = (self.open(source)?, size.records);
            loop {
                record.clear();
                let verdict = match reader.read(&mut record)? {
                    Next::Record => visit(size.records, &record, &*reader)?,
                    Next::Bad(problem) => Err(problem),
                    Next::End => break,
                };
                match verdict {
                    Ok(()) => {
                        size.records += 1;
                        size.keys += record.keys.len() as u64;
                    }
                    Err(problem) if skips_bad_lines => {
                        skip(reader.place(), &problem, &mut size.skipped)
                    }
                    Err(problem) => return Err(reader.place().refuse(or_skip(&problem))),
                }
            }
            if index < FILES_LOGGED {
                tracing::info!(
                    "read {} records from {}",
                    size.records - before,
                    Place::file(&source.path)
                );
            }
        }
        if files.sources.len() > FILES_LOGGED {
            tracing::info!(
                "read {} records from {} files in all",
                size.records,
                files.sources.len()
            );
        }
        match size {
            Size { records: 0, skipped: 0, .. } => return Err(files.no_records()),
            Size { records: 0, .. } => {
                let problem = "every line is bad; leave out --skip_bad_lines to see why";
                return Err(files.place().refuse(problem));
            }
            Size { skipped: 0, .. } => {}
            Size { records, skipped, .. } => {
                tracing::warn!("skipped {skipped} bad line(s), and kept {records}")
            }
        }
        Ok(size)
    }
}

fn skip(place: Place, problem: &str, skipped: &mut u64) {
    *skipped += 1;
    if *skipped <= BAD_LINES_LOGGED || skipped.is_power_of_two() {
        tracing::warn!("skipping bad line number {skipped}, {place}: {}", OneLine(problem));
    }
}

pub(super) fn or_skip(problem: &str) -> String {
    format!("{problem} (--skip_bad_lines skips and counts such lines)")
}
