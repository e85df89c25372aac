//! What the text of one field means as a label or as a key.

use std::fmt::Write;

use twox_hash::XxHash3_64;

use super::classes::TRUTH_WORDS;
use super::number::{Cell, Notation};
use super::record::{Fault, Record};
use super::schema::Label;
use crate::error::quoted;

/// Sets the record's label or target.
pub(super) fn read_label(
    text: &[u8],
    kind: Label,
    notation: Notation,
    record: &mut Record,
) -> Result<(), Fault> {
    let label = &mut record.label;
    match (kind, notation.read(text)) {
        (Label::None, _) => {}
        (_, Cell::Ambiguous) => return Err(ambiguous(text)),
        (_, Cell::Missing) if matches!(text, b"" | b"?") => {
            let problem = "the label is missing; fill it in, remove the line, or choose another \
                           column with --label";
            return Err(problem.to_owned().into());
        }
        (Label::Number, Cell::Number(number)) if (number as f32).is_finite() => {
            record.target = number as f32
        }
        // Formatting a number is slow, and most labels are one digit.
        (Label::Classes, Cell::Number(_)) if text.len() == 1 => label.push(text[0].into()),
        (Label::Classes, Cell::Number(number)) if number.is_finite() => {
            let unsigned_zero = number + 0.0;
            write!(label, "{unsigned_zero}").expect("writing to a String cannot fail");
        }
        (Label::Classes, Cell::Missing | Cell::Word) => {
            let mut words = TRUTH_WORDS.as_flattened().iter().filter(|word| word.len() > 1);
            match words.find(|word| text.eq_ignore_ascii_case(word.as_bytes())) {
                Some(word) => label.push_str(word),
                None => label.push_str(&String::from_utf8_lossy(text)),
            }
        }
        _ => {
            let label = quoted(text);
            return Err(format!(
                "the label {label} is not a finite number; correct or remove the line"
            )
            .into());
        }
    }
    Ok(())
}

pub(super) fn ambiguous(text: &[u8]) -> Fault {
    Fault::File(format!(
        "{} may have a fraction or thousands, and no other number in the first rows settles which; \
         give --decimal . or --decimal ,",
        quoted(text)
    ))
}

/// The key of a category or of a word.
#[inline]
pub(super) fn key(text: &[u8]) -> u64 {
    XxHash3_64::oneshot(text)
}

/// Undoes what spreadsheets and pandas do to a category: `TRUE` for `true`, and `12.0` for `12`.
#[inline]
pub(super) fn category(text: &[u8]) -> &[u8] {
    match text {
        b"TRUE" | b"True" => b"true",
        b"FALSE" | b"False" => b"false",
        [whole @ .., b'.', b'0'] if is_whole(whole) => whole,
        _ => text,
    }
}

pub(super) fn is_whole(text: &[u8]) -> bool {
    let digits = text.strip_prefix(b"-").unwrap_or(text);
    !digits.is_empty() && digits.iter().all(u8::is_ascii_digit)
}

/// A whole number from 0 to 2^64-1, exactly.
pub(super) fn id(text: &[u8]) -> Option<u64> {
    str::from_utf8(text).ok()?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn labels_have_one_spelling() {
        for (text, spelling) in [
            ("+1", "1"),
            ("1.0", "1"),
            ("-0", "0"),
            ("TRUE", "true"),
            (">50K", ">50K"),
            ("NA", "NA"),
        ] {
            let mut record = Record::default();
            read_label(text.as_bytes(), Label::Classes, Notation::POINT, &mut record).unwrap();
            assert_eq!(record.label, spelling);
        }
    }
}
