//! Rank 0's record of the job: a file with a line for each event, and a page drawn from it.
//!
//! Both outlive a restart, and forget the steps that the restart will take again. A failure to
//! write them is only a warning, so that it cannot end the job.

mod page;

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use crate::event::{Progress, Recovery, TrainingEvent};
use crate::metrics::Metrics;
use crate::options::Options;
use page::{LearningCurves, PassResult};
pub(crate) use page::{metric_text, tick_text};

const FILE_NAME: &str = "history.jsonl";
/// The training loss is recorded about this many times, however long the job is.
const LOSS_POINTS: u64 = 400;
/// The shortest time between two drawings of the page.
const REDRAW_INTERVAL: Duration = Duration::from_secs(5);

/// One line of `history.jsonl`.
#[derive(Serialize, Deserialize)]
struct HistoryEntry {
    time: String,
    step: u64,
    #[serde(flatten)]
    kind: EntryKind,
}

/// What a [`HistoryEntry`] records.
#[derive(Serialize, Deserialize)]
#[serde(tag = "event", rename_all = "snake_case")]
enum EntryKind {
    Training {
        pass: u64,
        loss: f64,
    },
    Test {
        pass: u64,
        #[serde(flatten)]
        metrics: Metrics,
    },
    Recovery {
        cause: Recovery,
    },
}

/// Records a job's events in `history.jsonl`, and draws its learning curves in `history.html`.
pub struct History {
    folder: PathBuf,
    /// The name of the model file, for the page's heading.
    name: String,
    /// The number of steps in the whole job.
    steps: u64,
    entries: Vec<HistoryEntry>,
    /// `history.jsonl`, open for appending. `None` means that the file must be written anew.
    file: Option<File>,
    /// The number of samples since the last training entry.
    pending_samples: u64,
    /// The sum of the losses of those samples.
    pending_loss: f64,
    last_saved: Instant,
    /// Whether a failure to write has been logged. Only the first failure is.
    has_warned: bool,
}

impl History {
    /// The name of the page, in the save directory.
    pub const PAGE_NAME: &str = "history.html";

    /// Whether `path` is the page of some job's history.
    pub fn is_page(path: &Path) -> bool {
        let path = path.canonicalize().unwrap_or_else(|_| path.to_owned());
        path.ends_with(Self::PAGE_NAME) && path.with_file_name(FILE_NAME).exists()
    }

    /// Reads the entries that an earlier run left, for a job of `steps` steps. Writes nothing.
    pub fn new(options: &Options, steps: u64) -> Self {
        let path = options.save_dir.join(FILE_NAME);
        let (mut entries, mut damaged_lines) = (Vec::new(), 0);
        for line in fs::read(&path).unwrap_or_default().split_inclusive(|&byte| byte == b'\n') {
            match serde_json::from_slice::<HistoryEntry>(line) {
                Ok(entry) => entries.push(entry),
                Err(_) => damaged_lines += 1,
            }
        }
        if damaged_lines > 0 {
            tracing::warn!("{path:?} has {damaged_lines} damaged line(s); leaving them out");
        }
        Self {
            folder: options.save_dir.clone(),
            name: options.model.file_name().unwrap_or_default().display().to_string(),
            steps,
            entries,
            file: None,
            pending_samples: 0,
            pending_loss: 0.0,
            last_saved: Instant::now(),
            has_warned: false,
        }
    }

    /// Adds what `event` reports, and now and then draws the page again.
    pub fn record(&mut self, event: TrainingEvent) {
        match event {
            TrainingEvent::Began => {
                self.entries.clear();
                self.save();
            }
            TrainingEvent::Step(Progress { pass, step, samples, loss, .. }) => {
                self.pending_samples += samples;
                self.pending_loss += loss;
                let period = self.steps.div_ceil(LOSS_POINTS);
                // Record more often at the start, so that a job that diverges at once has points
                // too.
                let is_early = step < period && step.is_power_of_two();
                if is_early || step.is_multiple_of(period) || step == self.steps {
                    let loss = self.pending_loss / self.pending_samples as f64;
                    self.clear_pending();
                    self.add(step, EntryKind::Training { pass, loss });
                }
            }
            TrainingEvent::Tested { pass, step, metrics } => {
                self.forget_test(pass);
                self.add(step, EntryKind::Test { pass, metrics });
            }
            TrainingEvent::Recovered { step, cause } => {
                if matches!(cause, Recovery::TrainerRestarted | Recovery::StartedOver) {
                    self.forget_after(step);
                }
                self.add(step, EntryKind::Recovery { cause });
            }
        }
    }

