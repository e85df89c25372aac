//! Lays an evaluation out as tables of text, which the terminal and the page both show.

use std::cmp::Reverse;

use outrigger_text::units::plural;

use super::Evaluation;
use super::figures::{Figures, Task};
use super::slices::{Slice, Slices};
use crate::history::metric_text;
use crate::model::Loss;

/// Of a column with more values than this, a table shows those with the most records.
const MAX_ROWS: usize = 100;

/// A table of figures for people. Its cells may hold a file's text, which is not escaped.
pub struct FigureTable {
    /// The first row has the headings, and the first column the name of each row.
    pub rows: Vec<Vec<String>>,
    /// Sentences that go below the table.
    pub notes: Vec<String>,
}

impl Evaluation {
    /// The figures of all the data, and then a table for each column of values.
    pub fn tables(&self) -> Vec<FigureTable> {
        let slices = self.by.iter().map(|slices| self.slice_table(slices));
        [self.overall_table()].into_iter().chain(slices).collect()
    }

    fn overall_table(&self) -> FigureTable {
        let (mut figures, mut notes) = (named(&self.task, &self.figures), Vec::new());
        if self.calibration_error.is_some() {
            figures.push(("calibration error".to_owned(), self.calibration_error));
        }
        for groups in &self.group_auc {
            let name = format!("AUC by {}", groups.column);
            notes.push(format!(
                "{name} is over the {} of {} that have both classes, with {}.",
                groups.groups_with_both_classes,
                plural(groups.groups, "group"),
                plural(groups.samples, "sample")
            ));
            figures.push((name, groups.auc));
        }
        if let [_, positive] = &self.classes[..] {
            notes.push(format!("The positive class is {positive:?}."));
        }
        if let Some(items) = self.items {
            notes.push(format!("Recall is among {}.", plural(items as u64, "item")));
        }
        if self.task.loss == Loss::InBatch {
            notes.push("Log loss and accuracy are among the items of a batch.".to_owned());
        }
        let mut rows = vec![
            vec!["figure".to_owned(), "value".to_owned()],
            vec!["samples".to_owned(), self.figures.metrics.samples.to_string()],
        ];
        rows.extend(figures.into_iter().map(|(name, figure)| vec![name, figure_text(figure)]));
        FigureTable { rows, notes }
    }

    fn slice_table(&self, Slices { column, values }: &Slices) -> FigureTable {
        let mut shown: Vec<usize> = (0..values.len()).collect();
        shown.sort_by_key(|&index| Reverse(values[index].figures.metrics.samples));
        shown.truncate(MAX_ROWS);
        shown.sort_unstable();
        let names = named(&self.task, &self.figures).into_iter().map(|(name, _)| name);
        let headings = [column.clone(), "samples".to_owned()].into_iter().chain(names).collect();
        let row = |Slice { value, figures }: &Slice| {
            let value = value.as_deref().unwrap_or("(missing)").to_owned();
            let cells =
                named(&self.task, figures).into_iter().map(|(_, figure)| figure_text(figure));
            [value, figures.metrics.samples.to_string()].into_iter().chain(cells).collect()
        };
        let note = (values.len() > MAX_ROWS).then(|| {
            let count = values.len();
            format!("These are the {MAX_ROWS} most frequent of {count} values. The JSON has all.")
        });
        let rows = shown.into_iter().map(|index| row(&values[index]));
        FigureTable {
            rows: [headings].into_iter().chain(rows).collect(),
            notes: note.into_iter().collect(),
        }
    }
}

/// The figures that apply to the task, each with the name that users see.
fn named(task: &Task, figures: &Figures) -> Vec<(String, Option<f64>)> {
    let (is_binary, is_regression) = (task.classes == 2, task.is_regression());
    let all = [
        ("AUC", figures.metrics.auc, is_binary),
        ("average precision", figures.average_precision, is_binary),
        ("log loss", figures.metrics.log_loss, !is_regression),
        ("normalized entropy", figures.normalized_entropy, task.classes > 0),
        ("accuracy", figures.metrics.accuracy, !is_regression),
        ("mean squared error", figures.metrics.mean_squared_error, is_regression),
        ("mean absolute error", figures.mean_absolute_error, is_regression),
        ("R²", figures.r_squared, is_regression),
        ("mean prediction", figures.mean_prediction, is_binary || is_regression),
        ("mean label", figures.mean_label, is_binary || is_regression),
        ("calibration", figures.calibration, is_binary),
    ];
    let applicable = all
        .into_iter()
        .filter(|&(_, _, applies)| applies)
        .map(|(name, figure, _)| (name.to_owned(), figure));
    let recalls =
        figures.recall_at.iter().map(|(cutoff, recall)| (format!("recall at {cutoff}"), *recall));
    applicable.chain(recalls).collect()
}

/// Formats a figure. One as small as a rare click's probability keeps three digits.
fn figure_text(figure: Option<f64>) -> String {
    match figure {
        None => "-".to_owned(),
        Some(figure) if figure != 0.0 && figure.abs() < 0.001 => format!("{figure:.2e}"),
        Some(figure) => metric_text(figure),
    }
}
