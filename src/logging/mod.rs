//! Everything that goes to stderr: log lines, progress bars, and a failure's last line.
//!
//! Each line is one write, so processes that share a log do not cut into each other. A process that
//! a supervisor has started sends its lines to that supervisor instead, which labels and writes them.

mod format;
mod layer;

use std::env;
use std::io::{self, IsTerminal, Write};
use std::sync::{LazyLock, OnceLock};

use clap::ValueEnum;
use indicatif::{MultiProgress, ProgressBar, ProgressDrawTarget};
use outrigger_cluster::log::{LogLabel, LogLevel, LogRecord};
use outrigger_cluster::{Failure, events};
use outrigger_text::colour::{Colour, Palette};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::time::{FormatTime, SystemTime};
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::util::SubscriberInitExt;

use layer::RecordLayer;
pub use outrigger_text::escape;

/// Holds a level, or a list such as `info,outrigger_transport=debug`.
pub const FILTER_VARIABLE: &str = "OUTRIGGER_LOG";

static BARS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);
static PALETTE: LazyLock<Palette> = LazyLock::new(|| Palette::new(io::stderr().is_terminal()));
static FORMAT: OnceLock<LogFormat> = OnceLock::new();
static LABEL: OnceLock<LogLabel> = OnceLock::new();

// The value of `--log_format`. A doc comment here would appear in the help.
#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

pub fn init(format: LogFormat) -> Result<(), Failure> {
    FORMAT.get_or_init(|| format);
    let filter = env::var(FILTER_VARIABLE).ok().filter(|filter| !filter.is_empty());
    let targets: Targets = filter.as_deref().unwrap_or("info").parse().map_err(|cause| {
        Failure::usage(format_args!("{FILTER_VARIABLE} is no filter: {cause}; try `debug`"))
    })?;
    tracing_subscriber::registry().with(targets).with(RecordLayer(log_own)).init();
    Ok(())
}

/// The log's format. If the flags were refused, [`init`] has not run, so this looks at the bare
/// arguments.
fn format() -> LogFormat {
    FORMAT.get().copied().unwrap_or_else(|| {
        let words: Vec<_> =
            env::args_os().map(|word| word.to_string_lossy().into_owned()).collect();
        let line = words.join("=").replace('-', "_");
        if line.contains("_log_format=json") { LogFormat::Json } else { LogFormat::Text }
    })
}

/// Labels this process's own lines from now on.
pub fn set_label(label: LogLabel) {
    LABEL.get_or_init(|| label);
}

/// Shows `bar` below the log lines, on a terminal only, and never among JSON.
pub fn show_progress(bar: ProgressBar) -> ProgressBar {
    if format() == LogFormat::Text {
        return BARS.add(bar);
    }
    bar.set_draw_target(ProgressDrawTarget::hidden());
    bar
}

/// The present time, in RFC 3339 form.
pub fn timestamp() -> String {
    let mut time = String::new();
    let _ = SystemTime.format_time(&mut Writer::new(&mut time));
    time
}

/// Says why the process ends, whatever the filter is.
pub fn last_line(failure: &Failure) {
    if let Some(supervisor) = events::reporter() {
        supervisor.failed(failure);
        return;
    }
    let text = failure.to_string();
    match format() {
        LogFormat::Text => {
            write_line(format!("{} {}", PALETTE.paint(Colour::Red, "error:"), escape(&text)));
        }
        LogFormat::Json => {
            let mut record = LogRecord::message(LogLevel::Error, &text);
            record.fields.push(("exit_status".into(), failure.status().into()));
            write(&record, LABEL.get());
        }
    }
}

/// Writes one record of this process or of a child.
pub fn write(record: &LogRecord, label: Option<&LogLabel>) {
    let time = record.time.clone().unwrap_or_else(timestamp);
    write_line(match format() {
        LogFormat::Text => format::to_text(record, &time, label, *PALETTE),
        LogFormat::Json => format::to_json(record, &time, label),
    });
}

fn log_own(record: LogRecord) {
    match events::reporter() {
        Some(supervisor) => supervisor.log(LogRecord { time: Some(timestamp()), ..record }),
        None => write(&record, LABEL.get()),
    }
}

fn write_line(mut line: String) {
    line.push('\n');
    // If stderr is gone, there is nobody left to tell.
    let _ = BARS.suspend(|| io::stderr().write_all(line.as_bytes()));
}
