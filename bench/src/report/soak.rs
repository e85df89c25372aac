//! A soak's section of the page: the verdict first, then the pairs of hosts, and then the timeline.

use std::collections::{BTreeMap, HashSet};

use maud::{Markup, html};

use super::curves;
use super::html::table;
use super::rows::{Headline, headline};
use crate::protocol::MAX_HOSTS;
use crate::soak::{Health, Interval, LinkEventKind, LinkResult, SoakResult};
use outrigger_chart::{Axis, Mark, Series, chart, ys};
use outrigger_text::units;

/// With more hosts than this, the heat map's cells are too small to hold figures.
const MAX_LABELLED_HOSTS: usize = 10;
/// With more events than this, their list starts collapsed.
const MAX_EXPANDED_EVENTS: usize = 12;

pub fn section(result: &SoakResult) -> Markup {
    let Headline { verdict, totals } = headline(result);
    let bad_links: Vec<_> =
        result.links.iter().filter(|link| link.health != Health::Clean).collect();
    html! {
        div class={ "verdict " (result.verdict.name()) } {
            strong { (verdict) }
            p { (totals) }
            @if !result.suspects.is_empty() {
                ul { @for suspect in &result.suspects { li { b { (suspect.place()) } ": " (suspect.evidence) } } }
            }
        }
        @if result.links.len() > 1 {
            (heat_map(&result.links))
            @if !bad_links.is_empty() { (table(bad_links)) }
        }
        div.charts { (timeline(result)) }
        @if !result.events.is_empty() {
            details open[result.events.len() <= MAX_EXPANDED_EVENTS] {
                summary { (units::plural(result.events.len() as u64, "event")) }
                table.events {
                    @for event in &result.events {
                        tr {
                            td { (units::clock(event.seconds)) }
                            td { span class={ "dot " (class(event.kind)) } {} (event.from) " → " (event.to) }
                            td { (event.text) }
                        }
                    }
                }
            }
        }
    }
}

/// The CSS class that colours an event.
fn class(kind: LinkEventKind) -> &'static str {
    match kind {
        LinkEventKind::Damage | LinkEventKind::Lost => "failed",
        LinkEventKind::Stall => "degraded",
        LinkEventKind::Recovery => "clean",
    }
}

fn timeline(result: &SoakResult) -> Markup {
    let series = |colour, name: &str, figure: fn(&Interval) -> Option<f64>| {
        // A figure holds for its whole interval.
        let ends = |interval: &Interval| {
            figure(interval).map(|value| [(interval.start, value), (interval.end, value)])
        };
        Series {
            name: name.into(),
            colour,
            is_dashed: false,
            points: result.timeline.iter().filter_map(ends).flatten().collect(),
        }
    };
    let rates =
        [series(0, "verified payload, one way", |interval| Some(interval.bytes_per_second()))];
    let times = [
        series(0, "median", |interval| (interval.max_us > 0.0).then_some(interval.p50_us)),
        series(1, "p99", |interval| (interval.max_us > 0.0).then_some(interval.p99_us)),
        series(2, "maximum", |interval| (interval.max_us > 0.0).then_some(interval.max_us)),
    ];
    let memory = [
        series(0, "this process", |interval| Some(interval.near.memory_bytes as f64)),
        series(1, "the largest server", |interval| Some(interval.far.memory_bytes as f64)),
    ];
    let resent = [series(0, "both ways", |interval| {
        Some(interval.counts.retransmissions()? as f64 / (interval.end - interval.start).max(1e-3))
    })];
    let faults = result.events.iter().filter(|event| event.kind != LinkEventKind::Recovery);
    let marks: Vec<_> = faults
        .map(|event| Mark {
            x: event.seconds,
            class: class(event.kind),
            text: format!("{} → {}: {}", event.from, event.to, event.text),
        })
        .collect();
    let clock = Axis::seconds(result.timeline.last().map_or(0.0, |last| last.end), units::clock);
    let bytes = Axis::linear(ys(&memory), 1_048_576.0, |bytes| units::memory(bytes as u64));
    html! {
        (chart("Throughput, with events", &clock, &Axis::linear(ys(&rates), 1.0, units::rate), &rates, &marks))
        (chart("Round trip under load", &clock, &Axis::logarithmic(ys(&times), units::time), &times, &marks))
        @if result.retransmissions.is_some() {
            (chart("TCP retransmissions a second", &clock, &Axis::linear(ys(&resent), 1.0, |count| units::count(count) + " "), &resent, &[]))
        }
        (curves::percentiles("Round trip by percentile", vec![("all sizes".into(), &result.round_trip)]))
        (chart("Memory", &clock, &bytes, &memory, &[]))
    }
}

/// Draws every link as a cell. Rows dial and columns listen, so a bad host shows as a cross, and a
/// bad link as two cells.
fn heat_map(links: &[LinkResult]) -> Markup {
    let mut seen = HashSet::new();
    let hosts = links.iter().map(|link| &link.from).filter(|host| seen.insert(*host));
    let hosts: Vec<_> = hosts.take(MAX_HOSTS).collect();
    let cells: BTreeMap<_, _> = links.iter().map(|link| ((&link.from, &link.to), link)).collect();
    let fastest = links.iter().map(|link| link.bytes_per_second).fold(1.0, f64::max);
    let is_labelled = hosts.len() <= MAX_LABELLED_HOSTS;
    let cell = |link: &LinkResult| {
        let shade = (4.0 * link.bytes_per_second / fastest).clamp(0.0, 3.0) as u8;
        let (rate, health) = (units::rate(link.bytes_per_second), link.health.name());
        let note = match link.counts.loss() {
            Some(loss) if link.health <= Health::Degraded && loss > 0.0 => {
                format!("{} loss", units::percent(loss))
            }
            _ if link.health == Health::Clean => format!("p99 {}", units::time(link.p99_us)),
            _ => health.into(),
        };
        html! {
            td class={ (health) " shade" (shade) } title={ (link.from) " → " (link.to) ": " (health) ", " (rate) "\n" (link.symptoms.join("\n")) } {
                @if is_labelled { b { (rate) } small { (note) } }
            }
        }
    };
    html! {
        figure.pairs {
            figcaption { "Every pair: the row dials the column" }
            div.scroll { table.heat.dense[!is_labelled] {
                tr { th {} @for (number, host) in (1..).zip(&hosts) { th title=(host) { (number) } } }
                @for (number, &from) in (1..).zip(&hosts) {
                    tr {
                        th title=(from) { span { (from) } " " b { (number) } }
                        @for &to in &hosts {
                            @if let Some(link) = cells.get(&(from, to)) { (cell(link)) } @else { td {} }
                        }
                    }
                }
            } }
            ul.key {
                li { span.dot.shade0 {} span.dot.shade3 {} "clean, slow to fast" }
                @for health in [Health::Degraded, Health::Failed, Health::Untested] {
                    li { span class={ "dot " (health.name()) } {} (health.name()) }
                }
            }
        }
    }
}
