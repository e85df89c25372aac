//! Dates and times, whatever their unit or spelling. A time without a zone counts as UTC.

use std::fmt;

use jiff::civil::{self, Date};
use jiff::fmt::temporal::Pieces;
use jiff::tz::Offset;
use jiff::{SignedDuration, Timestamp};

use super::number::Parsed;

pub(crate) const SECONDS_PER_DAY: i64 = 86_400;
const CLOCK_FORMATS: [&str; 4] = ["%H:%M:%S%.f", "%H:%M", "%I:%M:%S %p", "%I:%M %p"];
const MONTH_NAME_FORMATS: [&str; 6] =
    ["%d-%b-%Y", "%d %b %Y", "%d %B %Y", "%b %d, %Y", "%B %d, %Y", "%b %d %Y"];

/// A point in time or a span of time, with nanosecond precision.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Time {
    /// The time since the start of 1970, or the length of a span.
    pub elapsed: SignedDuration,
    pub kind: TimeKind,
}

/// Decides how a [`Time`] is printed. The kind does not change a time's number or key.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum TimeKind {
    Date,
    Timestamp,
    /// A time of day, or a duration.
    Span,
}

/// Whether a file writes 31 January as 31/01 or as 01/31.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(in crate::data) enum DateOrder {
    DayFirst,
    MonthFirst,
}

impl Time {
    pub fn seconds(self) -> f64 {
        self.elapsed.as_secs_f64()
    }

    /// The same time, which prints as its date if it is a midnight.
    pub fn with_midnight_as_date(self) -> Self {
        let is_midnight = self.kind == TimeKind::Timestamp
            && self.elapsed.subsec_nanos() == 0
            && self.elapsed.as_secs() % SECONDS_PER_DAY == 0;
        if is_midnight { Self { kind: TimeKind::Date, ..self } } else { self }
    }
}

impl fmt::Display for Time {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let timestamp = Timestamp::UNIX_EPOCH.checked_add(self.elapsed);
        match (self.kind, timestamp.map(|timestamp| Offset::UTC.to_datetime(timestamp))) {
            (TimeKind::Date, Ok(moment)) => write!(f, "{}", moment.date()),
            (TimeKind::Timestamp, Ok(moment)) => write!(f, "{moment}"),
            _ => write!(f, "{}", self.seconds()),
        }
    }
}

/// Reads ISO 8601, and the dates that spreadsheets write, with a time of day or without.
pub(in crate::data) fn parse(text: &[u8], order: Option<DateOrder>) -> Parsed<Time> {
    let Some(text) = str::from_utf8(text).ok().filter(|_| may_be_time(text)) else {
        return Parsed::Other;
    };
    let text = text.strip_suffix(" UTC").unwrap_or(text);
    if let Some(time) = parse_iso(text) {
        return Parsed::Value(time);
    }
    let (date, clock) = split_clock(text);
    let clock = clock.map(|clock| {
        CLOCK_FORMATS.iter().find_map(|format| civil::Time::strptime(format, clock).ok())
    });
    match (date, clock) {
        (_, Some(None)) => Parsed::Other,
        // With no seconds, 12:30 may as well be a score or a ratio.
        ("", Some(Some(clock))) if text.matches(':').count() == 2 => Parsed::Value(Time {
            elapsed: clock.duration_since(civil::Time::midnight()),
            kind: TimeKind::Span,
        }),
        (date, clock) => match parse_date(date, order) {
            Parsed::Value(date) => Parsed::Value(time_from_parts(date, clock.flatten(), 0)),
            Parsed::Ambiguous => Parsed::Ambiguous,
            Parsed::Missing | Parsed::Other => Parsed::Other,
        },
    }
}

/// The order of day and month, if the date allows only one, as 31/01/2024 does.
pub(in crate::data) fn date_order(text: &[u8]) -> Option<DateOrder> {
    let text = str::from_utf8(text).ok().filter(|_| may_be_time(text))?;
    match numeric_date(split_clock(text).0)? {
        ([13..=31, 1..=12, 1900..2200], '/' | '-') => Some(DateOrder::DayFirst),
        ([1..=12, 13..=31, 1900..2200], '/' | '-') => Some(DateOrder::MonthFirst),
        _ => None,
    }
}

/// Rules out most words at once, since the parsers are slow to fail.
fn may_be_time(text: &[u8]) -> bool {
    let digits = text.iter().take_while(|byte| byte.is_ascii_digit()).count();
    (6..=48).contains(&text.len())
        && match digits {
            0 => {
                text.contains(&b' ') && text.iter().filter(|byte| byte.is_ascii_digit()).count() > 4
            }
            1..=4 => b"-/.: ".contains(&text[digits]),
            _ => false,
        }
}

