//! Shows how far training has come: a bar on a terminal, and log lines anywhere else.

use std::num::NonZeroU64;
use std::time::Instant;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use outrigger_trainer::{Metrics, Progress};

use crate::logging;

const TEMPLATE: &str = "{wide_bar:.green/dim} step {pos}/{len}  {msg}  {eta} left";
/// A first mean loss above this suggests an unscaled label, since no classifier starts so high.
const HIGH_LOSS: f64 = 100.0;

/// Reports this trainer's step, loss and speed, every `period` steps.
pub struct ProgressMeter {
    bar: ProgressBar,
    steps: u64,
    period: NonZeroU64,
    /// `None` until the first step.
    interval: Option<ReportInterval>,
}

/// The samples and the summed loss since the last report.
struct ReportInterval {
    since: Instant,
    samples: u64,
    loss: f64,
}

impl ProgressMeter {
    pub fn new(steps: u64, period: NonZeroU64) -> Self {
        let style = ProgressStyle::with_template(TEMPLATE)
            .expect("the template is valid")
            .progress_chars("━╸─");
        let bar = ProgressBar::new(steps).with_style(style).with_finish(ProgressFinish::AndClear);
        Self { bar: logging::show_progress(bar), steps, period, interval: None }
    }

    pub fn record(&mut self, Progress { pass, step, samples, loss, .. }: Progress) {
        self.bar.set_position(step);
        // The clock starts after the first step, which may have waited long for other processes.
        let Some(interval) = &mut self.interval else {
            self.bar.reset_eta();
            self.interval = Some(ReportInterval::new());
            if loss > HIGH_LOSS * samples as f64 {
                tracing::warn!(
                    "the loss starts at {:.3e}, far from what rates suit; if the label is a number, \
                     scale it to about 1, since only inputs are scaled for you",
                    loss / samples as f64
                );
            }
            self.report(pass, step, loss / samples as f64, None);
            return;
        };
        interval.samples += samples;
        interval.loss += loss;
        if step % self.period == 0 || step == self.steps {
            let ReportInterval { since, samples, loss } =
                std::mem::replace(interval, ReportInterval::new());
            let speed = samples as f64 / since.elapsed().as_secs_f64();
            self.report(pass, step, loss / samples as f64, Some((speed * 10.0).round() / 10.0));
        }
    }

    /// Logs a line, or updates the bar. The loss and the speed are this trainer's, not the job's.
    fn report(&self, pass: u64, step: u64, loss: f64, samples_per_second: Option<f64>) {
        if self.bar.is_hidden() {
            let loss = (loss * 1e4).round() / 1e4;
            tracing::info!(step, steps = self.steps, pass, loss, samples_per_second, "training");
        } else {
            self.bar.set_message(format!("pass {pass}  loss {loss:.4}"));
        }
    }
}

impl ReportInterval {
    fn new() -> Self {
        Self { since: Instant::now(), samples: 0, loss: 0.0 }
    }
}

/// Lists the metrics that are defined, as in `AUC 0.7512, log loss 0.4410`.
pub fn figures(metrics: &Metrics) -> String {
    let figures = metrics.named().map(|(name, figure)| format!("{name} {figure:.4}"));
    figures.collect::<Vec<_>>().join(", ")
}
