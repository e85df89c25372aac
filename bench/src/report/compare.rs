//! Compares two results of the same command, and finds regressions.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use super::results::{Measurement, Report, Results};
use super::rows::TableRow;
use crate::context::setting_text;
use crate::soak::Health;
use crate::{Error, Percentiles};
use outrigger_text::units;

/// By how many percent a figure may get worse before that counts as a regression. Twice the time,
/// or half the rate, is 100% worse.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Thresholds {
    /// The threshold for medians and rates.
    pub typical: f64,
    /// The threshold for the 99th percentile, which is noisier. With `None`, that figure is only
    /// shown.
    pub tail: Option<f64>,
}

/// How a new result differs from an old one.
#[derive(Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Comparison {
    /// One entry for each figure of the old result.
    pub changes: Vec<FigureChange>,
    /// The ways in which the two runs' settings and machines differed.
    pub differences: Vec<String>,
    /// Descriptions of the figures that are worse beyond their threshold, or missing.
    pub regressions: Vec<String>,
}

/// One figure's value in the old and in the new result: a row of a [`Comparison`].
#[derive(Debug, Serialize)]
#[non_exhaustive]
#[allow(missing_docs, reason = "`new` is `None` if the new result lacks the case")]
pub struct FigureChange {
    /// The [label](crate::report::RunContext::label) of the run, if either result has several runs.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub transport: Option<String>,
    /// What was measured, such as a message size.
    pub case: String,
    /// The figure's key in the results' JSON.
    pub figure: &'static str,
    pub old: f64,
    pub new: Option<f64>,
    /// Negative if the new value is better.
    pub percent_worse: Option<f64>,
    pub is_regression: bool,
}

// The JSON keys of the two figures that are judged differently from a median.
const RATE_KEY: &str = "bytes_per_second";
const TAIL_KEY: &str = "p99_us";

/// Compares two results. If either has several runs, each old run is compared with the new run over
/// the same transport. Fails if the results come from different commands, or the old one has no
/// figures.
pub fn compare(
    old: &Measurement,
    new: &Measurement,
    thresholds: Thresholds,
) -> Result<Comparison, Error> {
    let (old_text, new_text) = (old.command(), new.command());
    if old_text != new_text {
        return Err(Error::Invalid(format!(
            "the old result is of {old_text} and the new of {new_text}; compare two of one command"
        )));
    }
    let comparison = match (old.runs(), new.runs()) {
        ([old], [new]) => compare_runs(old, Some(new), thresholds),
        (old, new) => compare_by_transport(old, new, thresholds),
    };
    if comparison.changes.is_empty() {
        return Err(Error::Invalid("the old result has no figure to compare with".into()));
    }
    Ok(comparison)
}

fn compare_by_transport(old: &[Report], new: &[Report], thresholds: Thresholds) -> Comparison {
    let mut all = Comparison::default();
    for old in old {
        let label = old.context.label();
        let new = new.iter().find(|new| new.context.label() == label);
        let Comparison { changes, differences, regressions } = compare_runs(old, new, thresholds);
        let labelled = |change| FigureChange { transport: Some(label.clone()), ..change };
        all.changes.extend(changes.into_iter().map(labelled));
        all.regressions.extend(regressions.iter().map(|text| format!("over {label}, {text}")));
        for difference in differences {
            if !all.differences.contains(&difference) {
                all.differences.push(difference);
            }
        }
    }
    for label in new.iter().map(|new| new.context.label()) {
        if old.iter().all(|old| old.context.label() != label) {
            all.differences.push(format!("only the new result has {label}"));
        }
    }
    all
}

/// Compares two runs. Without a `new` run, every figure is missing.
fn compare_runs(old: &Report, new: Option<&Report>, thresholds: Thresholds) -> Comparison {
    let new_figures: BTreeMap<_, _> = new.iter().flat_map(|new| figures(&new.results)).collect();
    let mut changes = Vec::new();
    for (key, old) in figures(&old.results) {
        let new = new_figures.get(&key).copied();
        changes.push(FigureChange::new(key, old, new, thresholds));
    }
    let mut regressions =
        Vec::from_iter(new.and_then(|new| outright_failure(&old.results, &new.results)));
    for change in changes.iter().filter(|change| change.is_regression) {
        regressions.push(format!("{} at {} is {}", change.figure, change.case, change.in_words()));
    }
    let differences = new.map(|new| differences(old, new)).unwrap_or_default();
    Comparison { changes, differences, regressions }
}