fn parse_iso(text: &str) -> Option<Time> {
    if !matches!(text.as_bytes(), [_, _, _, _, b'-', _, _, b'-', _, _, ..]) {
        return None;
    }
    // Ruby and Go put a space before the offset.
    let joined = text.rsplit_once(' ').filter(|(_, offset)| offset.starts_with(['+', '-']));
    let joined = joined.map(|(moment, offset)| [moment, offset].concat());
    let pieces = Pieces::parse(joined.as_deref().unwrap_or(text)).ok()?;
    Some(time_from_parts(
        pieces.date(),
        pieces.time(),
        pieces.to_numeric_offset().map_or(0, Offset::seconds),
    ))
}

/// The time of a local date and time of day, in a zone that is `offset_seconds` ahead of UTC.
fn time_from_parts(date: Date, clock: Option<civil::Time>, offset_seconds: i32) -> Time {
    let moment = date.to_datetime(clock.unwrap_or(civil::Time::midnight()));
    let local = moment.duration_since(civil::datetime(1970, 1, 1, 0, 0, 0, 0));
    Time {
        elapsed: local - SignedDuration::from_secs(offset_seconds.into()),
        kind: if clock.is_some() { TimeKind::Timestamp } else { TimeKind::Date },
    }
}

/// Splits text into the date, which may be empty, and the time of day after it.
fn split_clock(text: &str) -> (&str, Option<&str>) {
    let Some(colon) = text.find(':') else { return (text, None) };
    let start = text[..colon].rfind(' ').map_or(0, |space| space + 1);
    (text[..start].trim_end_matches([' ', ',']), Some(&text[start..]))
}

/// Splits a date such as 31/01/2024 into its three numbers and the character between them.
fn numeric_date(text: &str) -> Option<([i16; 3], char)> {
    let separator = text.chars().find(|character| "/.-".contains(*character))?;
    let mut numbers = text.split(separator).map(|number| number.parse().ok());
    let date = [numbers.next()??, numbers.next()??, numbers.next()??];
    numbers.next().is_none().then_some((date, separator))
}

fn parse_date(text: &str, order: Option<DateOrder>) -> Parsed<Date> {
    let date = |year: i16, month: i16, day: i16| {
        Date::new(year, month.try_into().ok()?, day.try_into().ok()?).ok()
    };
    let found = match numeric_date(text) {
        Some(([year @ 1900..2200, month, day], _)) => date(year, month, day),
        Some(([day, month, year @ 1900..2200], '.')) => date(year, month, day),
        Some(([first, second, year @ 1900..2200], _)) => {
            match (date(year, second, first), date(year, first, second), order) {
                (day_first, _, Some(DateOrder::DayFirst)) => day_first,
                (_, month_first, Some(DateOrder::MonthFirst)) => month_first,
                (Some(one), Some(other), None) if one != other => return Parsed::Ambiguous,
                (one, other, None) => one.or(other),
            }
        }
        // The year has two digits, so it may be the first number or the last.
        Some(([0..100, 1..=31, 0..100], '/')) => return Parsed::Ambiguous,
        Some(_) => None,
        None => MONTH_NAME_FORMATS.iter().find_map(|format| Date::strptime(format, text).ok()),
    };
    found.filter(|date| date.year() >= 1900).map_or(Parsed::Other, Parsed::Value)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn seconds(text: &str, order: Option<DateOrder>) -> Parsed<f64> {
        match parse(text.as_bytes(), order) {
            Parsed::Value(time) => Parsed::Value(time.seconds()),
            Parsed::Ambiguous => Parsed::Ambiguous,
            Parsed::Missing | Parsed::Other => Parsed::Other,
        }
    }

    #[test]
    fn a_time_means_the_same_in_every_spelling() {
        // From `date -u -d 2024-01-31 +%s`.
        const DAY: f64 = 1_706_659_200.0;
        for text in [
            "2024-01-31",
            "2024/1/31",
            "31.01.2024",
            "1/31/2024",
            "31-Jan-2024",
            "January 31, 2024",
        ] {
            assert_eq!(seconds(text, None), Parsed::Value(DAY), "{text}");
        }
        for text in [
            "2024-01-31T13:30:00Z",
            "2024-01-31 13:30",
            "2024-01-31 13:30:00.000 UTC",
            "2024-01-31 15:30:00 +0200",
            "31.01.2024 13:30",
            "1/31/2024 1:30 PM",
        ] {
            assert_eq!(seconds(text, None), Parsed::Value(DAY + 48_600.0), "{text}");
        }
        assert_eq!(seconds("13:30:00.5", None), Parsed::Value(48_600.5));
    }

    #[test]
    fn a_date_with_two_readings_needs_the_order_of_another() {
        assert_eq!(seconds("01/02/1970", None), Parsed::Ambiguous);
        assert_eq!(seconds("01/02/1970", date_order(b"13/01/2024")), Parsed::Value(2_678_400.0));
        assert_eq!(seconds("01/02/1970", date_order(b"01/13/2024")), Parsed::Value(86_400.0));
    }

    #[test]
    fn codes_are_not_times() {
        for text in
            ["10.0.0.1", "1.10.24", "555-123-4567", "2024-13-45", "12:30 x", "New York 10001"]
        {
            assert_eq!(seconds(text, None), Parsed::Other, "{text}");
        }
    }
}
