//! Draws an evaluation's HTML page: its figures, and its ROC and calibration curves.

use maud::{Markup, html};
use outrigger_chart::{Axis, Series, chart, document};

use super::{Evaluation, FigureTable};
use crate::history::tick_text;

impl Evaluation {
    /// Returns a whole HTML file. `subject` names the model and the data.
    pub fn page(&self, subject: &str) -> String {
        let tables = self.tables();
        let (overall, by_value) = tables.split_first().expect("the first table is of all the data");
        let sections = html! {
            section {
                h2 { (subject) }
                div.tiles { @for row in &overall.rows[1..] { div { strong { (row[1]) } p { (row[0]) } } } }
                div.charts { (self.roc_chart()) (self.calibration_chart()) }
                (notes(overall))
            }
            @for table in by_value {
                section {
                    h2 { "By " (table.rows[0][0]) }
                    div.scroll { table.figures {
                        tr { @for heading in &table.rows[0] { th { (heading) } } }
                        @for row in &table.rows[1..] { tr { @for cell in row { td { (cell) } } } }
                    } }
                    (notes(table))
                }
            }
            @if !self.unseen.is_empty() {
                section {
                    h2 { "Values unseen in training" }
                    div.scroll { table.figures {
                        tr { th { "column" } th { "values" } th { "unseen" } th { "share" } }
                        @for counts in &self.unseen { tr {
                            td { (counts.column) } td { (counts.values) } td { (counts.unseen) }
                            td { (percentage(counts.share())) }
                        } }
                    } }
                }
            }
        };
        document("Outrigger evaluation", sections)
    }

    fn roc_chart(&self) -> Markup {
        let points = self
            .roc_curve
            .iter()
            .map(|point| (point.false_positive_rate, point.true_positive_rate));
        let title = "ROC curve: true positive rate, by false positive rate";
        chart_with_diagonal(title, points.collect(), "chance")
    }

    fn calibration_chart(&self) -> Markup {
        let title = match self.task.classes {
            0 => "Calibration curve: mean label, by mean prediction",
            2 => "Calibration curve: share of positives, by predicted probability",
            _ => "Calibration curve: accuracy, by the best class's probability",
        };
        let points = self.calibration_curve.iter().map(|bin| (bin.mean_prediction, bin.mean_label));
        chart_with_diagonal(title, points.collect(), "perfect calibration")
    }
}

/// Draws the model's curve, if it has one, and the line on which x equals y.
fn chart_with_diagonal(title: &str, points: Vec<(f64, f64)>, diagonal_name: &str) -> Markup {
    let values = || points.iter().flat_map(|&(x, y)| [x, y]);
    let Some((min, max)) = values().reduce(f64::min).zip(values().reduce(f64::max)) else {
        return html! {};
    };
    let axis = Axis::spanning(values(), tick_text);
    let diagonal = vec![(min, min), (max, max)];
    let series = [
        Series { name: "model".into(), colour: 0, is_dashed: false, points },
        Series { name: diagonal_name.into(), colour: 8, is_dashed: true, points: diagonal },
    ];
    chart(title, &axis, &axis, &series, &[])
}

fn percentage(share: Option<f64>) -> String {
    share.map_or_else(|| "-".to_owned(), |share| format!("{:.1}%", 100.0 * share))
}

fn notes(table: &FigureTable) -> Markup {
    html! { @if !table.notes.is_empty() { ul { @for note in &table.notes { li { (note) } } } } }
}
