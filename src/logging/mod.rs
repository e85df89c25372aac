//! Everything that goes to stderr: log lines, progress bars, and a failure's last line.
//!
//! Each line is one write, so processes that share a log do not cut into each other. Control
//! characters are escaped, so that a file or a peer can neither forge a line nor drive the terminal.

mod child;
mod entry;

use std::env;
use std::io::{self, IsTerminal, Write as _};
use std::net::SocketAddr;
use std::sync::{LazyLock, OnceLock};

use clap::ValueEnum;
use indicatif::{MultiProgress, ProgressBar, ProgressDrawTarget};
use tracing::span::{Attributes, Id};
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::time::{FormatTime, SystemTime};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};
use tracing_subscriber::registry::{LookupSpan, Scope};
use tracing_subscriber::util::SubscriberInitExt;

use crate::colour::{Colour, Palette};
pub use child::{ChildLine, Kind};
use entry::{Entry, Fields, Span};
use outrigger_cluster::Failure;

/// A level, or a list such as `info,outrigger_transport=debug`.
pub const FILTER_VARIABLE: &str = "OUTRIGGER_LOG";
const ANNOUNCEMENT: &str = "listening on ";
/// Of JSON lines, only a failure's last has it.
const STATUS_KEY: &str = "exit_status";

static BARS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);
static PALETTE: LazyLock<Palette> = LazyLock::new(|| Palette::new(io::stderr().is_terminal()));

static FORMAT: OnceLock<Format> = OnceLock::new();
static LABEL: OnceLock<Label> = OnceLock::new();

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Format {
    Text,
    Json,
}

/// Whose line it is, where several processes share a log.
#[derive(Clone)]
pub struct Label {
    pub process: String,
    pub host: String,
}

pub fn init(format: Format) -> Result<(), Failure> {
    FORMAT.get_or_init(|| format);
    let targets: Targets = filter().parse().map_err(|cause| {
        Failure::usage(format_args!("{FILTER_VARIABLE} is no filter: {cause}; try `debug`"))
    })?;
    tracing_subscriber::registry().with(targets).with(Lines).init();
    Ok(())
}

fn filter() -> String {
    env::var(FILTER_VARIABLE).ok().filter(|filter| !filter.is_empty()).unwrap_or("info".into())
}

/// Our filter, but a child always [announces](announce) itself.
pub fn child_filter() -> String {
    format!("{},{}=info", filter(), module_path!())
}

/// Before [`init`], as when the flags are refused, it goes by the bare arguments.
pub fn format() -> Format {
    FORMAT.get().copied().unwrap_or_else(|| {
        let words: Vec<_> =
            env::args_os().map(|word| word.to_string_lossy().into_owned()).collect();
        let line = words.join("=").replace('-', "_");
        if line.contains("_log_format=json") { Format::Json } else { Format::Text }
    })
}

/// Labels this process's own lines from now on.
pub fn set_label(label: Label) {
    LABEL.get_or_init(|| label);
}

/// Shows `bar` below the log lines, on a terminal only, and never among JSON.
pub fn show_progress(bar: ProgressBar) -> ProgressBar {
    if format() == Format::Text {
        return BARS.add(bar);
    }
    bar.set_draw_target(ProgressDrawTarget::hidden());
    bar
}

/// Logs where the process listens. Scripts and parent processes rely on the wording.
pub fn announce(address: SocketAddr) {
    tracing::info!("{ANNOUNCEMENT}{address}");
}

pub fn timestamp() -> String {
    let mut time = String::new();
    let _ = SystemTime.format_time(&mut Writer::new(&mut time));
    time
}

/// Says why the process ends, whatever the filter.
pub fn last_line(failure: &Failure) {
    let text = &failure.to_string();
    write_line(match format() {
        Format::Text => format!("{} {}", PALETTE.paint(Colour::Red, "error:"), escape(text)),
        Format::Json => {
            let mut entry = Entry::new(Level::ERROR, LABEL.get(), Fields::message(text));
            entry.fields.add(STATUS_KEY, failure.status());
            entry.to_json()
        }
    });
}

/// Writes each event as one line.
struct Lines;

impl<S: Subscriber + for<'a> LookupSpan<'a>> Layer<S> for Lines {
    fn on_new_span(&self, attributes: &Attributes<'_>, id: &Id, context: Context<'_, S>) {
        if let Some(span) = context.span(id) {
            span.extensions_mut()
                .insert(Span { name: span.name(), fields: Fields::of(attributes) });
        }
    }

    fn on_event(&self, event: &Event<'_>, context: Context<'_, S>) {
        let mut entry = Entry::new(*event.metadata().level(), LABEL.get(), Fields::of(event));
        for span in context.event_scope(event).into_iter().flat_map(Scope::from_root) {
            entry.spans.extend(span.extensions().get::<Span>().cloned());
        }
        entry.write();
    }
}

fn write_line(mut line: String) {
    line.push('\n');
    // With stderr gone there is nobody left to tell.
    let _ = BARS.suspend(|| io::stderr().write_all(line.as_bytes()));
}

pub fn escape(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for letter in text.chars() {
        if misleads(letter) {
            escaped.extend(letter.escape_default());
        } else {
            escaped.push(letter);
        }
    }
    escaped
}

/// Unicode's line separators and direction overrides mislead as control characters do.
fn misleads(letter: char) -> bool {
    letter.is_control() || matches!(letter, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_characters_are_escaped_and_other_text_is_kept() {
        assert_eq!(escape("a\nb\u{1b}[2J\u{202e}"), r"a\nb\u{1b}[2J\u{202e}");
        assert_eq!(escape(r#"Zürich "7 µs""#), r#"Zürich "7 µs""#);
    }
}
