//! What the text of one field means.

use std::fmt::Write;

use crate::error::quoted;

const MISSING: [&[u8]; 8] = [b"", b"?", b"NA", b"N/A", b"#N/A", b"None", b"null", b"\\N"];
const TRUTH_WORDS: [&str; 4] = ["true", "false", "yes", "no"];

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Cell {
    Missing,
    /// May be infinite or NaN.
    Number(f64),
    Word,
}

impl Cell {
    pub fn of(text: &[u8]) -> Self {
        match fast_float2::parse(text) {
            Ok(number) => Self::Number(number),
            Err(_) if MISSING.iter().any(|marker| text.eq_ignore_ascii_case(marker)) => {
                Self::Missing
            }
            Err(_) => Self::Word,
        }
    }
}

/// Whether a word is a number as people write them: `1,5`, `1 200`, `$3.50`, `12%` or `(40)`.
pub(super) fn is_formatted_number(text: &[u8]) -> bool {
    // Most words are ids.
    if text.iter().all(u8::is_ascii_alphanumeric) {
        return false;
    }
    let text = String::from_utf8_lossy(text);
    let is_formatting = |c: char| c.is_whitespace() || ",'’%$€£¥()−".contains(c);
    let plain: String = text.chars().filter(|&c| !is_formatting(c) && c != '.').collect();
    text.contains(is_formatting) && plain.parse().is_ok_and(f64::is_finite)
}

/// Writes a label in its one spelling, so that `+1`, `1` and `1.0` are one class, as are `Yes` and `yes`.
pub(super) fn read_label(text: &[u8], label: &mut String) -> Result<(), String> {
    label.clear();
    match Cell::of(text) {
        // Formatting a number is slow, and most labels are one digit.
        Cell::Number(_) if text.len() == 1 => label.push(text[0].into()),
        Cell::Number(number) if number.is_finite() => {
            let unsigned_zero = number + 0.0;
            write!(label, "{unsigned_zero}").expect("writing to a String cannot fail");
        }
        Cell::Number(_) => {
            return Err(format!("the label is {}; correct or remove the line", quoted(text)));
        }
        Cell::Missing if matches!(text, b"" | b"?") => {
            return Err("the label is missing; fill it in, remove the line, or choose another \
                        column with --label"
                .to_owned());
        }
        Cell::Missing | Cell::Word => {
            match TRUTH_WORDS.iter().find(|word| text.eq_ignore_ascii_case(word.as_bytes())) {
                Some(word) => label.push_str(word),
                // Bytes that are not UTF-8 stay distinct, as they would not if replaced.
                None => text.utf8_chunks().for_each(|chunk| {
                    label.push_str(chunk.valid());
                    label.extend(chunk.invalid().iter().copied().map(char::from));
                }),
            }
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn labels_have_one_spelling() {
        let mut label = String::new();
        for (text, spelling) in [
            ("+1", "1"),
            ("1.0", "1"),
            ("-0", "0"),
            ("TRUE", "true"),
            (">50K", ">50K"),
            ("NA", "NA"),
        ] {
            read_label(text.as_bytes(), &mut label).unwrap();
            assert_eq!(label, spelling);
        }
    }

    #[test]
    fn formatted_numbers_are_told_from_codes() {
        for text in ["1,5", "1.234,5", "1 200", "$3.50", "12%", "(40)", "−3", "-1,5e-3"] {
            assert!(is_formatted_number(text.as_bytes()), "{text}");
        }
        for text in ["10.0.0.1", "2019-11-24 00:01", "A 12", "$", "01.02.2024"] {
            assert!(!is_formatted_number(text.as_bytes()), "{text}");
        }
    }
}
