//! Opens each source with the reader for its format, and refuses or skips the bad lines.

use super::cache::Size;
use super::files::{Files, Kind, Source};
use super::generated::GeneratedReader;
use super::libsvm::LibSvmReader;
use super::pictures::folder::FolderReader;
use super::pictures::idx::IdxReader;
use super::reading::{Reading, other_format};
use super::record::{Next, Reader, Record};
use super::schema::{Format, Role};
use super::table::TableFile;
use crate::error::{Location, OneLine, Result};

/// After this many, bad lines are logged only when their count reaches a power of two.
const BAD_LINES_LOGGED: u64 = 10;
const FILES_LOGGED: usize = 20;

/// What a pass over some files found. It is logged only if the pass turns out to be the last.
#[derive(Default)]
pub(super) struct PassReport {
    pub size: Size,
    notes: Vec<String>,
    warnings: Vec<String>,
}

impl PassReport {
    pub fn log(&self) {
        self.notes.iter().for_each(|note| tracing::info!("{note}"));
        self.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
    }

    fn skip(&mut self, place: Location, problem: &str) {
        self.size.skipped += 1;
        let number = self.size.skipped;
        if number <= BAD_LINES_LOGGED || number.is_power_of_two() {
            self.warnings
                .push(format!("skipping bad line number {number}, {place}: {}", OneLine(problem)));
        }
    }
}

impl<'a> Reading<'a> {
    pub fn open(&self, source: &Source) -> Result<Box<dyn Reader + 'a>> {
        let path = &source.path;
        let has_columns =
            self.schema.format == Format::Table && !matches!(source.kind, Kind::Generated(_));
        if !self.kept.is_empty() && !has_columns {
            return Err(
                Location::file(path).refuse("this data has no columns to copy; leave out --keep")
            );
        }
        Ok(match (&source.kind, self.schema.format) {
            (Kind::Text | Kind::Parquet, Format::Table) => {
                TableFile::open(source, self.spec)?.reader(path, self)?
            }
            (Kind::Text, Format::LibSvm) => Box::new(LibSvmReader::open(path, self)?),
            (Kind::Pictures, Format::Pictures) => Box::new(FolderReader::open(source, self)?),
            (Kind::IdxImages { labels }, Format::Pictures) => {
                Box::new(IdxReader::open(path, labels.as_deref(), self)?)
            }
            (Kind::Generated(recipe), Format::Table | Format::Pictures) => {
                Box::new(GeneratedReader::open(path, recipe, self)?)
            }
            (_, format) => return Err(Location::file(path).refuse(other_format(format))),
        })
    }

    /// Shows `visit` the first `limit` records, each with its number from 0. It may find a record
    /// to be a bad line.
    pub fn pass(
        &self,
        files: &Files,
        skips_bad_lines: bool,
        limit: u64,
        mut visit: impl FnMut(u64, &Record, &dyn Reader) -> Result<Result<(), String>>,
    ) -> Result<PassReport> {
        let (mut record, mut report) = (Record::default(), PassReport::default());
        for (index, source) in files.sources.iter().enumerate() {
            let (mut reader, before) = (self.open(source)?, report.size.records);
            loop {
                if report.size.records == limit {
                    return Ok(report);
                }
                record.clear();
                let verdict = match reader.read(&mut record)? {
                    Next::Record => visit(report.size.records, &record, &*reader)?,
                    Next::Bad(problem) => Err(problem),
                    Next::End => break,
                };
                match verdict {
                    Ok(()) => {
                        report.size.records += 1;
                        report.size.keys += record.keys.len() as u64;
                    }
                    Err(problem) if skips_bad_lines => report.skip(reader.place(), &problem),
                    Err(problem) => return Err(reader.place().refuse(or_skip(&problem))),
                }
            }
            if index < FILES_LOGGED {
                let title = reader.title_ends_at();
                report.notes.extend(title.map(|place| {
                    format!(
                        "{place}: this is the header; the rows above it are left out as a title"
                    )
                }));
                report.notes.push(format!(
                    "read {} records from {}",
                    report.size.records - before,
                    Location::file(&source.path)
                ));
            }
        }
        let Size { records, skipped, .. } = report.size;
        if files.sources.len() > FILES_LOGGED {
            report
                .notes
                .push(format!("read {records} records from {} files in all", files.sources.len()));
        }
        match (records, skipped) {
            (0, 0) if self.drops_zero_weights && self.schema.count(Role::Weight) > 0 => {
                return Err(files.place().refuse("no record has a weight above 0; check --weight"));
            }
            (0, 0) => return Err(files.no_records()),
            (0, _) => {
                return Err(files
                    .place()
                    .refuse("every line is bad; leave out --skip_bad_lines to see why"));
            }
            (_, 0) => {}
            _ => report.warnings.push(format!("skipped {skipped} bad line(s), and kept {records}")),
        }
        Ok(report)
    }
}

pub(super) fn or_skip(problem: &str) -> String {
    format!("{problem} (--skip_bad_lines skips and counts such lines)")
}
