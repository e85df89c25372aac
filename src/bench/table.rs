//! Results as tables for people.

use std::fmt::Display;

use outrigger_bench::{Latency, Throughput};

const COLUMN_WIDTH: usize = 11;

/// The result for one size.
pub trait Row {
    /// What the figures mean.
    const MEASURES: &str;
    const HEADINGS: &[&str];

    fn cells(&self) -> Vec<String>;
}

impl Row for Latency {
    const MEASURES: &str = "the whole round trip, in microseconds";
    const HEADINGS: &[&str] = &["size", "round trips", "p50", "p90", "p99", "p99.9", "max"];

    fn cells(&self) -> Vec<String> {
        let times = [self.p50_us, self.p90_us, self.p99_us, self.p999_us, self.max_us];
        let mut cells = vec![size(self.size), self.round_trips.to_string()];
        cells.extend(times.map(|time| format!("{time:.1}")));
        cells
    }
}

impl Row for Throughput {
    const MEASURES: &str = "payload one way, as confirmed by the far end";
    const HEADINGS: &[&str] = &["size", "messages", "messages/s", "MB/s", "Gbit/s"];

    fn cells(&self) -> Vec<String> {
        vec![
            size(self.size),
            self.messages.to_string(),
            format!("{:.1}", self.messages_per_second),
            format!("{:.1}", self.bytes_per_second / 1e6),
            format!("{:.3}", self.bytes_per_second * 8.0 / 1e9),
        ]
    }
}

pub fn line(cells: impl IntoIterator<Item: Display>) -> String {
    cells
        .into_iter()
        .map(|cell| format!("{cell:>COLUMN_WIDTH$} "))
        .collect::<String>()
        .trim_end()
        .into()
}

/// In the largest unit that keeps it exact.
fn size(bytes: u64) -> String {
    let fits = |&(_, unit): &(&str, u64)| bytes >= unit && bytes.is_multiple_of(unit);
    let units = [("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)];
    let (name, unit) = units.into_iter().find(fits).unwrap_or(("B", 1));
    format!("{} {name}", bytes / unit)
}
