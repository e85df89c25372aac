//! The key of a category: a hash of its value, which is first brought into one canonical spelling.

use std::io::Write;

use twox_hash::XxHash3_64;

use super::digits::Digits;
use super::number::{EXACT_IN_DOUBLE, ExactInteger, Parsed, is_integer, is_whole};
use super::{Locale, Value};
use crate::data::normalise::{normalised, unquoted};
use crate::data::schema::{Fractions, ValueType};

/// The hash of no bytes, which is the key of a missing value.
pub(crate) const MISSING_KEY: u64 = 0x2d06_8005_38d3_94c2;
/// Every whole number below this has a 32-bit float of its own.
pub(in crate::data) const EXACT_IN_FLOAT: f64 = (1u32 << f32::MANTISSA_DIGITS) as f64;

/// Why a value has no key.
#[derive(Debug, PartialEq)]
pub(in crate::data) enum KeyError {
    /// An id has passed through a float that is too small for its digits.
    Rounded,
    /// The date's file does not show whether the day or the month comes first.
    AmbiguousDate,
    /// The number's file does not show whether its mark begins a fraction or separates thousands.
    AmbiguousNumber,
    /// The value is a float, which does not say whether it was `1.1` or `1.10`.
    NoDigits,
    /// The value is a list, where one category is expected.
    List,
}

#[inline(always)]
pub(in crate::data) fn hash(spelling: &[u8]) -> u64 {
    XxHash3_64::oneshot(spelling)
}

/// Whether text in a column of strings is already in its canonical spelling. That holds unless the
/// text is a truth value or NaN, or has a sign, a point, a space, a quote or an accent.
#[inline(always)]
pub(in crate::data) fn is_plain_word(text: &[u8]) -> bool {
    const ONE_IN_EACH_BYTE: u64 = u64::MAX / 255;
    // The sum sets a byte's top bit if the byte is above '.'. A byte that is not ASCII has that bit
    // set already.
    let are_plain = |word: u64| {
        word.wrapping_add(ONE_IN_EACH_BYTE * u64::from(0x7f - b'.'))
            & !word
            & (ONE_IN_EACH_BYTE * 0x80)
            == ONE_IN_EACH_BYTE * 0x80
    };
    let half = |bytes: &[u8; 4]| u64::from(u32::from_ne_bytes(*bytes));
    // Test eight bytes at a time, with overlap at the end. Text of up to five bytes is tested byte
    // by byte, and may be a truth value or NaN.
    match (text.last_chunk(), text.first_chunk().zip(text.last_chunk())) {
        (Some(last), _) => {
            let before_last = text[..text.len() - 1].as_chunks().0;
            are_plain(u64::from_ne_bytes(*last))
                && before_last.iter().all(|bytes| are_plain(u64::from_ne_bytes(*bytes)))
        }
        (None, Some((first, last))) if text.len() > 5 => are_plain(half(first) << 32 | half(last)),
        _ => {
            text.iter().all(|&byte| byte as i8 > b'.' as i8)
                && !matches!(
                    text,
                    b"TRUE" | b"True" | b"FALSE" | b"False" | b"NaN" | b"nan" | b"NAN"
                )
        }
    }
}

/// Whether text in a column of integers is already in its canonical spelling.
#[inline]
pub(in crate::data) fn is_plain_id(text: &[u8]) -> bool {
    is_integer(text) && !text.starts_with(b"0") && !text.starts_with(b"-0")
}

