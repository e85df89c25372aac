//! A log line as data, so that a child can hand it to its supervisor.

use serde::{Deserialize, Serialize};
use serde_json::Value;

/// The rest of a longer line from a child is dropped.
pub(crate) const MAX_LINE_BYTES: usize = 64 << 10;

/// How serious a log line is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum LogLevel {
    Error,
    Warn,
    Info,
    Debug,
    Trace,
}

/// One log line, ready to be written as text or as JSON.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LogRecord {
    /// When the line was logged, in RFC 3339 form. `None` stands for the time at which it is written.
    pub time: Option<String>,
    pub level: LogLevel,
    /// The text form: `span name=value…: message name=value…`.
    pub text: String,
    /// The JSON form: the message and the other fields, in order.
    pub fields: Vec<(String, Value)>,
}

/// Says whose line a record is, where several processes share a log.
#[derive(Clone, Debug)]
pub struct LogLabel {
    pub process: String,
    pub host: String,
}

impl LogRecord {
    /// A record with a message and no other field.
    pub fn message(level: LogLevel, text: &str) -> Self {
        let fields = vec![("message".to_owned(), text.into())];
        Self { time: None, level, text: text.to_owned(), fields }
    }

    /// Cuts the text, and each field, to [`MAX_LINE_BYTES`].
    pub(crate) fn truncated(mut self) -> Self {
        truncate(&mut self.text, MAX_LINE_BYTES);
        for (_, value) in &mut self.fields {
            if let Value::String(text) = value {
                truncate(text, MAX_LINE_BYTES);
            }
        }
        self
    }
}

/// Cuts `text` to at most `bytes`, and marks the cut.
pub(crate) fn truncate(text: &mut String, bytes: usize) {
    if text.len() > bytes {
        text.truncate(text.floor_char_boundary(bytes));
        text.push('…');
    }
}

impl From<tracing::Level> for LogLevel {
    fn from(level: tracing::Level) -> Self {
        match level {
            tracing::Level::ERROR => Self::Error,
            tracing::Level::WARN => Self::Warn,
            tracing::Level::INFO => Self::Info,
            tracing::Level::DEBUG => Self::Debug,
            _ => Self::Trace,
        }
    }
}
