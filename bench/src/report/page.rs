//! Draws any number of results on one web page.

use maud::{Markup, html};

use super::curves::{self, Runs};
use super::html::{side_by_side, table};
use super::results::{Measurement, Report, Results};
use super::rows::TableRow;
use super::soak;
use crate::context::RunContext;
use outrigger_chart::document;
use outrigger_text::units;

/// Returns a whole HTML file. Each measurement comes with a name that tells it from the others.
pub fn page(measurements: &[(String, Measurement)]) -> String {
    let reports = &named_runs(measurements);
    let summaries = |is_wanted: fn(&Results) -> bool| {
        html! {
            @for (name, measurement) in measurements {
                @if let Measurement::SideBySide(several) = measurement {
                    @if is_wanted(&several.runs()[0].results) {
                        @if measurements.len() > 1 { h3 { (name) } }
                        (side_by_side(&several.table()))
                    }
                }
            }
        }
    };
    let latencies = pick(reports, |results| {
        if let Results::Latency { results } = results { Some(results) } else { None }
    });
    let throughputs = pick(reports, |results| {
        if let Results::Throughput { results } = results { Some(results) } else { None }
    });
    let steps =
        pick(
            reports,
            |results| if let Results::Step { results } = results { Some(results) } else { None },
        );
    let latency_tables = summaries(|results| matches!(results, Results::Latency { .. }));
    let throughput_tables = summaries(|results| matches!(results, Results::Throughput { .. }));
    let step_tables = summaries(|results| matches!(results, Results::Step { .. }));
    let latency = benchmark("Latency", &latencies, latency_tables, curves::latency, |rows| {
        let first = rows.first()?;
        Some((
            units::time(first.times.p50_us),
            format!("median round trip of {}", units::size(first.size)),
        ))
    });
    let throughput =
        benchmark("Throughput", &throughputs, throughput_tables, curves::throughput, |rows| {
            let best = rows.iter().max_by(|first, second| {
                first.bytes_per_second.total_cmp(&second.bytes_per_second)
            })?;
            Some((
                units::rate(best.bytes_per_second),
                format!("at best, in messages of {}", units::size(best.size)),
            ))
        });
    let step = benchmark("Training step", &steps, step_tables, curves::step, |rows| {
        rows.first().map(|first| {
            (units::time(first.times.p50_us), format!("median step, {}", first.tensor))
        })
    });
    let sections = html! {
        @for (name, Report { context, results }) in reports {
            @if let Results::Soak(result) = results {
                section {
                    h2 { "Soak" span.transport { (context.transport) } }
                    (soak::section(result))
                    (details(name, context))
                }
            }
        }
        (latency) (throughput) (step)
    };
    document("Outrigger network report", sections)
}

/// Every run of `measurements`, with a name that tells it from the others.
fn named_runs(measurements: &[(String, Measurement)]) -> Vec<(String, &Report)> {
    let mut named = Vec::new();
    for (name, measurement) in measurements {
        for run in measurement.runs() {
            let name = match measurement {
                Measurement::Single(_) => name.clone(),
                Measurement::SideBySide(_) if measurements.len() == 1 => run.context.label(),
                Measurement::SideBySide(_) => format!("{name}, {}", run.context.label()),
            };
            named.push((name, run));
        }
    }
    named
}

/// The reports of one command, each with its name, its context and its rows.
type Picked<'a, T> = Vec<(&'a str, &'a RunContext, &'a [T])>;

/// Selects the reports for which `rows` returns `Some`.
fn pick<'a, T>(
    reports: &'a [(String, &Report)],
    rows: fn(&Results) -> Option<&Vec<T>>,
) -> Picked<'a, T> {
    let picked = reports.iter().map(|(name, report)| {
        Some((name.as_str(), &report.context, rows(&report.results)?.as_slice()))
    });
    picked.flatten().collect()
}

/// The section for one kind of benchmark. `summaries` are its side-by-side tables, and `highlight`
/// returns a result's main figure and its caption.
fn benchmark<T: TableRow>(
    title: &str,
    picked: &Picked<'_, T>,
    summaries: Markup,
    charts: fn(&Runs<'_, T>) -> Markup,
    highlight: fn(&[T]) -> Option<(String, String)>,
) -> Markup {
    let runs: Vec<_> = picked.iter().map(|&(name, _, rows)| (name, rows)).collect();
    html! {
        @if !picked.is_empty() {
            section {
                h2 { (title) }
                div.tiles {
                    @for (name, context, rows) in picked {
                        @if let Some((figure, meaning)) = highlight(rows) {
                            div { strong { (figure) } span.transport { (context.transport) } p { (meaning) @if picked.len() > 1 { ", " (name) } } }
                        }
                    }
                }
                (summaries)
                div.charts { (charts(&runs)) }
                @for (name, context, rows) in picked {
                    @if picked.len() > 1 { h3 { (name) } }
                    (table(*rows))
                    (details(name, context))
                }
            }
        }
    }
}

fn details(name: &str, context: &RunContext) -> Markup {
    html! {
        dl {
            dt { "result" } dd { (name) ": " (context.title()) }
            @for (name, value) in context.details() { dt { (name) } dd { (value) } }
        }
    }
}
