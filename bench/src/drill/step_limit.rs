//! How ranks agree on their last step, when nobody knows it at the start.
//!
//! A file says how many steps the ranks may take. That limit only rises, and the ranks wait at it. So
//! when the limit is declared to be the job's end, no rank has passed it, even after restarts.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{fs, thread};

/// The limit is one to two times this many steps ahead.
const LEAD_STEPS: u64 = 32;
const POLL_PERIOD: Duration = Duration::from_millis(1);
/// Follows the number in the file once the limit is final.
const END_SUFFIX: &str = " end";

/// The limit in the file, as its one writer or one of its readers last knew it.
pub struct StepLimit {
    path: PathBuf,
    steps: u64,
    /// Whether the limit is final, so that the job ends there.
    is_end: bool,
}

impl StepLimit {
    /// The file of the run that has this folder.
    pub fn file_in(folder: &Path) -> PathBuf {
        folder.join("step-limit")
    }

    /// A limit of zero steps. The file at `path` is not touched yet.
    pub fn new(path: PathBuf) -> Self {
        Self { path, steps: 0, is_end: false }
    }

    /// For the writer: keeps the limit ahead of a rank that has taken `steps`, unless it is final.
    pub fn keep_ahead_of(&mut self, steps: u64) -> io::Result<()> {
        if self.is_end || steps.saturating_add(LEAD_STEPS) <= self.steps {
            return Ok(());
        }
        self.steps = steps.saturating_add(2 * LEAD_STEPS);
        self.write()
    }

    /// For the writer: ends the job after `steps`, or at the present limit if that is further.
    pub fn end_at(&mut self, steps: u64) -> io::Result<()> {
        if self.is_end {
            return Ok(());
        }
        (self.steps, self.is_end) = (self.steps.max(steps), true);
        self.write()
    }

    /// For a rank: waits until it is known whether `step`, counted from 0, is part of the job.
    pub fn includes(&mut self, step: u64, timeout: Duration) -> io::Result<bool> {
        let start = Instant::now();
        while step >= self.steps && !self.is_end {
            if start.elapsed() > timeout {
                return Err(ErrorKind::TimedOut.into());
            }
            let known = self.steps;
            self.read()?;
            if self.steps == known {
                thread::sleep(POLL_PERIOD);
            }
        }
        Ok(step < self.steps)
    }

    fn write(&self) -> io::Result<()> {
        let draft = self.path.with_extension("part");
        fs::write(&draft, format!("{}{}", self.steps, if self.is_end { END_SUFFIX } else { "" }))?;
        fs::rename(draft, &self.path)
    }

    fn read(&mut self) -> io::Result<()> {
        let text = fs::read_to_string(&self.path)?;
        self.steps = text.trim_end_matches(END_SUFFIX).parse().map_err(io::Error::other)?;
        self.is_end = text.ends_with(END_SUFFIX);
        Ok(())
    }
}
