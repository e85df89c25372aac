//! A job's status as a table for people. However large the job is, the table fits a screen.

use std::cmp::Reverse;
use std::time::Duration;

use outrigger_pserver::status::ShardStatus;
use outrigger_text::units;
use outrigger_transport::Setting;

use super::shard::{ShardView, answered, connected, rows_of, stage_name};
use super::verdict::{self, JobDiagnosis, JobState};
use super::{lateness, names};
use outrigger_text::colour::Colour;

const HEADINGS: [&str; 8] =
    ["shard", "address", "step", "checkpoint", "memory", "rows", "ranks", "state"];
/// A job with more shards than this shows only `SHOWN_SHARDS` of them.
const MAX_ROWS: usize = 16;
const SHOWN_SHARDS: usize = 10;
/// How many of the slowest ranks are named.
const SHOWN_SLOW_RANKS: usize = 3;

type Line = (Colour, String);
type Row = (Colour, [String; HEADINGS.len()]);

/// The table's lines, each with its colour. `shows_all` gives a row to every shard of a large job.
pub fn to_lines(shards: &[ShardView], diagnosis: &JobDiagnosis, shows_all: bool) -> Vec<Line> {
    let shown = if shows_all { shards.iter().collect() } else { shards_to_show(shards, diagnosis) };
    let mut rows = vec![(Colour::Bold, HEADINGS.map(String::from))];
    rows.extend(shown.iter().map(|shard| row(shard)));
    if answered(shards).count() > 1 {
        rows.push(total(shards));
    }
    let mut lines = align(&rows);
    if shown.len() < shards.len() {
        let (shown, all) = (shown.len(), shards.len());
        let text = format!(
            "{shown} of {all} shards: the troubled, then the largest; see {}",
            Setting("all")
        );
        lines.push((Colour::Dim, text));
    }
    lines.push((Colour::Plain, String::new()));
    lines.extend(timing_lines(shards).map(|text| (Colour::Plain, text)));
    lines.extend(
        verdict::list_mismatch(shards)
            .map(|list_mismatch| (Colour::Yellow, format!("Note: {list_mismatch}"))),
    );
    let colour = match diagnosis.state {
        JobState::Training | JobState::Finished => Colour::Green,
        JobState::Waiting => Colour::Yellow,
        _ => Colour::Red,
    };
    lines.push((colour, format!("{:?}: {}", diagnosis.state, diagnosis.summary)));
    lines
}

/// The shards that get a row: those with trouble, and then the largest.
fn shards_to_show<'a>(shards: &'a [ShardView], diagnosis: &JobDiagnosis) -> Vec<&'a ShardView> {
    let mut shown: Vec<_> = shards.iter().collect();
    if shown.len() > MAX_ROWS {
        // While a job is training, the shards that a step waits for differ at each poll.
        let is_blamed = |shard: &ShardView| {
            diagnosis.state != JobState::Training && diagnosis.shards.contains(&shard.number)
        };
        // The blamed shards come first, then the unreachable ones, then those with the fewest
        // connected ranks and the most memory.
        shown.sort_by_key(|shard| {
            let status = shard.status.as_ref().ok();
            (!is_blamed(shard), status.map(|status| (connected(status), Reverse(status.memory))))
        });
        shown.truncate(SHOWN_SHARDS);
    }
    shown.sort_by_key(|shard| shard.number);
    shown
}

fn row(shard: &ShardView) -> Row {
    let (number, address) = (shard.number.to_string(), shard.address.to_string());
    let status = match &shard.status {
        Ok(status) => status,
        Err(silence) => {
            let [a, b, c, d, e] = ["-"; 5].map(String::from);
            return (Colour::Red, [number, address, a, b, c, d, e, silence.reason.clone()]);
        }
    };
    let number_or_dash =
        |number: Option<u64>| number.map_or("-".to_owned(), |number| number.to_string());
    let ranks = format!("{}/{}", connected(status), status.ranks.len());
    let (step, checkpoint) = (number_or_dash(status.step), number_or_dash(status.checkpoint));
    let (memory, rows) = (units::memory(status.memory), with_thousands_separators(rows_of(status)));
    let state = stage_name(&status.stage).to_owned();
    (Colour::Plain, [number, address, step, checkpoint, memory, rows, ranks, state])
}

/// The row that sums up all shards.
fn total(shards: &[ShardView]) -> Row {
    let statuses = answered(shards).map(|(_, status)| status);
    let span = |field: fn(&ShardStatus) -> Option<u64>| {
        let values = statuses.clone().filter_map(field);
        match values.clone().min().zip(values.max()) {
            Some((min, max)) if min < max => format!("{min}-{max}"),
            Some((same, _)) => same.to_string(),
            None => "-".to_owned(),
        }
    };
    let sum =
        |field: fn(&ShardStatus) -> u64| statuses.clone().map(field).fold(0, u64::saturating_add);
    let cells = [
        "all".to_owned(),
        format!("{} of {} answer", statuses.clone().count(), shards.len()),
        span(|status| status.step),
        span(|status| status.checkpoint),
        units::memory(sum(|status| status.memory)),
        with_thousands_separators(sum(rows_of)),
        String::new(),
        String::new(),
    ];
    (Colour::Bold, cells)
}

fn align(rows: &[Row]) -> Vec<Line> {
    let width = |column: usize| rows.iter().map(|row| row.1[column].chars().count()).max();
    let widths: Vec<_> = (0..HEADINGS.len()).filter_map(width).collect();
    let pad = |(column, cell): (usize, &String)| match HEADINGS[column] {
        "address" => format!("{cell:<0$}", widths[column]),
        "state" => cell.clone(),
        _ => format!("{cell:>0$}", widths[column]),
    };
    let line = |(colour, cells): &Row| {
        let cells: Vec<_> = cells.iter().enumerate().map(pad).collect();
        (*colour, cells.join("  ").trim_end().to_owned())
    };
    rows.iter().map(line).collect()
}

/// The step time, and the ranks that are later than the others.
fn timing_lines(shards: &[ShardView]) -> impl Iterator<Item = String> {
    let time = |seconds: f64| units::time(seconds * 1e6);
    let step = lateness::step_time(shards).as_ref().map(Duration::as_secs_f64);
    let late =
        lateness::ranking(shards).into_iter().filter(|late| late.seconds_behind_others > 0.0);
    let slowest = late.take(SHOWN_SLOW_RANKS).enumerate().map(move |(place, late)| {
        format!(
            "{:8} {} pushes {} after the others, and last in {:.0}% of steps",
            if place == 0 { "Slowest:" } else { "" },
            names::ranks(&[late.rank], shards),
            time(late.seconds_behind_others),
            100.0 * late.last_share
        )
    });
    step.map(|step| format!("Recent steps took {} each", time(step))).into_iter().chain(slowest)
}

/// Formats a number with thousands separators, such as `1,234,567`.
fn with_thousands_separators(number: u64) -> String {
    match number / 1000 {
        0 => number.to_string(),
        thousands => format!("{},{:03}", with_thousands_separators(thousands), number % 1000),
    }
}
