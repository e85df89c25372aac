//! Scans the files: opens each source with the reader for its format, and refuses or skips the bad
//! lines.

use super::cache::DataSize;
use super::context::{ReadContext, format_mismatch_message};
use super::files::{Files, Source};
use super::generated::GeneratedReader;
use super::libsvm;
use super::listing::SourceKind;
use super::pictures::folder::FolderReader;
use super::pictures::idx::IdxReader;
use super::record::{ReadOutcome, Record, RecordReader};
use super::schema::{Format, Role};
use super::table::TableFile;
use crate::error::{Location, OneLine, Result};
use crate::option_names::{SKIP_BAD_LINES, WEIGHT};

/// After this many, bad lines are logged only when their count reaches a power of two.
const BAD_LINES_LOGGED: u64 = 10;
/// Only this many files get a log line of their own.
const FILES_LOGGED: usize = 20;

/// The counts and log lines of one scan. The lines are logged only if the scan turns out to be the
/// last, so that none appears twice.
#[derive(Default)]
pub(super) struct ScanReport {
    pub size: DataSize,
    notes: Vec<String>,
    warnings: Vec<String>,
}

impl ScanReport {
    pub fn log(&self) {
        for note in &self.notes {
            tracing::info!("{note}");
        }
        for warning in &self.warnings {
            tracing::warn!("{warning}");
        }
    }

    /// Counts a skipped bad line, and notes a warning for some of them.
    fn skip(&mut self, location: Location, problem: &str) {
        self.size.skipped += 1;
        let number = self.size.skipped;
        if number <= BAD_LINES_LOGGED || number.is_power_of_two() {
            self.warnings.push(format!(
                "skipping bad line number {number}, {location}: {}",
                OneLine(problem)
            ));
        }
    }

    /// Notes how many records a file had, and whether rows of titles were left out.
    fn note_file(&mut self, source: &Source, reader: &dyn RecordReader, records: u64) {
        if let Some(location) = reader.header_below_title() {
            self.notes.push(format!(
                "{location}: this is the header; the rows above it are left out as a title"
            ));
        }
        self.notes.push(format!("read {records} records from {}", Location::file(&source.path)));
    }
}

impl<'a> ReadContext<'a> {
    /// Opens a source with the reader for its format.
    pub fn open(&self, source: &Source) -> Result<Box<dyn RecordReader + 'a>> {
        let path = &source.path;
        let has_columns =
            self.schema.format == Format::Table && !matches!(source.kind, SourceKind::Generated(_));
        if let (Some(kept), false) = (self.kept.first(), has_columns) {
            return Err(Location::file(path)
                .refuse(format!("this data has no columns; leave out {}", kept.option)));
        }
        Ok(match (&source.kind, self.schema.format) {
            (SourceKind::Text | SourceKind::Parquet, Format::Table) => {
                TableFile::open(source, self.spec)?.reader(path, self)?
            }
            (SourceKind::Text, Format::LibSvm) => Box::new(libsvm::open(path, self)?),
            (SourceKind::Pictures, Format::Pictures) => {
                Box::new(FolderReader::open(path, source.cutoff, self)?)
            }
            (SourceKind::IdxImages { labels }, Format::Pictures) => {
                Box::new(IdxReader::open(path, labels.as_deref(), self)?)
            }
            (SourceKind::Generated(recipe), Format::Table | Format::Pictures) => {
                Box::new(GeneratedReader::open(path, recipe, self)?)
            }
            (_, format) => return Err(Location::file(path).refuse(format_mismatch_message(format))),
        })
    }

    /// Calls `visit` for the first `limit` records, each with its number from 0. An inner error
    /// from `visit` makes the record a bad line, and an outer error ends the scan.
    pub fn scan(
        &self,
        files: &Files,
        skips_bad_lines: bool,
        limit: u64,
        mut visit: impl FnMut(u64, &Record, &dyn RecordReader) -> Result<Result<(), String>>,
    ) -> Result<ScanReport> {
        let (mut record, mut report) = (Record::default(), ScanReport::default());
        for (index, source) in files.sources.iter().enumerate() {
            if let Some(profile) = self.profile {
                profile.borrow_mut().start_file();
            }
            let (mut reader, records_before) = (self.open(source)?, report.size.records);
            loop {
                if report.size.records == limit {
                    return Ok(report);
                }
                record.clear();
                let verdict = match reader.read(&mut record)? {
                    ReadOutcome::Record => visit(report.size.records, &record, &*reader)?,
                    ReadOutcome::Bad(problem) => Err(problem),
                    ReadOutcome::End => break,
                };
                match verdict {
                    Ok(()) => {
                        report.size.records += 1;
                        report.size.keys += record.keys.len() as u64;
                    }
                    Err(problem) if skips_bad_lines => report.skip(reader.location(), &problem),
                    Err(problem) => {
                        return Err(reader.location().refuse(with_skip_advice(&problem)));
                    }
                }
            }
            if index < FILES_LOGGED {
                report.note_file(source, &*reader, report.size.records - records_before);
            }
        }
        let DataSize { records, skipped, .. } = report.size;
        if files.sources.len() > FILES_LOGGED {
            report
                .notes
                .push(format!("read {records} records from {} files in all", files.sources.len()));
        }
        match (records, skipped) {
            (0, 0) if self.drops_zero_weights && self.schema.count(Role::Weight) > 0 => {
                return Err(files
                    .location()
                    .refuse(format!("no record has a weight above 0; check {WEIGHT}")));
            }
            (0, 0) => return Err(files.no_records()),
            (0, _) => {
                return Err(files
                    .location()
                    .refuse(format!("every line is bad; leave out {SKIP_BAD_LINES} to see why")));
            }
            (_, 0) => {}
            _ => report.warnings.push(format!("skipped {skipped} bad line(s), and kept {records}")),
        }
        Ok(report)
    }
}

pub(super) fn with_skip_advice(problem: &str) -> String {
    format!("{problem} ({SKIP_BAD_LINES} skips and counts such lines)")
}
