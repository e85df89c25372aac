//! Draws a training job's HTML page: its loss, its test metrics and its recoveries.

use maud::{Markup, html};
use outrigger_chart::{Axis, Mark, Series, chart, document, ys};
use outrigger_text::units;

/// A table shows this many of the latest rows, and a chart this many marks.
const MAX_ROWS: usize = 100;
/// A series of test results is thinned to this many points.
const MAX_POINTS: usize = 1000;

/// What the page shows of a job: the loss, the test results and the recoveries so far.
#[derive(Debug, Default)]
pub struct LearningCurves {
    /// The page's heading, which is the name of the model file.
    pub name: String,
    /// The number of steps in the whole job.
    pub steps: u64,
    /// Steps, each with the mean training loss since the one before.
    pub losses: Vec<(u64, f64)>,
    /// The test results, in the order of the passes.
    pub tests: Vec<PassResult>,
    /// Steps, each with what happened there.
    pub recoveries: Vec<(u64, String)>,
}

/// How the model did on the test data after a pass.
#[derive(Debug)]
pub struct PassResult {
    /// The pass, from 1.
    pub pass: u64,
    /// The last step of the pass.
    pub step: u64,
    /// The test metric that is comparable with the training loss.
    pub loss: Option<f64>,
    /// Every metric that is defined, with its name.
    pub metrics: Vec<(&'static str, f64)>,
}

impl LearningCurves {
    /// Returns the page as a whole HTML file.
    pub fn page(&self) -> String {
        let steps_done = self.losses.last().map_or(0, |&(step, _)| step);
        let last_metrics = self.tests.last().map_or(&[][..], |test| &test.metrics);
        let recoveries = if self.recoveries.len() == 1 { "recovery" } else { "recoveries" };
        let sections = html! {
            section {
                h2 { (self.name) }
                div.tiles {
                    div { strong { (steps_done) } p { "of " (self.steps) " steps" } }
                    @for (name, metric) in last_metrics { div { strong { (metric_text(*metric)) } p { (name) } } }
                    div { strong { (self.recoveries.len()) } p { (recoveries) } }
                }
                div.charts { (self.loss_chart()) @for (name, _) in last_metrics { (self.test_chart(name)) } }
                @if !last_metrics.is_empty() {
                    div.scroll { table.figures {
                        tr { th { "pass" } th { "step" } @for (name, _) in last_metrics { th { (name) } } }
                        @for test in latest_rows(&self.tests) {
                            tr { td { (test.pass) } td { (test.step) } @for (_, metric) in &test.metrics { td { (metric_text(*metric)) } } }
                        }
                    } }
                }
                @if !self.recoveries.is_empty() {
                    h3 { "Recoveries" }
                    table.events {
                        @for (step, cause) in latest_rows(&self.recoveries) {
                            tr.degraded { td { span.dot {} "step " (step) } td { (cause) } }
                        }
                    }
                }
            }
        };
        document("Outrigger training history", sections)
    }

    fn loss_chart(&self) -> Markup {
        let losses = self.losses.iter().map(|&(step, loss)| (step as f64, loss));
        let mut series = vec![
            Series {
                name: "training".into(),
                colour: 0,
                is_dashed: false,
                points: losses.collect(),
            },
            self.test_series(|test| test.loss),
        ];
        series.retain(|series| !series.points.is_empty());
        self.chart("Loss, by step", &series)
    }

    /// Draws the test metric `name` if it is AUC or accuracy. The loss chart shows the losses
    /// already, and the classification error mirrors the accuracy.
    fn test_chart(&self, name: &str) -> Markup {
        let series =
            self.test_series(|test| Some(test.metrics.iter().find(|metric| metric.0 == name)?.1));
        html! {
            @if ["AUC", "accuracy"].contains(&name) && series.points.len() > 1 {
                (self.chart(&format!("Test {name}, by step"), &[series]))
            }
        }
    }

    fn test_series(&self, metric: impl Fn(&PassResult) -> Option<f64>) -> Series {
        let tests = self.tests.iter().step_by(self.tests.len().div_ceil(MAX_POINTS).max(1));
        let points = tests.filter_map(|test| Some((test.step as f64, metric(test)?))).collect();
        Series { name: "test".into(), colour: 3, is_dashed: false, points }
    }

    fn chart(&self, title: &str, series: &[Series]) -> Markup {
        let mark = |(step, cause): &(u64, String)| Mark {
            x: *step as f64,
            class: "degraded",
            text: format!("step {step}: {cause}"),
        };
        let marks: Vec<_> = latest_rows(&self.recoveries).iter().map(mark).collect();
        let steps = Axis::linear([self.steps as f64].into_iter(), 1.0, step_text);
        chart(title, &steps, &Axis::spanning(ys(series), tick_text), series, &marks)
    }
}

fn latest_rows<T>(rows: &[T]) -> &[T] {
    &rows[rows.len().saturating_sub(MAX_ROWS)..]
}

pub(crate) fn metric_text(metric: f64) -> String {
    if metric.abs() < 1e5 { format!("{metric:.4}") } else { format!("{metric:.3e}") }
}

/// Formats a value for an axis, without trailing zeros.
pub(crate) fn tick_text(metric: f64) -> String {
    match metric_text(metric) {
        text if text.contains('e') => text,
        text => text.trim_end_matches('0').trim_end_matches('.').to_owned(),
    }
}

fn step_text(step: f64) -> String {
    if step < 1e6 { step.to_string() } else { units::count(step) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_recovery_is_marked_at_its_step_and_names_stay_text() {
        let page = LearningCurves {
            name: "<b>.toml".into(),
            steps: 10,
            losses: vec![(5, 0.7), (10, 0.2)],
            recoveries: vec![(5, "a pserver restarted".into())],
            ..LearningCurves::default()
        }
        .page();
        // The plot runs from 72 to 494, and from 224 up to 14.
        assert!(
            page.contains(r#"<title>step 5: a pserver restarted</title><line x1="283""#),
            "{page}"
        );
        assert!(page.contains(r#"points="283,14 494,224 ""#), "{page}");
        assert!(page.contains("<strong>1</strong><p>recovery</p>"), "{page}");
        assert!(page.contains("&lt;b&gt;.toml") && !page.contains("<b>"));
    }
}