/// Like [`spelling`], for a column that may have a rule for its `fractions`.
pub(in crate::data) fn spelling_with_fractions<'a>(
    value: Value<'a>,
    column: ValueType,
    fractions: Option<Fractions>,
    locale: Locale,
    buffer: &'a mut Vec<u8>,
) -> Result<&'a [u8], KeyError> {
    let Some(fractions) = fractions else { return spelling(value, column, locale, buffer) };
    let (text, notation) = match value {
        Value::Text(text) => (text, locale.notation),
        Value::String(text) => (unquoted(text), Locale::PLAIN.notation),
        _ => (&[][..], locale.notation),
    };
    let is_fraction = |number: f64| number.is_finite() && !is_whole(number);
    buffer.clear();
    let value = match (fractions, Digits::parse(text, notation)) {
        (Fractions::Digits, Some(digits)) => {
            digits.write(buffer);
            return Ok(buffer);
        }
        (Fractions::Digits, None) => match (value, value.number(locale)) {
            (Value::Float(_) | Value::Double(_), Parsed::Value(_)) => {
                return Err(KeyError::NoDigits);
            }
            _ => value,
        },
        (Fractions::Value, Some(digits)) => {
            digits.write(buffer);
            // A long whole number keeps digits that its double would lose.
            let whole = ExactInteger::parse(buffer);
            buffer.clear();
            whole.map_or_else(|| Value::Double(digits.value()), |id| Value::Integer(id.value))
        }
        // Only a column of numbers has exponents and thousands separators.
        (Fractions::Value, None) if column == ValueType::Float => match notation.read(text) {
            Parsed::Value(number) if is_fraction(number) => Value::Double(number),
            Parsed::Ambiguous => return Err(KeyError::AmbiguousNumber),
            _ => value,
        },
        (Fractions::Value, None) => value,
    };
    // A float prints the fewest digits that give it back, and no exponent.
    let written = match value {
        Value::Float(number) if is_fraction(number.into()) => write!(buffer, "{number}"),
        Value::Double(number) if is_fraction(number) => write!(buffer, "{number}"),
        _ => return spelling(value, column, locale, buffer),
    };
    written.expect("writing to a Vec cannot fail");
    Ok(buffer)
}

/// Returns the canonical spelling of a value in a column of this type. A fraction stays as it is
/// written. The spelling may be written into `buffer`.
pub(in crate::data) fn spelling<'a>(
    value: Value<'a>,
    column: ValueType,
    locale: Locale,
    buffer: &'a mut Vec<u8>,
) -> Result<&'a [u8], KeyError> {
    buffer.clear();
    let canonical = match value {
        Value::List(_) => return Err(KeyError::List),
        Value::Text(text) => canonical_text(text, column, locale)?,
        Value::String(text) if text.is_ascii() => {
            canonical_text(unquoted(text), column, Locale::PLAIN)?
        }
        Value::String(bytes) => {
            let text = str::from_utf8(bytes).map(normalised);
            buffer.extend(text.as_ref().map_or(bytes, |text| unquoted(text.as_bytes())));
            return Ok(buffer);
        }
        Value::Float(_) | Value::Double(_) if column == ValueType::Untyped => {
            write!(buffer, "{value}").expect("writing to a Vec cannot fail");
            return Ok(format_1_spelling(buffer));
        }
        Value::Float(number) => canonical_float(value, number.into(), EXACT_IN_FLOAT, column)?,
        Value::Double(number) => canonical_float(value, number, EXACT_IN_DOUBLE, column)?,
        _ => value,
    };
    let written = match (canonical, column) {
        (Value::Text(text), _) => return Ok(text),
        (Value::Integer(0), ValueType::Boolean) => return Ok(b"false"),
        (Value::Integer(1), ValueType::Boolean) => return Ok(b"true"),
        (Value::Boolean(truth), ValueType::Integer) => write!(buffer, "{}", u8::from(truth)),
        (Value::Integer(id), _) => buffer.write_all(itoa::Buffer::new().format(id).as_bytes()),
        (Value::Time(time), ValueType::Time) => write!(buffer, "{}", time.elapsed.as_nanos()),
        (other, _) => write!(buffer, "{other}"),
    };
    written.expect("writing to a Vec cannot fail");
    Ok(buffer)
}

