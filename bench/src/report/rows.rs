//! Results as rows of text, which the terminal and the page share.

use crate::soak::{EndReason, Health, Interval, LinkResult, SoakResult};
use crate::{LatencyResult, Percentiles, StepResult, ThroughputResult};
use outrigger_text::units::{self, plural};

/// A result that can be shown as one row of a table, on a terminal or on a web page.
pub trait TableRow {
    /// Each column's heading, and the width that its cells need on a terminal.
    const COLUMNS: &[(&str, usize)];

    /// The row's text, one cell for each column.
    fn cells(&self) -> Vec<String>;

    /// The headings, aligned for a terminal.
    fn heading_line() -> String {
        align(Self::COLUMNS, Self::COLUMNS.iter().map(|(heading, _)| heading.to_string()))
    }

    /// The cells, aligned under [`heading_line`](Self::heading_line).
    fn line(&self) -> String {
        align(Self::COLUMNS, self.cells())
    }
}

/// Pads each cell to the width of its column, or of the column's heading if that is wider.
pub(super) fn align(
    columns: &[(impl AsRef<str>, usize)],
    cells: impl IntoIterator<Item = String>,
) -> String {
    let mut padded = Vec::new();
    for (cell, (heading, width)) in cells.into_iter().zip(columns) {
        let width = heading.as_ref().len().max(*width);
        padded.push(format!("{cell:>width$}"));
    }
    padded.join("  ").trim_end().into()
}

impl TableRow for LatencyResult {
    const COLUMNS: &[(&str, usize)] = &[
        ("size", 8),
        ("samples", 9),
        ("min", 8),
        ("p50", 8),
        ("p90", 8),
        ("p99", 8),
        ("p99.9", 8),
        ("p99.99", 8),
        ("max", 8),
    ];

    fn cells(&self) -> Vec<String> {
        let start = [
            units::size(self.size),
            match self.unsent {
                0 => self.times.samples.to_string(),
                unsent => format!("{}, and {unsent} unsent", self.times.samples),
            },
            units::time(self.times.min_us),
        ];
        start.into_iter().chain(percentile_cells(&self.times)).collect()
    }
}

impl TableRow for StepResult {
    const COLUMNS: &[(&str, usize)] = &[
        ("step", 22),
        ("samples", 8),
        ("mean", 8),
        ("p50", 8),
        ("p90", 8),
        ("p99", 8),
        ("p99.9", 8),
        ("p99.99", 8),
        ("max", 8),
        ("K", 4),
    ];

    fn cells(&self) -> Vec<String> {
        let start = [
            self.tensor.to_string(),
            self.times.samples.to_string(),
            units::time(self.times.mean_us),
        ];
        start
            .into_iter()
            .chain(percentile_cells(&self.times))
            .chain([self.checkpoint_period.to_string()])
            .collect()
    }
}

/// The cells from the median to the maximum. A percentile is left out if there are too few samples
/// for it to differ from the maximum.
fn percentile_cells(times: &Percentiles) -> [String; 6] {
    let &Percentiles { samples, p50_us, p90_us, p99_us, p999_us, p9999_us, max_us, .. } = times;
    [(p50_us, 1), (p90_us, 10), (p99_us, 100), (p999_us, 1000), (p9999_us, 10_000), (max_us, 1)]
        .map(
            |(time, min_samples)| {
                if samples >= min_samples { units::time(time) } else { "-".into() }
            },
        )
}

impl TableRow for ThroughputResult {
    const COLUMNS: &[(&str, usize)] = &[
        ("size", 8),
        ("messages/s", 10),
        ("send", 10),
        ("receive", 10),
        ("Gbit/s", 7),
        ("slowest stream", 10),
        ("client CPU s/GB", 8),
        ("server CPU s/GB", 8),
    ];

    fn cells(&self) -> Vec<String> {
        let directions = [&self.send_bytes_per_second, &self.receive_bytes_per_second];
        let [send, receive] = directions.map(|streams| match streams.len() {
            0 => "-".into(),
            _ => units::rate(streams.iter().sum()),
        });
        let slowest = directions.into_iter().flatten().copied().reduce(f64::min);
        vec![
            units::size(self.size),
            units::count(self.messages_per_second),
            send,
            receive,
            units::three_digits(self.bytes_per_second * 8.0 / 1e9),
            units::rate(slowest.unwrap_or_default()),
            units::three_digits(self.client_cpu_seconds_per_gigabyte),
            units::three_digits(self.server_cpu_seconds_per_gigabyte),
        ]
    }
}

