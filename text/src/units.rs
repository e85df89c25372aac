//! Formats figures for people. Sizes use binary units, and rates use decimal units, as network
//! cards do.

/// Formats a size in the largest unit that keeps it exact, as in `4 KiB` or `4097 B`.
pub fn size(bytes: u64) -> String {
    let is_exact_in = |&(_, unit): &(&str, u64)| bytes >= unit && bytes.is_multiple_of(unit);
    let units = [("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)];
    let (name, unit) = units.into_iter().find(is_exact_in).unwrap_or(("B", 1));
    format!("{} {name}", bytes / unit)
}

/// Formats an amount of memory, as in `1.50 GiB`.
pub fn memory(bytes: u64) -> String {
    scaled(bytes as f64, 1024.0, &[" B", " KiB", " MiB", " GiB", " TiB"])
}

/// Formats a transfer rate, as in `2.50 GB/s`.
pub fn rate(bytes_per_second: f64) -> String {
    scaled(bytes_per_second, 1000.0, &[" B/s", " kB/s", " MB/s", " GB/s", " TB/s"])
}

/// Formats a short duration, as in `12.3 ms`.
pub fn time(microseconds: f64) -> String {
    scaled(microseconds, 1000.0, &[" µs", " ms", " s"])
}

/// Formats a count, as in `1.20 M`.
pub fn count(count: f64) -> String {
    scaled(count, 1000.0, &["", " k", " M", " G"])
}

/// Formats a share of 1 as a percentage, as in `12.5%`.
pub fn percent(share: f64) -> String {
    format!("{}%", three_digits(100.0 * share))
}

/// Formats a long duration, as in `1:02:03`, with tenths of a second if there are any.
pub fn clock(seconds: f64) -> String {
    let tenths = (seconds * 10.0).round() as u64;
    let (whole, tenth) = (tenths / 10, tenths % 10);
    let fraction = if tenth == 0 { String::new() } else { format!(".{tenth}") };
    format!("{}:{:02}:{:02}{fraction}", whole / 3600, whole / 60 % 60, whole % 60)
}

/// Formats a count with its noun, as in `1 stall` or `2 stalls`.
pub fn plural(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// The first few items and a count of the rest, as `a, b, c, d and 3 more`.
pub fn list(items: &[impl std::fmt::Display]) -> String {
    let shown: Vec<_> = items.iter().take(4).map(ToString::to_string).collect();
    match items.len() - shown.len() {
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}

/// Formats `value` in the largest of `units` that suits it. Each unit is `step` times the one
/// before.
fn scaled(mut value: f64, step: f64, units: &[&str]) -> String {
    let mut unit = 0;
    while value >= step - 0.5 && unit + 1 < units.len() {
        value /= step;
        unit += 1;
    }
    format!("{}{}", three_digits(value), units[unit])
}

/// Formats a number with as many decimals as make three digits.
pub fn three_digits(value: f64) -> String {
    match value {
        0.0 => "0".into(),
        ..0.09995 => format!("{value:.3}"),
        ..9.995 => format!("{value:.2}"),
        ..99.95 => format!("{value:.1}"),
        _ => format!("{value:.0}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_figure_keeps_three_digits_and_rounds_into_the_next_unit() {
        assert_eq!(
            [12.34, 999.4, 999.6, 2e9].map(time),
            ["12.3 µs", "999 µs", "1.00 ms", "2000 s"]
        );
        assert_eq!([0.0, 2.5e9].map(rate), ["0 B/s", "2.50 GB/s"]);
        assert_eq!([0, 4096, 4097].map(size), ["0 B", "4 KiB", "4097 B"]);
        assert_eq!([0.5, 59.99, 90_061.0].map(clock), ["0:00:00.5", "0:01:00", "25:01:01"]);
    }
}
