//! A soak's log file: one line of JSON for each record, synced to disk before the next interval
//! begins.

use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::health::Health;
use super::history::{EndReason, History, Interval, SoakResult, Totals};
use crate::Error;
use crate::context::RunContext;
use crate::settings::LOG;

/// Limits the log's growth: the totals of all links are written once in every `links /
/// LINKS_PER_INTERVAL` intervals, or sooner if a link's health changes.
const LINKS_PER_INTERVAL: usize = 16;

/// One line of a soak's log.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LogRecord {
    /// The first line, which describes the run.
    Soak(RunContext),
    Interval(Interval),
    Totals(Totals),
    End(EndReason),
}

/// The writer of a soak's log file, from which `bench report` can judge the soak even after a kill.
pub struct SoakLog {
    file: File,
    path: PathBuf,
    /// Each link's health in the last totals that were written.
    healths: Vec<Health>,
    intervals_since_totals: usize,
}

impl SoakLog {
    /// Creates the file. Fails if the file exists, so that an earlier log is never replaced.
    pub fn create(path: &Path) -> Result<Self, Error> {
        let file = File::create_new(path).map_err(|cause| match cause.kind() {
            ErrorKind::AlreadyExists => {
                Error::Invalid(format!("{path:?} exists; give {LOG} a new file"))
            }
            _ => Error::File { action: "create", path: path.into(), cause },
        })?;
        Ok(Self { file, path: path.into(), healths: Vec::new(), intervals_since_totals: 0 })
    }

    pub(super) fn add(
        &mut self,
        interval: &Interval,
        totals: Totals,
        ending: Option<EndReason>,
    ) -> Result<(), Error> {
        let mut records = vec![LogRecord::Interval(interval.clone())];
        let healths: Vec<_> = totals.links.iter().map(|link| link.health).collect();
        self.intervals_since_totals += 1;
        let is_due = self.intervals_since_totals * LINKS_PER_INTERVAL >= healths.len();
        if is_due || healths != self.healths || ending.is_some() {
            self.healths = healths;
            self.intervals_since_totals = 0;
            records.push(LogRecord::Totals(totals));
        }
        if let Some(ending) = ending {
            records.push(LogRecord::End(ending));
        }
        self.write(&records)
    }

    pub(super) fn write(&mut self, records: &[LogRecord]) -> Result<(), Error> {
        let mut write = || -> io::Result<()> {
            let mut lines = Vec::new();
            for record in records {
                serde_json::to_writer(&mut lines, record)?;
                lines.push(b'\n');
            }
            self.file.write_all(&lines)?;
            self.file.sync_data()
        };
        write().map_err(|cause| Error::File { action: "write", path: self.path.clone(), cause })
    }
}

/// A soak that never began leaves no log, so the same command can be run again.
impl Drop for SoakLog {
    fn drop(&mut self) {
        if self.file.metadata().is_ok_and(|found| found.len() == 0) {
            let _ = std::fs::remove_file(&self.path);
        }
    }
}

/// Rebuilds a soak's result from the records of its log, which are added in order.
#[derive(Default)]
pub struct LogReplay {
    history: History,
    totals: Totals,
    ending: Option<EndReason>,
}

impl LogReplay {
    pub fn add(&mut self, record: LogRecord) -> Result<(), &'static str> {
        match record {
            LogRecord::Soak(_) => {
                return Err("a second soak begins here; keep each log in a file of its own");
            }
            LogRecord::Interval(interval) => self.history.add(interval),
            LogRecord::Totals(totals) => self.totals = totals,
            LogRecord::End(ending) => self.ending = Some(ending),
        }
        Ok(())
    }

    pub fn conclude(self) -> SoakResult {
        self.history.conclude(self.totals, self.ending.unwrap_or(EndReason::Unfinished))
    }
}
