//! Rank 0's record of the job: a file with a line for each event, and a page drawn from it.
//!
//! Both outlive a restart, and forget the steps that it will take again. Neither is worth a job, so
//! a failure to write them is only a warning.

mod page;

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Write};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use crate::event::{Event, Progress, Recovery};
use crate::metrics::Metrics;
use crate::options::Options;
use page::{LearningCurves, PassResult};

const FILE_NAME: &str = "history.jsonl";
/// The loss is recorded at most so often, however long the job is.
const POINTS: u64 = 400;
const LEAST_PAUSE: Duration = Duration::from_secs(5);

#[derive(Serialize, Deserialize)]
struct Entry {
    time: String,
    step: u64,
    #[serde(flatten)]
    kind: Kind,
}

#[derive(Serialize, Deserialize)]
#[serde(tag = "event", rename_all = "snake_case")]
enum Kind {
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
    name: String,
    steps: u64,
    entries: Vec<Entry>,
    /// Open for appending, unless the last write failed.
    file: Option<File>,
    /// The samples since the last entry, and the sum of their losses.
    tally: (u64, f64),
    drawn: Instant,
    has_warned: bool,
}

impl History {
    /// The name of the page, in the save directory.
    pub const PAGE_NAME: &str = "history.html";

    /// Reads the entries that an earlier run left, for a job of `steps` steps. Writes nothing.
    pub fn new(options: &Options, steps: u64) -> Self {
        let lines =
            File::open(options.save_dir.join(FILE_NAME)).map(BufReader::new).map(BufRead::lines);
        // A killed trainer may have left half a line.
        let entries = lines
            .into_iter()
            .flatten()
            .map_while(Result::ok)
            .flat_map(|line| serde_json::from_str(&line));
        Self {
            folder: options.save_dir.clone(),
            name: options.model.file_name().unwrap_or_default().display().to_string(),
            steps,
            entries: entries.collect(),
            file: None,
            tally: (0, 0.0),
            drawn: Instant::now(),
            has_warned: false,
        }
    }

    /// Adds what `event` reports, and now and then draws the page again.
    pub fn record(&mut self, event: Event) {
        match event {
            Event::Began => {
                self.entries.clear();
                self.save();
            }
            Event::Step(Progress { pass, step, samples, loss, .. }) => {
                self.tally = (self.tally.0 + samples, self.tally.1 + loss);
                let period = self.steps.div_ceil(POINTS);
                // A job that diverges at once has points too.
                let is_early = step < period && step.is_power_of_two();
                if is_early || step.is_multiple_of(period) || step == self.steps {
                    let (samples, loss) = std::mem::take(&mut self.tally);
                    self.add(step, Kind::Training { pass, loss: loss / samples as f64 });
                }
            }
            Event::Tested { pass, step, metrics } => self.add(step, Kind::Test { pass, metrics }),
            Event::Recovered { step, cause } => {
                if matches!(cause, Recovery::TrainerRestarted | Recovery::StartedOver) {
                    self.forget_after(step);
                }
                self.add(step, Kind::Recovery { cause });
            }
        }
    }

    /// The test that follows `step` is taken again too.
    fn forget_after(&mut self, step: u64) {
        self.entries.retain(|entry| match entry.kind {
            Kind::Training { .. } => entry.step <= step,
            Kind::Test { .. } => entry.step < step,
            Kind::Recovery { .. } => true,
        });
        (self.file, self.tally) = (None, (0, 0.0));
    }

    fn add(&mut self, step: u64, kind: Kind) {
        let entry = Entry { time: format!("{:.6}", jiff::Timestamp::now()), step, kind };
        let line = entry.line();
        self.entries.push(entry);
        let is_appended =
            self.file.as_mut().is_some_and(|file| file.write_all(line.as_bytes()).is_ok());
        if !is_appended {
            self.file = None;
        }
        // While the disk refuses, it is not asked at every entry.
        if self.drawn.elapsed() >= LEAST_PAUSE || !(is_appended || self.has_warned) {
            self.save();
        }
    }

    /// Draws the page, and writes the file anew if it lacks anything.
    fn save(&mut self) {
        self.drawn = Instant::now();
        let saved = self.file.take().map_or_else(
            || self.replace(FILE_NAME, &self.entries.iter().map(Entry::line).collect::<String>()),
            Ok,
        );
        let drawn = saved.and_then(|file| {
            self.file = Some(file);
            self.replace(Self::PAGE_NAME, &self.learning().page())
        });
        if let Err(cause) = drawn
            && !std::mem::replace(&mut self.has_warned, true)
        {
            tracing::warn!("cannot write the job's history in {:?}: {cause}", self.folder);
        }
    }

    /// A reader sees the old file or the new one.
    fn replace(&self, name: &str, text: &str) -> io::Result<File> {
        let draft = self.folder.join(format!(".{name}.draft"));
        let written = File::create(&draft).and_then(|mut file| {
            file.write_all(text.as_bytes())?;
            fs::rename(&draft, self.folder.join(name)).map(|()| file)
        });
        written.inspect_err(|_| drop(fs::remove_file(&draft)))
    }

    fn learning(&self) -> LearningCurves {
        let mut learning = LearningCurves {
            name: self.name.clone(),
            steps: self.steps,
            ..LearningCurves::default()
        };
        for &Entry { step, ref kind, .. } in &self.entries {
            match *kind {
                Kind::Training { loss, .. } => learning.losses.push((step, loss)),
                Kind::Test { pass, metrics } => {
                    let loss = metrics.log_loss.or(metrics.mean_squared_error);
                    learning.tests.push(PassResult {
                        pass,
                        step,
                        loss,
                        figures: metrics.named().collect(),
                    });
                }
                Kind::Recovery { cause } => learning.recoveries.push((step, cause.to_string())),
            }
        }
        learning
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

impl Entry {
    fn line(&self) -> String {
        serde_json::to_string(self).expect("entries have only names for keys") + "\n"
    }
}
