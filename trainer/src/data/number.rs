//! Numbers as people write them: `1234.5`, `1,234.5`, `1.234,5` or `1 234,5`.

use super::values::Decimal;

const MISSING: [&[u8]; 8] = [b"", b"?", b"NA", b"N/A", b"#N/A", b"None", b"null", b"\\N"];

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Cell {
    Missing,
    /// May be infinite or NaN.
    Number(f64),
    /// One number or another, depending on the decimal mark.
    Ambiguous,
    Word,
}

/// What is known of a file's decimal mark.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Notation {
    Known(Decimal),
    /// `1.234` has a fraction, but `1,234` is ambiguous.
    LikelyPoint,
    /// Both are ambiguous.
    Unknown,
}

impl Notation {
    pub const POINT: Self = Self::Known(Decimal::Point);

    /// Settles the mark by the numbers that can be read in only one way, if there are any.
    pub fn settle<'a>(self, numbers: impl Iterator<Item = &'a [u8]>) -> Self {
        if let Self::Known(_) = self {
            return self;
        }
        let (mut points, mut commas) = (0, 0);
        for text in numbers.filter(|text| text.iter().any(|byte| b".,".contains(byte))) {
            if self == Self::LikelyPoint && Cell::plain(text) != Cell::Word {
                points += 1;
                continue;
            }
            match (parse(text, Decimal::Point), parse(text, Decimal::Comma)) {
                (Some(_), None) => points += 1,
                (None, Some(_)) => commas += 1,
                _ => {}
            }
        }
        match (points, commas) {
            (0, 0) => self,
            _ if commas > points => Self::Known(Decimal::Comma),
            _ => Self::POINT,
        }
    }

    #[inline]
    pub fn read(self, text: &[u8]) -> Cell {
        let trusts_points = matches!(self, Self::POINT | Self::LikelyPoint);
        match Cell::plain(text) {
            Cell::Number(_) if !trusts_points && text.contains(&b'.') => self.read_formatted(text),
            Cell::Word => self.read_formatted(text),
            cell => cell,
        }
    }

    fn read_formatted(self, text: &[u8]) -> Cell {
        let number = match self {
            Self::Known(decimal) => parse(text, decimal),
            _ => match (parse(text, Decimal::Point), parse(text, Decimal::Comma)) {
                (Some(point), Some(comma)) if point != comma => return Cell::Ambiguous,
                (point, comma) => point.or(comma),
            },
        };
        number.map_or(Cell::Word, Cell::Number)
    }
}

impl Cell {
    /// As programs write numbers.
    #[inline]
    pub fn plain(text: &[u8]) -> Self {
        match fast_float2::parse(text) {
            Ok(number) => Self::Number(number),
            Err(_) if MISSING.iter().any(|marker| text.eq_ignore_ascii_case(marker)) => {
                Self::Missing
            }
            Err(_) => Self::Word,
        }
    }
}

/// A number with this decimal mark, whose thousands may be set apart.
fn parse(text: &[u8], decimal: Decimal) -> Option<f64> {
    let (mark, other) = match decimal {
        Decimal::Point => ('.', ','),
        Decimal::Comma => (',', '.'),
    };
    let text = str::from_utf8(text).ok()?;
    let (sign, unsigned) = match text.strip_prefix(['-', '−']) {
        Some(unsigned) => ("-", unsigned),
        None => ("", text.strip_prefix('+').unwrap_or(text)),
    };
    let (whole, rest) =
        unsigned.split_at(unsigned.find([mark, 'e', 'E']).unwrap_or(unsigned.len()));
    let groups = || whole.split([other, ' ', '\'', '’']);
    let is_grouped_well = |(index, group): (usize, &str)| match index {
        0 => {
            group.len() == whole.len()
                || ((1..=3).contains(&group.len()) && !group.starts_with('0'))
        }
        _ => group.len() == 3,
    };
    if !groups().enumerate().all(is_grouped_well)
        || !groups().flat_map(str::bytes).all(|byte| byte.is_ascii_digit())
    {
        return None;
    }
    let rest = rest.replace(mark, ".");
    fast_float2::parse([sign].into_iter().chain(groups()).chain([&*rest]).collect::<String>()).ok()
}

/// Whether a word is meant as a number, even if we cannot read it: `1,5`, `$3.50`, `12%` or `(40)`.
pub(super) fn is_formatted_number(text: &[u8]) -> bool {
    // Most words are ids.
    if text.iter().all(u8::is_ascii_alphanumeric) {
        return false;
    }
    let whole = String::from_utf8_lossy(text);
    let unsigned = whole.strip_suffix('-').unwrap_or(&whole);
    let is_formatting = |c: char| c.is_whitespace() || ",'’%$€£¥()−".contains(c);
    let plain: String = unsigned.chars().filter(|&c| !is_formatting(c) && c != '.').collect();
    let is_formatted = unsigned.contains(is_formatting) || unsigned.len() < whole.len();
    (is_formatted && plain.parse().is_ok_and(f64::is_finite))
        || parse(text, Decimal::Comma).is_some()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_number_is_read_only_if_it_has_one_meaning() {
        const COMMA: Notation = Notation::Known(Decimal::Comma);
        for (notation, text, cell) in [
            (Notation::Unknown, "1.234", Cell::Ambiguous),
            (Notation::Unknown, "-1,234", Cell::Ambiguous),
            (Notation::Unknown, "0,125", Cell::Number(0.125)),
            (Notation::Unknown, "1.234.567", Cell::Number(1_234_567.0)),
            (Notation::Unknown, "−1 234", Cell::Number(-1234.0)),
            (Notation::LikelyPoint, "1.234", Cell::Number(1.234)),
            (Notation::LikelyPoint, "1,234", Cell::Ambiguous),
            (Notation::POINT, "1,234.5", Cell::Number(1234.5)),
            (Notation::POINT, "1,5", Cell::Word),
            (COMMA, "1.234", Cell::Number(1234.0)),
            (COMMA, "-1,5E-3", Cell::Number(-0.0015)),
            (COMMA, "1.5", Cell::Word),
            (COMMA, "12 34", Cell::Word),
            (COMMA, "--1", Cell::Word),
        ] {
            assert_eq!(notation.read(text.as_bytes()), cell, "{text} in {notation:?}");
        }
    }

    #[test]
    fn formatted_numbers_are_told_from_codes() {
        for text in ["1,5", "1.234,5", "1.234.567", "1 200", "$3.50", "12%", "(40)", "−3", "3-"] {
            assert!(is_formatted_number(text.as_bytes()), "{text}");
        }
        for text in ["10.0.0.1", "2019-11-24 00:01", "A 12", "$", "01.02.2024"] {
            assert!(!is_formatted_number(text.as_bytes()), "{text}");
        }
    }
}
