//! What a value means as a label.

use std::fmt::Write;

use super::normalise::normalised;
use super::record::{Record, RowError};
use super::schema::Label;
use super::value::number::{EXACT_IN_DOUBLE, ExactInteger, Parsed};
use super::value::truth::{TRUTH_WORDS, truth};
use super::value::{Locale, Value};
use crate::error::quoted;
use crate::option_names::IGNORE;

/// Whether a value gives no label. Other missing values, such as `NA`, may name a class.
pub(super) fn is_missing_label(value: Value<'_>) -> bool {
    match value {
        Value::Text(text) | Value::String(text) => {
            let text = text.trim_ascii();
            matches!(text, b"" | b"?") || text.eq_ignore_ascii_case(b"nan")
        }
        _ => value.number(Locale::PLAIN) == Parsed::Missing,
    }
}

/// Sets the record's label or target from a value. A class's label gets one spelling, so that `1`,
/// `+1` and `1.0` are the same class.
pub(super) fn read_label(
    value: Value<'_>,
    kind: Label,
    locale: Locale,
    record: &mut Record,
) -> Result<(), RowError> {
    let text = match value {
        Value::Text(text) | Value::String(text) => text.trim_ascii(),
        _ => b"",
    };
    let label = &mut record.label;
    match (kind, value.number(locale)) {
        (Label::None, _) => return Ok(()),
        (_, Parsed::Ambiguous) => return Err(RowError::ambiguous_number(value)),
        (_, Parsed::Missing) if is_missing_label(value) => {
            let problem = "the label is missing; fill it in, or remove the line";
            return Err(RowError::BadLine(problem.to_owned()));
        }
        (Label::Number, Parsed::Value(number)) if (number as f32).is_finite() => {
            record.target = number as f32
        }
        // Formatting a number is slow, and most labels are one digit.
        (Label::Classes | Label::Positive, Parsed::Value(digit @ 0.0..10.0))
            if f64::from(digit as u8) == digit =>
        {
            label.push((b'0' + digit as u8).into())
        }
        (Label::Classes | Label::Positive, Parsed::Value(number)) if number.is_finite() => {
            match value {
                Value::Float(number) => write!(label, "{number}"),
                // A double would merge classes that are long ids.
                Value::Integer(id) => write!(label, "{id}"),
                _ if number.abs() >= EXACT_IN_DOUBLE
                    && let Some(id) = ExactInteger::parse(text) =>
                {
                    write!(label, "{}", id.value)
                }
                _ => write!(label, "{number}"),
            }
            .expect("writing to a String cannot fail");
        }
        (Label::Classes | Label::Positive, Parsed::Missing | Parsed::Other) if !text.is_empty() => {
            let mut words = TRUTH_WORDS.as_flattened().iter().filter(|word| word.len() > 1);
            match words.find(|word| text.eq_ignore_ascii_case(word.as_bytes())) {
                Some(word) => label.push_str(word),
                None => label.push_str(&normalised(&Value::Text(text).to_string())),
            }
        }
        _ => {
            let label = quoted(value.to_string());
            return Err(format!(
                "the label {label} is not a finite number; correct or remove the line"
            )
            .into());
        }
    }
    if kind == Label::Positive && truth(&record.label) != Some(true) {
        return Err(format!(
            "the label is {}, but an in_batch loss takes every row for a right pair; remove the \
             rows that are not, or if all of them are, name the label's column in {IGNORE}",
            quoted(&record.label)
        )
        .into());
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn labels_have_one_spelling() {
        for (value, spelling) in [
            (Value::Text(b"+1"), "1"),
            (Value::Text(b"1.0"), "1"),
            (Value::Text(b"-0"), "0"),
            (Value::Text(b"TRUE"), "true"),
            (Value::Text(b">50K"), ">50K"),
            (Value::Text(b"NA"), "NA"),
            (Value::String(b"1"), "1"),
            (Value::Text(b"1234567890123456789"), "1234567890123456789"),
            (Value::Integer(1234567890123456789), "1234567890123456789"),
            (Value::Boolean(true), "1"),
            (Value::Float(-1.0), "-1"),
        ] {
            let mut record = Record::default();
            read_label(value, Label::Classes, Locale::PLAIN, &mut record).unwrap();
            assert_eq!(record.label, spelling);
        }
    }
}