/// Turns a whole float into an integer, and NaN into a missing value. `exact_below` is where the
/// float's type begins to skip whole numbers.
fn canonical_float(
    value: Value<'_>,
    number: f64,
    exact_below: f64,
    column: ValueType,
) -> Result<Value<'_>, KeyError> {
    if number.is_nan() {
        Ok(Value::Null)
    } else if !is_whole(number) {
        Ok(value)
    } else if number.abs() < exact_below {
        Ok(Value::Integer(number as i128))
    } else if column == ValueType::Integer {
        Err(KeyError::Rounded)
    } else {
        // Use the digits that a text file of the same table would hold.
        let printed = ExactInteger::parse(value.to_string().as_bytes());
        Ok(printed.map_or(value, |printed| Value::Integer(printed.value)))
    }
}

/// The typed value that the text stands for, or the text itself if that is canonical.
fn canonical_text(text: &[u8], column: ValueType, locale: Locale) -> Result<Value<'_>, KeyError> {
    // Among strings, `007` is not `7`, `1e5` may be hexadecimal, and `NA` may be Namibia.
    let may_be_number = || match column {
        ValueType::String => text.iter().any(|byte| b".+".contains(byte)),
        ValueType::Integer => !is_plain_id(text),
        _ => true,
    };
    if column == ValueType::Untyped {
        return Ok(Value::Text(format_1_spelling(text)));
    }
    Ok(match text {
        b"TRUE" | b"True" | b"true" => Value::Boolean(true),
        b"FALSE" | b"False" | b"false" => Value::Boolean(false),
        b"NaN" | b"nan" | b"NAN" => Value::Null,
        _ if column == ValueType::Time => match Value::Text(text).time(locale) {
            Parsed::Value(time) => Value::Time(time),
            Parsed::Missing => Value::Null,
            Parsed::Ambiguous => return Err(KeyError::AmbiguousDate),
            Parsed::Other => Value::Text(text),
        },
        _ if !may_be_number() => Value::Text(text),
        _ => match locale.notation.read(text) {
            Parsed::Missing => Value::Null,
            // An id has no fraction, so its mark sets the thousands apart.
            Parsed::Ambiguous if column == ValueType::Integer => {
                let digits: Vec<u8> =
                    text.iter().copied().filter(|byte| !b".,".contains(byte)).collect();
                ExactInteger::parse(&digits)
                    .map_or(Value::Text(text), |id| Value::Integer(id.value))
            }
            Parsed::Value(number) if number.abs() < EXACT_IN_DOUBLE && is_whole(number) => {
                Value::Integer(number as i128)
            }
            Parsed::Value(number) if is_whole(number) => match ExactInteger::parse(text) {
                Some(id) if id.is_rounded && column == ValueType::Integer => {
                    return Err(KeyError::Rounded);
                }
                Some(id) => Value::Integer(id.value),
                None => Value::Text(text),
            },
            _ => Value::Text(text),
        },
    })
}

