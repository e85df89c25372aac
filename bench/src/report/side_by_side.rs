//! One benchmark over several transports, and the table from which a user chooses among them.

use std::collections::HashSet;
use std::iter;

use outrigger_text::units;
use serde::{Deserialize, Serialize};

use super::results::{Report, Results};
use super::rows::align;
use crate::context::{ENCRYPT_KEY, RunContext};

/// The terminal width of the first column, which names a message size or a table.
const SIZE_WIDTH: usize = 8;
const STEP_WIDTH: usize = 22;
/// The terminal widths of a figure, and of its ratio to the first transport's.
const FIGURE_WIDTH: usize = 10;
const RATIO_WIDTH: usize = 6;

/// Two or more runs of one benchmark, each with another [label](RunContext::label). The runs measure
/// the same cases in the same order, but after a failure some may lack the last case.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(try_from = "UncheckedRuns")]
pub struct SideBySide {
    runs: Vec<Report>,
}

/// A saved [`SideBySide`] that has been parsed and not yet checked.
#[derive(Deserialize)]
struct UncheckedRuns {
    runs: Vec<Report>,
}

/// A table with a row for each case, and the main figure of each transport in that row.
#[non_exhaustive]
pub struct SideBySideTable {
    /// A sentence that says what the figures are.
    pub caption: String,
    /// Each column's heading, and the width that its cells need on a terminal.
    pub columns: Vec<(String, usize)>,
    /// The cells of each row, one for each column.
    pub rows: Vec<Vec<String>>,
}

/// The figure by which the transports are compared in one case.
struct MainFigure {
    /// What was measured, such as a message size.
    case: String,
    text: String,
    /// A rate, or the inverse of a time, so that more is better.
    speed: f64,
}

impl SideBySide {
    /// Fails, with the reason, unless `runs` belong side by side.
    pub fn new(runs: Vec<Report>) -> Result<Self, &'static str> {
        let [first, _, ..] = &runs[..] else { return Err("there are fewer than two runs") };
        let is_comparable = |run: &Report| {
            run.results.command() == first.results.command()
                && !matches!(run.results, Results::Soak(_))
        };
        if !runs.iter().all(is_comparable) {
            return Err("the runs are not all of one benchmark");
        }
        let labels: HashSet<_> = runs.iter().map(|run| run.context.label()).collect();
        if labels.len() < runs.len() {
            return Err("two runs have the same transport");
        }
        Ok(Self { runs })
    }

    /// The runs, in the order in which the user listed their transports.
    pub fn runs(&self) -> &[Report] {
        &self.runs
    }

    /// A description that covers all runs.
    pub fn context(&self) -> RunContext {
        let contexts = || self.runs.iter().map(|run| &run.context);
        let mut peers: Vec<_> = contexts().map(|context| context.peer.as_str()).collect();
        if peers.iter().all(|&peer| peer == peers[0]) {
            peers.truncate(1);
        }
        let mut shared = self.runs[0].context.clone();
        shared.transport = Vec::from_iter(contexts().map(RunContext::label)).join(", ");
        shared.peer = peers.join(", ");
        shared.settings.remove(ENCRYPT_KEY);
        shared.far_ends = contexts().flat_map(|context| context.far_ends.clone()).collect();
        shared
    }

    /// The table of the cases that the first run has measured.
    pub fn table(&self) -> SideBySideTable {
        let (meaning, case_heading, case_width) = match self.runs[0].results {
            Results::Latency { .. } => ("The median round trip", "size", SIZE_WIDTH),
            Results::Step { .. } => ("The median step", "step", STEP_WIDTH),
            _ => ("The rate of payload, one way", "size", SIZE_WIDTH),
        };
        let labels: Vec<_> = self.runs.iter().map(|run| run.context.label()).collect();
        let mut columns =
            vec![(case_heading.into(), case_width), (labels[0].clone(), FIGURE_WIDTH)];
        for label in &labels[1..] {
            columns.extend([(label.clone(), FIGURE_WIDTH), ("speed".into(), RATIO_WIDTH)]);
        }
        columns.push(("fastest".into(), labels.iter().map(String::len).max().unwrap_or(0)));

        let figures: Vec<_> = self.runs.iter().map(|run| main_figures(&run.results)).collect();
        let row = |(index, first): (usize, &MainFigure)| {
            let others =
                figures[1..].iter().map(|run| run.get(index).filter(|it| it.case == first.case));
            row_cells(first, &Vec::from_iter(others), &labels)
        };
        SideBySideTable {
            caption: format!("{meaning}. A speed of 2× is twice as fast as {}.", labels[0]),
            columns,
            rows: figures[0].iter().enumerate().map(row).collect(),
        }
    }
}

impl TryFrom<UncheckedRuns> for SideBySide {
    type Error = &'static str;

    fn try_from(unchecked: UncheckedRuns) -> Result<Self, Self::Error> {
        Self::new(unchecked.runs)
    }
}

impl SideBySideTable {
    /// The headings, aligned for a terminal.
    pub fn heading_line(&self) -> String {
        align(&self.columns, self.columns.iter().map(|(heading, _)| heading.clone()))
    }

    /// The rows, aligned under [`heading_line`](Self::heading_line).
    pub fn lines(&self) -> impl Iterator<Item = String> {
        self.rows.iter().map(|cells| align(&self.columns, cells.clone()))
    }
}

/// The cells of one case. No transport is named as the fastest unless all have been measured.
fn row_cells(first: &MainFigure, others: &[Option<&MainFigure>], labels: &[String]) -> Vec<String> {
    let mut cells = vec![first.case.clone(), first.text.clone()];
    for other in others {
        let ratio = other.map(|other| other.speed / first.speed).filter(|ratio| ratio.is_finite());
        cells.push(other.map_or("-".into(), |other| other.text.clone()));
        cells.push(ratio.map_or("-".into(), |ratio| units::three_digits(ratio) + "×"));
    }
    let all: Option<Vec<_>> = iter::once(Some(first)).chain(others.iter().copied()).collect();
    let labelled = all.into_iter().flatten().zip(labels);
    let fastest = labelled.max_by(|(one, _), (other, _)| one.speed.total_cmp(&other.speed));
    cells.push(fastest.map_or("-".into(), |(_, label)| label.clone()));
    cells
}

fn main_figures(results: &Results) -> Vec<MainFigure> {
    let time = |case, median_us: f64| MainFigure {
        case,
        text: units::time(median_us),
        speed: median_us.recip(),
    };
    match results {
        Results::Latency { results } => Vec::from_iter(results.iter().map(|row| {
            let mut figure = time(units::size(row.size), row.times.p50_us);
            if row.unsent > 0 {
                figure.text += &format!(", and {} unsent", row.unsent);
            }
            figure
        })),
        Results::Step { results } => {
            results.iter().map(|row| time(row.tensor.to_string(), row.times.p50_us)).collect()
        }
        Results::Throughput { results } => Vec::from_iter(results.iter().map(|row| MainFigure {
            case: units::size(row.size),
            text: units::rate(row.bytes_per_second),
            speed: row.bytes_per_second,
        })),
        Results::Soak(_) => Vec::new(),
    }
}
