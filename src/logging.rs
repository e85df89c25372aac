//! Everything that goes to stderr: log lines, progress bars, and a failure's last line.
//!
//! Each line is one write, so processes that share a log do not cut into each other. Control
//! characters are escaped, so that a file or a peer can neither forge a line nor drive the terminal.

use std::env;
use std::fmt::{self, Write as _};
use std::io::{self, IsTerminal, Write as _};
use std::net::SocketAddr;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use indicatif::{MultiProgress, ProgressBar};
use outrigger_transport::Address;
use tracing::field::Field;
use tracing::span::{Attributes, Id};
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::field::RecordFields;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::time::{FormatTime, SystemTime};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};
use tracing_subscriber::registry::{LookupSpan, Scope};
use tracing_subscriber::util::SubscriberInitExt;

use crate::failure::Failure;
use crate::output::{Colour, Palette};

/// A level, or a list such as `info,outrigger_transport=debug`.
pub const FILTER_VARIABLE: &str = "OUTRIGGER_LOG";
const ANNOUNCEMENT: &str = "listening on ";

static BARS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);
static PALETTE: LazyLock<Palette> = LazyLock::new(|| Palette::new(io::stderr().is_terminal()));

pub fn init() -> Result<(), Failure> {
    let filter = env::var(FILTER_VARIABLE).ok().filter(|filter| !filter.is_empty());
    let targets: Targets = filter.as_deref().unwrap_or("info").parse().map_err(|cause| {
        Failure::usage(format_args!("{FILTER_VARIABLE} is no filter: {cause}; try `debug`"))
    })?;
    tracing_subscriber::registry().with(targets).with(Lines).init();
    Ok(())
}

/// Shows `bar` below the log lines, on a terminal only.
pub fn show_progress(bar: ProgressBar) -> ProgressBar {
    BARS.add(bar)
}

/// Logs where the process listens. Scripts and parent processes rely on the wording.
pub fn announce(address: SocketAddr) {
    tracing::info!("{ANNOUNCEMENT}{address}");
}

/// The address in the [text](text_of) of a line that [`announce`] wrote.
pub fn announced_address(text: &str) -> Option<Address> {
    text.strip_prefix(ANNOUNCEMENT)?.parse().ok()
}

/// Another of our processes' lines, without the time and the level, or the `error:`.
pub fn text_of(line: &str) -> &str {
    let logged = || {
        let (level, text) = line.split_once(' ')?.1.trim_start().split_once(' ')?;
        level.parse::<Level>().ok().map(|_| text)
    };
    line.strip_prefix("error: ").or_else(logged).unwrap_or(line)
}

/// When another of our processes wrote a line, less than half a day ago.
pub fn time_of(line: &str) -> Option<Instant> {
    let age = age(line, &timestamp())?;
    Instant::now().checked_sub(age)
}

fn age(line: &str, now: &str) -> Option<Duration> {
    const DAY: f64 = 86_400.0;
    let time_of_day = |line: &str| {
        let mut parts = line.split_once('T')?.1.split_once('Z')?.0.split(':');
        parts.try_fold(0.0, |sum, part| Some(60.0 * sum + part.parse::<f64>().ok()?))
    };
    let age = (time_of_day(now)? - time_of_day(line)?).rem_euclid(DAY);
    (age < DAY / 2.0).then(|| Duration::from_secs_f64(age))
}

pub fn timestamp() -> String {
    let mut time = String::new();
    let _ = SystemTime.format_time(&mut Writer::new(&mut time));
    time
}

/// Says why the process ends, whatever the filter.
pub fn last_line(text: &str) {
    write_line(format!("{} {}", PALETTE.paint(Colour::Red, "error:"), escape(text)));
}

/// An event as `TIME LEVEL span name=value…: message name=value…`.
struct Lines;

/// What a span adds to each line within it.
struct Prefix(String);

impl<S: Subscriber + for<'a> LookupSpan<'a>> Layer<S> for Lines {
    fn on_new_span(&self, attributes: &Attributes<'_>, id: &Id, context: Context<'_, S>) {
        if let Some(span) = context.span(id) {
            let prefix = format!(" {}{}:", span.name(), fields(attributes));
            span.extensions_mut().insert(Prefix(prefix));
        }
    }

    fn on_event(&self, event: &Event<'_>, context: Context<'_, S>) {
        let time = timestamp();
        let mut text = String::new();
        for span in context.event_scope(event).into_iter().flat_map(Scope::from_root) {
            text.extend(span.extensions().get::<Prefix>().map(|prefix| prefix.0.as_str()));
        }
        text += &fields(event);
        let level = *event.metadata().level();
        let colour = match level {
            Level::ERROR => Colour::Red,
            Level::WARN => Colour::Yellow,
            Level::INFO => Colour::Green,
            _ => Colour::Dim,
        };
        let time = PALETTE.paint(Colour::Dim, time);
        let level = PALETTE.paint(colour, format_args!("{level:>5}"));
        write_line(format!("{time} {level}{}", escape(&text)));
    }
}

fn fields(source: &impl RecordFields) -> String {
    let mut text = String::new();
    source.record(&mut |field: &Field, value: &dyn fmt::Debug| {
        let _ = match field.name() {
            "message" => write!(text, " {value:?}"),
            name => write!(text, " {name}={value:?}"),
        };
    });
    text
}

fn write_line(mut line: String) {
    line.push('\n');
    // With stderr gone there is nobody left to tell.
    let _ = BARS.suspend(|| io::stderr().write_all(line.as_bytes()));
}

pub fn escape(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for letter in text.chars() {
        // Unicode's line separators and direction overrides mislead as control characters do.
        if letter.is_control()
            || matches!(letter, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
        {
            escaped.extend(letter.escape_default());
        } else {
            escaped.push(letter);
        }
    }
    escaped
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_has_an_age_also_across_midnight_but_not_from_the_future() {
        let line = "2026-01-01T23:59:59.750000Z  INFO training";
        assert_eq!(age(line, "2026-01-02T00:01:00.250000Z"), Some(Duration::from_millis(60_500)));
        assert_eq!(age(line, "2026-01-01T23:59:59.500000Z"), None);
    }

    #[test]
    fn control_characters_are_escaped_and_other_text_is_kept() {
        assert_eq!(escape("a\nb\u{1b}[2J\u{202e}"), r"a\nb\u{1b}[2J\u{202e}");
        assert_eq!(escape(r#"Zürich "7 µs""#), r#"Zürich "7 µs""#);
    }
}