/// Says why the new result is a failure whatever its figures are, if it is one.
fn outright_failure(old: &Results, new: &Results) -> Option<String> {
    match (old, new) {
        (Results::Soak(old), Results::Soak(new))
            if new.verdict > old.verdict.min(Health::Degraded) =>
        {
            Some(format!("the verdict was {}, and is {}", old.verdict.name(), new.verdict.name()))
        }
        (_, Results::Latency { results }) => {
            let late = results.iter().find(|row| row.unsent > 0)?;
            Some(format!("{} messages of {} were never sent", late.unsent, units::size(late.size)))
        }
        _ => None,
    }
}

/// Identifies a figure within a result: its [`FigureChange::case`] and its [`FigureChange::figure`].
type FigureKey = (String, &'static str);

/// The figures of a result that are compared.
fn figures(results: &Results) -> Vec<(FigureKey, f64)> {
    let times = |case: String, times: &Percentiles| {
        [((case.clone(), "p50_us"), times.p50_us), ((case, TAIL_KEY), times.p99_us)]
    };
    match results {
        Results::Latency { results } => {
            results.iter().flat_map(|row| times(units::size(row.size), &row.times)).collect()
        }
        Results::Step { results } => {
            results.iter().flat_map(|row| times(row.tensor.to_string(), &row.times)).collect()
        }
        Results::Throughput { results } => results
            .iter()
            .map(|row| ((units::size(row.size), RATE_KEY), row.bytes_per_second))
            .collect(),
        Results::Soak(soak) => {
            let rate = (("all links".into(), RATE_KEY), soak.bytes_per_second);
            [rate].into_iter().chain(times("all links".into(), &soak.round_trip)).collect()
        }
    }
}

/// Describes each setting in which the two runs differ, the transport and the machine included.
fn differences(old: &Report, new: &Report) -> Vec<String> {
    let [old, new] = [old, new].map(|Report { context, .. }| {
        let settings =
            context.settings.iter().map(|(name, value)| (name.as_str(), setting_text(value)));
        let others = [
            ("transport", context.transport.clone()),
            ("the machine", context.machine.to_string()),
        ];
        settings.chain(others).collect::<BTreeMap<_, _>>()
    });
    let names: BTreeSet<_> = old.keys().chain(new.keys()).collect();
    let differ = |name: &&str| {
        let [old_text, new_text] =
            [&old, &new].map(|all| all.get(name).map_or("null", String::as_str));
        let shown = |text| if text == "null" { "the default" } else { text };
        (old_text != new_text)
            .then(|| format!("{name} was {}, and is {}", shown(old_text), shown(new_text)))
    };
    names.into_iter().filter_map(differ).collect()
}

impl FigureChange {
    fn new((case, figure): FigureKey, old: f64, new: Option<f64>, thresholds: Thresholds) -> Self {
        let ratio = |new| {
            if new == old {
                1.0
            } else if figure == RATE_KEY {
                old / new
            } else {
                new / old
            }
        };
        // JSON cannot hold infinity.
        let percent_worse = new.map(|new| (100.0 * (ratio(new) - 1.0)).min(f64::MAX));
        let threshold = if figure == TAIL_KEY { thresholds.tail } else { Some(thresholds.typical) };
        let is_regression =
            threshold.is_some_and(|limit| percent_worse.is_none_or(|worse| worse > limit));
        Self { transport: None, case, figure, old, new, percent_worse, is_regression }
    }

    fn in_words(&self) -> String {
        match self.percent_worse {
            None => "missing".into(),
            Some(-0.05..=0.05) => "the same".into(),
            Some(1e6..) => "far worse".into(),
            Some(worse @ 0.0..) => format!("{worse:.1}% worse"),
            Some(worse @ ..-50.0) => format!("{:.1}× better", 100.0 / (100.0 + worse)),
            Some(worse) => format!("{:.1}% better", 1e4 / (100.0 + worse) - 100.0),
        }
    }
}

impl TableRow for FigureChange {
    const COLUMNS: &[(&str, usize)] =
        &[("case", 22), ("figure", 6), ("old", 10), ("new", 10), ("change", 14), ("", 0)];

    fn cells(&self) -> Vec<String> {
        let (figure, show): (_, fn(f64) -> String) = match self.figure.strip_suffix("_us") {
            Some(percentile) => (percentile, units::time),
            None => ("rate", units::rate),
        };
        let (new, flag) =
            (self.new.map_or("-".into(), show), if self.is_regression { "REGRESSION" } else { "" });
        vec![self.case.clone(), figure.into(), show(self.old), new, self.in_words(), flag.into()]
    }
}