/// The spelling whose hashes a model of format 1 holds.
fn format_1_spelling(text: &[u8]) -> &[u8] {
    match text {
        b"TRUE" | b"True" => b"true",
        b"FALSE" | b"False" => b"false",
        [whole @ .., b'.', b'0'] if is_integer(whole) => whole,
        _ => text,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn spell(value: Value<'_>, column: ValueType) -> Result<String, KeyError> {
        spelling(value, column, Locale::PLAIN, &mut Vec::new())
            .map(|text| String::from_utf8(text.to_vec()).unwrap())
    }

    #[test]
    fn a_plain_word_is_its_own_spelling() {
        let odd = [
            "TRUE",
            "False",
            "NaN",
            "12.0",
            "12345.0",
            "1e+05",
            " a",
            "\"a\"",
            "o\u{308}",
            "1234567890123456.0",
        ];
        for text in odd.into_iter().chain(["", "a", "0123", "abcdefgh", "abcdefghijklmnopq"]) {
            let is_respelt =
                spell(Value::String(text.as_bytes()), ValueType::String).unwrap() != text;
            assert_eq!(
                (is_plain_word(text.as_bytes()), is_respelt),
                (!odd.contains(&text), odd.contains(&text)),
                "{text}"
            );
        }
    }

    #[test]
    fn an_id_has_one_spelling() {
        let texts = ["100000", "100000.0", "100000.00", "+100000", "1e+05", "1.0E5"];
        let typed = [Value::Integer(100_000), Value::Double(1e5), Value::Float(1e5)];
        for value in texts.map(|text| Value::Text(text.as_bytes())).into_iter().chain(typed) {
            for column in [ValueType::Integer, ValueType::Float, ValueType::String] {
                assert_eq!(spell(value, column).unwrap(), "100000", "{value:?} as {column:?}");
            }
        }
    }

    #[test]
    fn only_a_column_of_integers_reads_codes_as_numbers() {
        for (text, as_integer) in [("007", "7"), ("1e2", "100"), ("1,234", "1234"), ("NA", "")] {
            let value = Value::Text(text.as_bytes());
            assert_eq!(spell(value, ValueType::Integer).unwrap(), as_integer);
            assert_eq!(spell(value, ValueType::String).unwrap(), text);
        }
        assert_eq!(spell(Value::Text(b"1.10"), ValueType::Float).unwrap(), "1.10");
    }

    #[test]
    fn a_fraction_is_spelt_by_its_value_or_by_its_digits() {
        let spell = |value, fractions| {
            let buffer = &mut Vec::new();
            spelling_with_fractions(value, ValueType::Float, Some(fractions), Locale::PLAIN, buffer)
                .map(|text| String::from_utf8(text.to_vec()).unwrap())
        };
        for (text, by_value, by_digits) in [
            ("0.10", "0.1", "0.10"),
            ("-0,10", "-0.1", "-0.10"),
            ("+.5", "0.5", ".5"),
            ("250,00", "250", "250.00"),
            ("-0.0", "0", "-0.0"),
            ("1e-05", "0.00001", "1e-05"),
            ("1.000000000000000056e-01", "0.1", "1.000000000000000056e-01"),
            ("1,234.50", "1234.5", "1,234.50"),
            ("1,234", "1234", "1234"),
            ("9007199254740993.0", "9007199254740993", "9007199254740993.0"),
            ("NA", "", ""),
        ] {
            let value = Value::Text(text.as_bytes());
            assert_eq!(spell(value, Fractions::Value).unwrap(), by_value);
            assert_eq!(spell(value, Fractions::Digits).unwrap(), by_digits);
        }
        for float in [Value::Float(0.1), Value::Double(0.1)] {
            assert_eq!(spell(float, Fractions::Value).unwrap(), "0.1");
            assert_eq!(spell(float, Fractions::Digits), Err(KeyError::NoDigits));
        }
    }

    #[test]
    fn nan_has_the_key_of_an_empty_field() {
        assert_eq!(hash(b""), MISSING_KEY);
        for value in [Value::Text(b"NaN"), Value::Double(f64::NAN), Value::Null] {
            assert_eq!(spell(value, ValueType::String).unwrap(), "");
        }
    }

    #[test]
    fn a_rounded_id_is_not_taken_for_an_exact_one() {
        let rounded =
            [Value::Double(1_234_567_890_123_456_789.0), Value::Text(b"1.2345678901234568e+18")];
        for value in rounded {
            assert_eq!(spell(value, ValueType::Integer), Err(KeyError::Rounded));
            assert_eq!(spell(value, ValueType::Float).unwrap(), "1234567890123456800");
        }
        assert_eq!(spell(Value::Float(2e7), ValueType::Integer), Err(KeyError::Rounded));
    }

    #[test]
    fn a_column_of_format_1_keeps_its_keys() {
        for (text, spelling) in
            [("12.0", "12"), ("12.00", "12.00"), ("NaN", "NaN"), ("True", "true")]
        {
            assert_eq!(spell(Value::Text(text.as_bytes()), ValueType::Untyped).unwrap(), spelling);
        }
        assert_eq!(spell(Value::Double(1e16), ValueType::Untyped).unwrap(), "1e16");
    }
}
