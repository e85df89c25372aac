//! One value of a table, with the type that its file gives it, and what it means as a number, a
//! time or a key.

pub(super) mod digits;
pub(super) mod key;
pub(super) mod number;
pub(super) mod time;
pub(super) mod truth;

use std::fmt;

use self::number::{DecimalNotation, Parsed};
use self::time::{DateOrder, Time};

/// One cell of a table, with the type that its file declares. Every format of table is read as
/// these values.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Value<'a> {
    Null,
    Boolean(bool),
    Integer(i128),
    Float(f32),
    Double(f64),
    Time(Time),
    /// A value that its file declares to be a string, whatever it looks like.
    String(&'a [u8]),
    /// A field of a text file, which has no type until it is parsed.
    Text(&'a [u8]),
    /// A list with this many items, which [`RowValues::item`] gives one by one.
    List(usize),
}

/// Gives the values of one row of a table, whatever the file's format.
pub(super) trait RowValues {
    fn value(&self, field: usize) -> Value<'_>;

    /// An item of a field whose value is a [`Value::List`].
    fn item(&self, field: usize, index: usize) -> Value<'_>;

    /// The value as the file has it, to be copied to the output.
    fn original(&self, field: usize) -> Value<'_> {
        self.value(field)
    }
}

/// Whether a column holds single values, lists or nested values, as its file declares.
#[derive(Clone, Copy, Debug, PartialEq)]
#[cfg_attr(not(feature = "parquet"), expect(dead_code))]
pub(super) enum Structure {
    Scalar,
    /// Any number of values under one name, as in PaddleRec's format.
    Slot,
    List,
    /// A struct, a map or a list of lists, which can only be left out.
    Nested,
}

/// The type in which a column is copied to a Parquet file of scores.
#[derive(Clone, Copy, Debug, PartialEq)]
#[cfg_attr(not(feature = "parquet"), expect(dead_code))]
pub(crate) enum OutputType {
    Boolean,
    Signed,
    Unsigned,
    Float,
    Double,
    Date,
    Timestamp { has_nanoseconds: bool, is_utc: bool },
    String,
    Binary,
}

/// How one text file writes numbers and dates.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Locale {
    pub notation: DecimalNotation,
    /// `None` until a date such as 31/01/2024 has shown whether the day or the month comes first.
    pub date_order: Option<DateOrder>,
}

impl Locale {
    /// Numbers and dates as programs write them.
    pub const PLAIN: Self = Self { notation: DecimalNotation::POINT, date_order: None };
}

impl Value<'_> {
    /// The value as a number. A time is not one.
    #[inline(always)]
    pub(super) fn number(self, locale: Locale) -> Parsed<f64> {
        match self {
            Self::Text(text) => locale.notation.read(text),
            Self::String(text) => DecimalNotation::POINT.read(text.trim_ascii()),
            Self::Null => Parsed::Missing,
            Self::Boolean(truth) => Parsed::Value(f64::from(u8::from(truth))),
            Self::Integer(integer) => Parsed::Value(
                // Converting 128 bits is a slow library call.
                i64::try_from(integer).map_or_else(|_| integer as f64, |small| small as f64),
            ),
            Self::Float(number) => Parsed::of(number.into()),
            Self::Double(number) => Parsed::of(number),
            Self::Time(_) | Self::List(_) => Parsed::Other,
        }
    }

    pub(super) fn time(self, locale: Locale) -> Parsed<Time> {
        match self {
            Self::Time(time) => Parsed::Value(time),
            // pandas writes NaT, "not a time".
            Self::Text(b"NaT") => Parsed::Missing,
            _ if self.number(locale) == Parsed::Missing => Parsed::Missing,
            Self::Text(text) | Self::String(text) => time::parse(text, locale.date_order),
            _ => Parsed::Other,
        }
    }
}

/// The value as a CSV file would hold it. Bytes that are not text are shown in hexadecimal.
impl fmt::Display for Value<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Null => Ok(()),
            Self::Boolean(truth) => write!(f, "{truth}"),
            Self::Integer(integer) => write!(f, "{integer}"),
            Self::Float(number) => write!(f, "{number:?}"),
            Self::Double(number) => write!(f, "{number:?}"),
            Self::Time(time) => write!(f, "{time}"),
            Self::String(bytes) | Self::Text(bytes) => match str::from_utf8(bytes) {
                Ok(text) => f.write_str(text),
                Err(_) => bytes.iter().try_for_each(|byte| write!(f, "{byte:02x}")),
            },
            Self::List(length) => write!(f, "a list of {length}"),
        }
    }
}

/// A [`Value`] that owns its bytes.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum OwnedValue {
    Scalar(Value<'static>),
    String(Vec<u8>),
}

impl OwnedValue {
    pub fn new(value: Value<'_>) -> Self {
        Self::Scalar(match value {
            Value::String(bytes) | Value::Text(bytes) => return Self::String(bytes.to_vec()),
            Value::Null => Value::Null,
            Value::Boolean(truth) => Value::Boolean(truth),
            Value::Integer(integer) => Value::Integer(integer),
            Value::Float(number) => Value::Float(number),
            Value::Double(number) => Value::Double(number),
            Value::Time(time) => Value::Time(time),
            Value::List(length) => Value::List(length),
        })
    }

    pub fn get(&self) -> Value<'_> {
        match self {
            Self::Scalar(value) => *value,
            Self::String(bytes) => Value::String(bytes),
        }
    }
}

/// The items of a list in a text field: `a b c`, `a|b|c` with that separator, or `[1, 2]` and
/// `['a', 'b']` as Python prints lists.
pub(super) fn split_list<E>(
    text: &[u8],
    separator: Option<char>,
    mut visit: impl FnMut(&[u8]) -> Result<(), E>,
) -> Result<(), E> {
    let text = String::from_utf8_lossy(text);
    let inside_brackets = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']'));
    let separator = match inside_brackets {
        Some(items) if separator.is_none() && items.contains(',') => Some(','),
        _ => separator,
    };
    let is_separator = |character: char| match separator {
        Some(separator) => character == separator,
        None => character.is_ascii_whitespace(),
    };
    for item in inside_brackets.unwrap_or(&text).split(is_separator).map(str::trim_ascii) {
        let item = if inside_brackets.is_some() { item.trim_matches(['\'', '"']) } else { item };
        if !item.is_empty() {
            visit(item.as_bytes())?;
        }
    }
    Ok(())
}
