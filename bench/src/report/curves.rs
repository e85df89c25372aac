//! The benchmarks' charts. Several results share each chart, so that they can be compared.

use maud::{Markup, html};

use crate::{LatencyResult, Percentiles, StepResult, ThroughputResult};
use outrigger_chart::{Axis, Format, Series, chart, xs, ys};
use outrigger_text::units;

/// Each result's name and rows.
pub type Runs<'a, T> = [(&'a str, &'a [T])];
/// A figure's name, and how to read the figure from a row.
type Figure<T> = (&'static str, fn(&T) -> f64);

pub fn latency(runs: &Runs<'_, LatencyResult>) -> Markup {
    let figures: [Figure<LatencyResult>; 3] = [
        ("median", |row| row.times.p50_us),
        ("p99", |row| row.times.p99_us),
        ("maximum", |row| row.times.max_us),
    ];
    let series = against_size(runs, |row| row.size, &figures);
    let times = Axis::logarithmic(ys(&series), units::time);
    html! {
        (chart("Round trip against size", &size_axis(&series), &times, &series, &[]))
        (percentiles("Round trip by percentile", named_times(runs, |row| (units::size(row.size), &row.times))))
    }
}

pub fn throughput(runs: &Runs<'_, ThroughputResult>) -> Markup {
    let rates =
        against_size(runs, |row| row.size, &[("payload, one way", |row| row.bytes_per_second)]);
    let costs: [Figure<ThroughputResult>; 2] = [
        ("client", |row| row.client_cpu_seconds_per_gigabyte),
        ("server", |row| row.server_cpu_seconds_per_gigabyte),
    ];
    let costs = against_size(runs, |row| row.size, &costs);
    let seconds: Format = |seconds| units::time(seconds * 1e6);
    html! {
        (chart("Throughput against size", &size_axis(&rates), &Axis::linear(ys(&rates), 1.0, units::rate), &rates, &[]))
        (chart("CPU time for a gigabyte", &size_axis(&costs), &Axis::logarithmic(ys(&costs), seconds), &costs, &[]))
    }
}

/// A single result has all its tables in one chart. Several results share a chart for each table.
pub fn step(runs: &Runs<'_, StepResult>) -> Markup {
    const TITLE: &str = "Step time by percentile";
    if runs.len() == 1 {
        return percentiles(TITLE, named_times(runs, |row| (row.tensor.to_string(), &row.times)));
    }
    let mut tables = Vec::new();
    for row in runs.iter().flat_map(|(_, rows)| *rows) {
        if !tables.contains(&row.tensor) {
            tables.push(row.tensor);
        }
    }
    let times_of = |table| {
        let found = runs.iter().filter_map(|(run, rows)| {
            Some((run.to_string(), &rows.iter().find(|row| row.tensor == table)?.times))
        });
        found.collect()
    };
    html! { @for table in tables { (percentiles(&format!("{TITLE}, {table}"), times_of(table))) } }
}

/// Draws time against percentile. The x axis stretches the tail: each tick to the right leaves a
/// tenth as many samples.
pub fn percentiles(title: &str, cases: Vec<(String, &Percentiles)>) -> Markup {
    let curve = |(colour, (name, times)): (usize, (String, &Percentiles))| {
        let points =
            times.curve.iter().map(|&(percentile, time)| (100.0 / (100.0 - percentile), time));
        Series { name, colour, is_dashed: false, points: points.collect() }
    };
    let series: Vec<_> = cases.into_iter().enumerate().map(curve).collect();
    let tail = Axis::powers(10.0, xs(&series), |one_in| {
        format!("p{}", ((1.0 - 1.0 / one_in) * 1e8).round() / 1e6)
    });
    chart(title, &tail, &Axis::logarithmic(ys(&series), units::time), &series, &[])
}

/// The percentiles to draw: every row of a single result, or the first row of each of several
/// results.
fn named_times<'a, T>(
    runs: &Runs<'a, T>,
    case: fn(&T) -> (String, &Percentiles),
) -> Vec<(String, &'a Percentiles)> {
    match runs {
        [(_, rows)] => rows.iter().map(case).collect(),
        _ => {
            let firsts = runs.iter().filter_map(|(run, rows)| Some((run, case(rows.first()?))));
            firsts.map(|(run, (name, times))| (format!("{run}: {name}"), times)).collect()
        }
    }
}

/// The series of `figures` against message size. A single result gets one colour for each figure.
/// Several results get one colour each, and show only the first two figures, solid and dashed.
fn against_size<T>(runs: &Runs<'_, T>, size: fn(&T) -> u64, figures: &[Figure<T>]) -> Vec<Series> {
    let mut series = Vec::new();
    for (run_index, (run, rows)) in runs.iter().enumerate() {
        for (index, (name, figure)) in figures.iter().enumerate() {
            let mut points: Vec<_> =
                rows.iter().map(|row| (size(row) as f64, figure(row))).collect();
            points.sort_by(|first, second| first.0.total_cmp(&second.0));
            if runs.len() == 1 {
                series.push(Series {
                    name: (*name).into(),
                    colour: index,
                    is_dashed: false,
                    points,
                });
            } else if index < 2 {
                let name = format!("{run}: {name}");
                series.push(Series { name, colour: run_index, is_dashed: index == 1, points });
            }
        }
    }
    series
}

fn size_axis(series: &[Series]) -> Axis {
    Axis::powers(4.0, xs(series), |bytes| units::size(bytes as u64))
}
