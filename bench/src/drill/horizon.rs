//! How ranks agree on their last step, when nobody knows it at the start.
//!
//! A file says how far they may go. It only moves ahead, and they wait at it, so when it is
//! declared the end no rank has passed it, however often any was restarted.

use std::io::{self, ErrorKind};
use std::path::PathBuf;
use std::time::{Duration, Instant};
use std::{fs, thread};

/// The horizon is one to two times this many steps ahead.
const LEAD: u64 = 32;
const POLL_PERIOD: Duration = Duration::from_millis(1);
const END: &str = " end";

/// The file, as its one writer or one of its readers last knew it.
pub struct Horizon {
    path: PathBuf,
    steps: u64,
    is_end: bool,
}

impl Horizon {
    /// Touches no file yet.
    pub fn new(path: PathBuf) -> Self {
        Self { path, steps: 0, is_end: false }
    }

    /// For the writer: keeps it ahead of a rank that has taken `steps`, unless it is the end.
    pub fn keep_ahead_of(&mut self, steps: u64) -> io::Result<()> {
        if self.is_end || steps.saturating_add(LEAD) <= self.steps {
            return Ok(());
        }
        self.steps = steps.saturating_add(2 * LEAD);
        self.write()
    }

    /// For the writer: ends the job after `steps`, or where the horizon is if that is further.
    pub fn end_at(&mut self, steps: u64) -> io::Result<()> {
        if self.is_end {
            return Ok(());
        }
        (self.steps, self.is_end) = (self.steps.max(steps), true);
        self.write()
    }

    /// For a rank: waits until it is known whether `step`, counted from 0, is part of the job.
    pub fn includes(&mut self, step: u64, patience: Duration) -> io::Result<bool> {
        let start = Instant::now();
        while step >= self.steps && !self.is_end {
            if start.elapsed() > patience {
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
        fs::write(&draft, format!("{}{}", self.steps, if self.is_end { END } else { "" }))?;
        fs::rename(draft, &self.path)
    }

    fn read(&mut self) -> io::Result<()> {
        let text = fs::read_to_string(&self.path)?;
        self.steps = text.trim_end_matches(END).parse().map_err(io::Error::other)?;
        self.is_end = text.ends_with(END);
        Ok(())
    }
}
