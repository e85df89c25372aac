//! Reads the lines of a child that logs as we do, and passes them on with a label.

use std::time::{Duration, Instant};

use outrigger_transport::Address;
use serde_json::Value;
use tracing::Level;

use super::entry::{Entry, Fields, label_pairs, members};
use super::{ANNOUNCEMENT, Format, Label, STATUS_KEY, timestamp};

/// A line that a child wrote to stderr.
pub struct ChildLine {
    pub kind: Kind,
    /// Without the time and the level, or the `error:`.
    pub text: String,
    level: Level,
    time: Option<String>,
    /// A JSON line without its closing brace.
    open_object: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Event,
    /// Where the child listens.
    Announcement,
    /// Why the child ends.
    Last,
    /// Not from our logger: a panic's message, or a library's.
    Stray,
}

impl ChildLine {
    pub fn parse(line: &str, format: Format) -> Self {
        let parsed = match format {
            Format::Text => Self::from_text(line),
            Format::Json => Self::from_json(line),
        };
        parsed.unwrap_or_else(|| Self::new(Kind::Stray, Level::WARN, line))
    }

    fn new(kind: Kind, level: Level, text: &str) -> Self {
        let announces = kind == Kind::Event && text.starts_with(ANNOUNCEMENT);
        let kind = if announces { Kind::Announcement } else { kind };
        Self { kind, text: text.to_owned(), level, time: None, open_object: None }
    }

    fn from_text(line: &str) -> Option<Self> {
        if let Some(text) = line.strip_prefix("error: ") {
            return Some(Self::new(Kind::Last, Level::ERROR, text));
        }
        let (time, rest) = line.split_once(' ').filter(|(time, _)| time.ends_with('Z'))?;
        let (level, text) = rest.trim_start().split_once(' ')?;
        Some(Self {
            time: Some(time.to_owned()),
            ..Self::new(Kind::Event, level.parse().ok()?, text)
        })
    }

    fn from_json(line: &str) -> Option<Self> {
        let object: Value = serde_json::from_str(line).ok()?;
        let level = object["level"].as_str()?.parse().ok()?;
        let kind = if object[STATUS_KEY].is_null() { Kind::Event } else { Kind::Last };
        Some(Self {
            open_object: Some(line.strip_suffix('}')?.to_owned()),
            ..Self::new(kind, level, object["message"].as_str().unwrap_or_default())
        })
    }

    /// Where the child listens, if this line says so.
    pub fn address(&self) -> Option<Address> {
        self.text.strip_prefix(ANNOUNCEMENT)?.parse().ok()
    }

    /// When a line of text was written, less than half a day ago.
    pub fn written_at(&self) -> Option<Instant> {
        Instant::now().checked_sub(age(self.time.as_ref()?, &timestamp())?)
    }

    /// Writes it to our stderr. Only our own last line begins with `error:`.
    pub fn relay(&self, label: &Label) {
        if self.kind == Kind::Announcement && !tracing::enabled!(Level::INFO) {
            return;
        }
        if let Some(object) = &self.open_object {
            return super::write_line(format!("{object},{}}}", members(label_pairs(label))));
        }
        let mut entry = Entry::new(self.level, Some(label), Fields::message(&self.text));
        if let Some(time) = &self.time {
            entry.time.clone_from(time);
        }
        entry.write();
    }
}

fn age(time: &str, now: &str) -> Option<Duration> {
    const DAY: f64 = 86_400.0;
    let time_of_day = |time: &str| {
        let mut parts = time.split_once('T')?.1.split_once('Z')?.0.split(':');
        parts.try_fold(0.0, |sum, part| Some(60.0 * sum + part.parse::<f64>().ok()?))
    };
    let age = (time_of_day(now)? - time_of_day(time)?).rem_euclid(DAY);
    (age < DAY / 2.0).then(|| Duration::from_secs_f64(age))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_has_an_age_also_across_midnight_but_not_from_the_future() {
        let time = "2026-01-01T23:59:59.750000Z";
        assert_eq!(age(time, "2026-01-02T00:01:00.250000Z"), Some(Duration::from_millis(60_500)));
        assert_eq!(age(time, "2026-01-01T23:59:59.500000Z"), None);
    }

    #[test]
    fn each_kind_of_line_is_told_in_both_formats() {
        use Format::{Json, Text};
        for (format, line, kind, text) in [
            (Text, "2026-01-01T00:00:00Z  INFO training step=1", Kind::Event, "training step=1"),
            (Text, "0Z  INFO listening on a:1", Kind::Announcement, "listening on a:1"),
            (Text, "error: no", Kind::Last, "no"),
            (Text, "memory 1 failed", Kind::Stray, "memory 1 failed"),
            (Json, r#"{"level":"warn","message":"hm"}"#, Kind::Event, "hm"),
            (Json, r#"{"level":"error","message":"no","exit_status":2}"#, Kind::Last, "no"),
            (Json, r#"{"level":"warn","mess"#, Kind::Stray, r#"{"level":"warn","mess"#),
            (Json, "[1]", Kind::Stray, "[1]"),
        ] {
            let parsed = ChildLine::parse(line, format);
            assert_eq!((parsed.kind, &*parsed.text), (kind, text));
        }
    }
}