impl TableRow for Interval {
    const COLUMNS: &[(&str, usize)] = &[
        ("time", 9),
        ("rate", 9),
        ("p50", 7),
        ("p99", 7),
        ("max", 7),
        ("wrong", 0),
        ("CRC", 0),
        ("lost", 0),
        ("reconnects", 0),
        ("stalls", 0),
        ("retrans", 0),
        ("memory", 8),
        ("files", 0),
    ];

    fn cells(&self) -> Vec<String> {
        let Self { counts, near, far, .. } = self;
        let usage = near.max(*far);
        let mut cells = vec![units::clock(self.end), units::rate(self.bytes_per_second())];
        cells.extend([self.p50_us, self.p99_us, self.max_us].map(time_if_any));
        cells.extend(
            [
                counts.wrong,
                counts.crc_errors,
                counts.lost_connections,
                counts.reconnects,
                counts.stalls,
            ]
            .map(|count| count.to_string()),
        );
        cells.push(counts.retransmissions().map_or("-".into(), |count| count.to_string()));
        cells.extend([units::memory(usage.memory_bytes), usage.descriptors.to_string()]);
        cells
    }
}

impl TableRow for LinkResult {
    const COLUMNS: &[(&str, usize)] = &[
        ("from", 21),
        ("to", 21),
        ("rate", 9),
        ("p50", 7),
        ("p99", 7),
        ("max", 7),
        ("loss", 7),
        ("health", 8),
    ];

    fn cells(&self) -> Vec<String> {
        let mut cells =
            vec![self.from.clone(), self.to.clone(), units::rate(self.bytes_per_second)];
        cells.extend([self.p50_us, self.p99_us, self.max_us].map(time_if_any));
        cells.extend([
            self.counts.loss().map_or("-".into(), units::percent),
            self.health.name().into(),
        ]);
        cells
    }
}

fn time_if_any(microseconds: f64) -> String {
    if microseconds > 0.0 { units::time(microseconds) } else { "-".into() }
}

/// A soak's result in two sentences, for the terminal and the top of the page.
pub struct Headline {
    /// The verdict, and the suspects to look at.
    pub verdict: String,
    /// The numbers of messages and of errors.
    pub totals: String,
}

/// Sums up a soak's result in words.
pub fn headline(result: &SoakResult) -> Headline {
    let SoakResult { verdict, suspects, counts, links, .. } = result;
    let places: Vec<_> = suspects.iter().take(3).map(|suspect| suspect.place()).collect();
    let more = if suspects.len() > places.len() {
        format!(" and {} more", suspects.len() - places.len())
    } else {
        String::new()
    };
    let places = places.join("; ") + &more;
    let verdict = match verdict {
        Health::Clean => "Clean: every message came back as it was sent".into(),
        _ if suspects.is_empty() => "Untested: no message was verified".into(),
        Health::Degraded => format!("Degraded: nothing was damaged, but look at {places}"),
        Health::Untested => format!("Untested: no report from {places}"),
        Health::Failed => format!("Failed: look at {places}"),
    };
    let ending = match result.ending {
        EndReason::Finished => "",
        EndReason::Interrupted => ", and then interrupted",
        EndReason::Abandoned => ", and then given up",
        EndReason::Unfinished => ", where the log ends",
    };
    let totals = format!(
        "{} of {} verified on {} in {}{ending}: {} wrong, {}, {}, {}{}",
        counts.verified,
        plural(counts.sent, "message"),
        plural(links.len() as u64, "link"),
        units::clock(result.seconds),
        counts.wrong,
        plural(counts.crc_errors, "CRC error"),
        plural(counts.lost_connections, "lost connection"),
        plural(counts.stalls, "stall"),
        result
            .retransmissions
            .map_or(String::new(), |count| format!(", {}", plural(count, "retransmission"))),
    );
    Headline { verdict, totals }
}
