//! A soak's log: a line of JSON for each record, on disk before the next interval begins.

use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::history::{Ending, History, Interval, SoakResult, Standing};
use super::link::Health;
use crate::Error;
use crate::context::Context;

/// The links' totals are written about this many to an interval, or sooner if one changes health.
const LINKS_PER_INTERVAL: usize = 16;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Record {
    Soak(Context),
    Interval(Interval),
    Totals(Standing),
    End(Ending),
}

/// A file that `bench report` can judge, however the soak ends.
pub struct Log {
    file: File,
    path: PathBuf,
    healths: Vec<Health>,
    intervals_since_totals: usize,
}

impl Log {
    /// Refuses to replace an earlier log.
    pub fn create(path: &Path) -> Result<Self, Error> {
        let file = File::create_new(path).map_err(|cause| match cause.kind() {
            ErrorKind::AlreadyExists => {
                Error::Invalid(format!("{path:?} exists; give --log a new file"))
            }
            _ => Error::File { action: "create", path: path.into(), cause },
        })?;
        Ok(Self { file, path: path.into(), healths: Vec::new(), intervals_since_totals: 0 })
    }

    pub(super) fn add(
        &mut self,
        interval: &Interval,
        standing: Standing,
        ending: Option<Ending>,
    ) -> Result<(), Error> {
        let mut records = vec![Record::Interval(interval.clone())];
        let healths: Vec<_> = standing.links.iter().map(|link| link.health).collect();
        self.intervals_since_totals += 1;
        let is_due = self.intervals_since_totals * LINKS_PER_INTERVAL >= healths.len();
        if is_due || healths != self.healths || ending.is_some() {
            (self.healths, self.intervals_since_totals) = (healths, 0);
            records.push(Record::Totals(standing));
        }
        records.extend(ending.map(Record::End));
        self.write(&records)
    }

    pub(super) fn write(&mut self, records: &[Record]) -> Result<(), Error> {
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
impl Drop for Log {
    fn drop(&mut self) {
        if self.file.metadata().is_ok_and(|found| found.len() == 0) {
            let _ = std::fs::remove_file(&self.path);
        }
    }
}

/// Takes a log's records in order, and gives what the soak would have said after the last.
#[derive(Default)]
pub struct Replay {
    history: History,
    standing: Standing,
    ending: Option<Ending>,
}

impl Replay {
    pub fn add(&mut self, record: Record) -> Result<(), &'static str> {
        match record {
            Record::Soak(_) => {
                return Err("a second soak begins here; keep each log in a file of its own");
            }
            Record::Interval(interval) => self.history.add(interval),
            Record::Totals(standing) => self.standing = standing,
            Record::End(ending) => self.ending = Some(ending),
        }
        Ok(())
    }

    pub fn conclude(self) -> SoakResult {
        self.history.conclude(self.standing, self.ending.unwrap_or(Ending::Unfinished))
    }
}