    /// Drops the entries of the steps after `step`, which will be taken again. A test that follows
    /// `step` stays, since it is repeated only if the checkpoint was written before it.
    fn forget_after(&mut self, step: u64) {
        self.entries
            .retain(|entry| entry.step <= step || matches!(entry.kind, EntryKind::Recovery { .. }));
        self.file = None;
        self.clear_pending();
    }

    /// Drops the test of a pass that a restarted job has tested again.
    fn forget_test(&mut self, repeated: u64) {
        let is_repeated = |entry: &HistoryEntry| matches!(entry.kind, EntryKind::Test { pass, .. } if pass == repeated);
        if let Some(index) = self.entries.iter().position(is_repeated) {
            self.entries.remove(index);
            self.file = None;
        }
    }

    fn clear_pending(&mut self) {
        self.pending_samples = 0;
        self.pending_loss = 0.0;
    }

    /// Appends an entry to the history and to its file.
    fn add(&mut self, step: u64, kind: EntryKind) {
        let entry = HistoryEntry { time: format!("{:.6}", jiff::Timestamp::now()), step, kind };
        let line = entry.line();
        self.entries.push(entry);
        let is_appended =
            self.file.as_mut().is_some_and(|file| file.write_all(line.as_bytes()).is_ok());
        if !is_appended {
            self.file = None;
        }
        // After a warning, try the disk only now and then, and not at every entry.
        let must_rewrite = !is_appended && !self.has_warned;
        if must_rewrite || self.last_saved.elapsed() >= REDRAW_INTERVAL {
            self.save();
        }
    }

    /// Calls [`Self::write_files`], and warns of its first failure.
    fn save(&mut self) {
        self.last_saved = Instant::now();
        if let Err(cause) = self.write_files()
            && !self.has_warned
        {
            self.has_warned = true;
            tracing::warn!("cannot write the job's history in {:?}: {cause}", self.folder);
        }
    }

    /// Draws the page, and writes `history.jsonl` anew unless it holds exactly the entries.
    fn write_files(&mut self) -> io::Result<()> {
        let lines: String = self.entries.iter().map(HistoryEntry::line).collect();
        let path = self.folder.join(FILE_NAME);
        if self.file.is_some() && !fs::read(&path).is_ok_and(|found| found == lines.as_bytes()) {
            tracing::warn!("{path:?} is gone or damaged; writing it again");
            self.file = None;
        }
        if self.file.is_none() {
            self.file = Some(self.replace(FILE_NAME, &lines)?);
        }
        self.replace(Self::PAGE_NAME, &self.curves().page())?;
        Ok(())
    }

    /// Replaces the file `name` atomically: a reader sees the old file or the new one.
    fn replace(&self, name: &str, text: &str) -> io::Result<File> {
        let draft = self.folder.join(format!(".{name}.draft"));
        let written = File::create(&draft).and_then(|mut file| {
            file.write_all(text.as_bytes())?;
            fs::rename(&draft, self.folder.join(name))?;
            Ok(file)
        });
        if written.is_err() {
            let _ = fs::remove_file(&draft);
        }
        written
    }

    fn curves(&self) -> LearningCurves {
        let mut curves = LearningCurves {
            name: self.name.clone(),
            steps: self.steps,
            ..LearningCurves::default()
        };
        for &HistoryEntry { step, ref kind, .. } in &self.entries {
            match *kind {
                EntryKind::Training { loss, .. } => curves.losses.push((step, loss)),
                EntryKind::Test { pass, metrics } => {
                    let loss = metrics.log_loss.or(metrics.mean_squared_error);
                    curves.tests.push(PassResult {
                        pass,
                        step,
                        loss,
                        metrics: metrics.named().collect(),
                    });
                }
                EntryKind::Recovery { cause } => curves.recoveries.push((step, cause.to_string())),
            }
        }
        curves
    }
}

impl Drop for History {
    fn drop(&mut self) {
        // A run that was refused leaves the earlier history alone.
        if self.file.is_some() || self.has_warned {
            self.save();
        }
    }
}

impl HistoryEntry {
    fn line(&self) -> String {
        serde_json::to_string(self).expect("entries have only names for keys") + "\n"
    }
}
