//! Draws any number of results on one web page.

use maud::{Markup, html};

use super::curves::{self, Runs};
use super::html::table;
use super::results::{Report, Results};
use super::rows::TableRow;
use super::soak;
use crate::context::RunContext;
use outrigger_chart::document;
use outrigger_text::units;

/// Returns a whole HTML file. Each report comes with a name that tells it from the others.
pub fn page(reports: &[(String, Report)]) -> String {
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
    let latency = benchmark("Latency", &latencies, curves::latency, |rows| {
        let first = rows.first()?;
        Some((
            units::time(first.times.p50_us),
            format!("median round trip of {}", units::size(first.size)),
        ))
    });
    let throughput = benchmark("Throughput", &throughputs, curves::throughput, |rows| {
        let best = rows
            .iter()
            .max_by(|first, second| first.bytes_per_second.total_cmp(&second.bytes_per_second))?;
        Some((
            units::rate(best.bytes_per_second),
            format!("at best, in messages of {}", units::size(best.size)),
        ))
    });
    let step = benchmark("Training step", &steps, curves::step, |rows| {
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

/// The reports of one command, each with its name, its context and its rows.
type Picked<'a, T> = Vec<(&'a str, &'a RunContext, &'a [T])>;

/// Selects the reports for which `rows` returns `Some`.
fn pick<T>(reports: &[(String, Report)], rows: fn(&Results) -> Option<&Vec<T>>) -> Picked<'_, T> {
    let picked = reports.iter().map(|(name, report)| {
        Some((name.as_str(), &report.context, rows(&report.results)?.as_slice()))
    });
    picked.flatten().collect()
}

/// The section for one kind of benchmark. `highlight` returns a result's main figure and its
/// caption.
fn benchmark<T: TableRow>(
    title: &str,
    picked: &Picked<'_, T>,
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
