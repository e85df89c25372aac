//! Numbers as people write them: `1234.5`, `1,234.5`, `1.234,5` or `1 234,5`.

use crate::data::settings::Decimal;

const MISSING_MARKERS: [&[u8]; 9] =
    [b"", b"?", b"NA", b"N/A", b"#N/A", b"<NA>", b"None", b"null", b"\\N"];
/// Every whole number below this has a double of its own.
pub(in crate::data) const EXACT_IN_DOUBLE: f64 = (1u64 << f64::MANTISSA_DIGITS) as f64;

/// The outcome of reading a value as a number or as a time.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(in crate::data) enum Parsed<T> {
    Missing,
    /// A number may be infinite, but is never NaN.
    Value(T),
    /// The text has two readings, as `1,234` and `01/02/2024` do.
    Ambiguous,
    /// The text is something else, such as a word.
    Other,
}

/// What is known of a file's decimal mark.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(in crate::data) enum DecimalNotation {
    Known(Decimal),
    /// `1.234` has a fraction, but `1,234` is ambiguous.
    LikelyPoint,
    /// `1,234` has a fraction, but `1.234` is ambiguous. The file's only evidence for the comma is
    /// values such as `29,6`, which may be lists.
    LikelyComma,
    /// `1.234` and `1,234` are both ambiguous.
    Unknown,
}

impl DecimalNotation {
    pub const POINT: Self = Self::Known(Decimal::Point);

    /// Decides the mark by a vote of the numbers that can be read in only one way, if there are
    /// any. `columns` gives the values of each numeric column.
    pub fn settle<'a>(self, columns: impl Iterator<Item = impl Iterator<Item = &'a [u8]>>) -> Self {
        if let Self::Known(_) = self {
            return self;
        }
        let (mut points, mut commas) = (0, 0);
        let mut is_comma_certain = self != Self::LikelyPoint;
        for column in columns {
            let (mut has_point, mut has_comma) = (false, false);
            for text in column {
                match self.vote(text) {
                    Some(Decimal::Point) => {
                        points += 1;
                        has_point = true;
                    }
                    Some(Decimal::Comma) => {
                        commas += 1;
                        has_comma = true;
                        is_comma_certain |= !may_be_list(text);
                    }
                    None => {}
                }
            }
            // A column of lists would not have `1.234` beside `29,6`.
            is_comma_certain |= has_point && has_comma;
        }
        if points == 0 && commas == 0 {
            self
        } else if points >= commas {
            Self::POINT
        } else if is_comma_certain {
            Self::Known(Decimal::Comma)
        } else {
            Self::LikelyComma
        }
    }

    /// The decimal mark that one value is evidence for, if any.
    fn vote(self, text: &[u8]) -> Option<Decimal> {
        if !text.iter().any(|byte| b".,".contains(byte)) {
            return None;
        }
        if self == Self::LikelyPoint && Parsed::plain(text) != Parsed::Other {
            return Some(Decimal::Point);
        }
        match (parse(text, Decimal::Point), parse(text, Decimal::Comma)) {
            (Some(_), None) => Some(Decimal::Point),
            (None, Some(_)) => Some(Decimal::Comma),
            _ => None,
        }
    }

    #[inline(always)]
    pub fn read(self, text: &[u8]) -> Parsed<f64> {
        match self.read_short(text) {
            Some(number) => Parsed::Value(number.value()),
            None if text.is_empty() => Parsed::Missing,
            None => self.read_any(text),
        }
    }

    /// The fast path of `read`, for the numbers that most files are made of.
    #[inline(always)]
    pub fn read_short(self, text: &[u8]) -> Option<ShortNumber> {
        ShortNumber::parse(text)
            .filter(|number| number.decimals.is_none() || self.point_is_decimal_mark())
    }

    /// Whether `1.234` has a fraction.
    #[inline]
    pub fn point_is_decimal_mark(self) -> bool {
        matches!(self, Self::POINT | Self::LikelyPoint)
    }

    /// Whether `1,234` has a fraction.
    #[inline]
    pub fn comma_is_decimal_mark(self) -> bool {
        matches!(self, Self::Known(Decimal::Comma) | Self::LikelyComma)
    }

    /// The slow path of `read`, which also handles exponents, missing values and formatted numbers.
    fn read_any(self, text: &[u8]) -> Parsed<f64> {
        match Parsed::plain(text) {
            Parsed::Value(_) if !self.point_is_decimal_mark() && text.contains(&b'.') => {
                self.read_formatted(text)
            }
            Parsed::Other if !text.iter().all(u8::is_ascii_alphanumeric) => {
                self.read_formatted(text)
            }
            parsed => parsed,
        }
    }

    /// Reads a number that may have a decimal comma or thousands separators.
    fn read_formatted(self, text: &[u8]) -> Parsed<f64> {
        let number = match self {
            Self::Known(decimal) => parse(text, decimal),
            Self::LikelyComma => {
                let number = parse(text, Decimal::Comma);
                if number.is_some() && text.contains(&b'.') && parse(text, Decimal::Point).is_some()
                {
                    return Parsed::Ambiguous;
                }
                number
            }
            Self::LikelyPoint | Self::Unknown => {
                match (parse(text, Decimal::Point), parse(text, Decimal::Comma)) {
                    (Some(point), Some(comma)) if point != comma => return Parsed::Ambiguous,
                    (point, comma) => point.or(comma),
                }
            }
        };
        number.map_or(Parsed::Other, Parsed::of)
    }
}

/// Whether a number with a decimal comma could as well be a list of whole numbers, as `29,6` could.
fn may_be_list(text: &[u8]) -> bool {
    text.split(|&byte| byte == b',').all(is_integer)
}

impl Parsed<f64> {
    /// Wraps a number. NaN counts as a missing value.
    #[inline]
    pub fn of(number: f64) -> Self {
        if number.is_nan() { Self::Missing } else { Self::Value(number) }
    }

    /// Reads a number as programs write it.
    #[inline]
    pub fn plain(text: &[u8]) -> Self {
        match fast_float2::parse(text) {
            Ok(number) => Self::of(number),
            Err(_) if MISSING_MARKERS.iter().any(|marker| text.eq_ignore_ascii_case(marker)) => {
                Self::Missing
            }
            Err(_) => Self::Other,
        }
    }
}

/// A number as logs mostly have it: up to 15 characters, of which one may be a minus sign and one a
/// point.
#[derive(Clone, Copy)]
pub(in crate::data) struct ShortNumber {
    /// The number's digits without the point.
    pub digits: i64,
    /// How many of the digits follow the point, if there is one.
    pub decimals: Option<usize>,
}

impl ShortNumber {
    #[inline(always)]
    pub fn parse(text: &[u8]) -> Option<Self> {
        if let Some(digits) = parse_up_to_four_digits(text) {
            return Some(Self { digits: digits.into(), decimals: None });
        }
        let (sign, unsigned) = text.strip_prefix(b"-").map_or((1, text), |unsigned| (-1, unsigned));
        if text.len() > 15 || !unsigned.first()?.is_ascii_digit() {
            return None;
        }
        let (mut digits, mut decimals) = (0, None);
        for (index, &byte) in unsigned.iter().enumerate() {
            match byte {
                b'0'..=b'9' => digits = digits * 10 + i64::from(byte - b'0'),
                b'.' if decimals.is_none() => decimals = Some(unsigned.len() - index - 1),
                _ => return None,
            }
        }
        Some(Self { digits: sign * digits, decimals })
    }

    /// The number as a double. The digits and the power of ten are both exact, so their quotient is
    /// the nearest double.
    #[inline(always)]
    pub fn value(self) -> f64 {
        const POWERS: [f64; 14] =
            [1e0, 1e1, 1e2, 1e3, 1e4, 1e5, 1e6, 1e7, 1e8, 1e9, 1e10, 1e11, 1e12, 1e13];
        self.decimals.map_or(self.digits as f64, |decimals| self.digits as f64 / POWERS[decimals])
    }
}

/// Reads one to four digits. The length of a count cannot be predicted, so this has no loop whose
/// end would be mispredicted.
#[inline(always)]
fn parse_up_to_four_digits(text: &[u8]) -> Option<u32> {
    let last = text.len().checked_sub(1).filter(|&last| last < 4)?;
    let bytes = u32::from_le_bytes([text[0], text[last.min(1)], text[last.min(2)], text[last]]);
    // The shift drops the repeats of the last byte, and puts zeros before the first digit.
    let digits = (bytes ^ 0x3030_3030) << (8 * (3 - last));
    // Adding 0x76 sets the top bit of a byte from 10 up.
    if (digits | digits.wrapping_add(0x7676_7676)) & 0x8080_8080 != 0 {
        return None;
    }
    let pairs = (digits * 10 + (digits >> 8)) & 0x00ff_00ff;
    Some((pairs & 0xff) * 100 + (pairs >> 16))
}

#[inline]
pub(in crate::data) fn is_whole(number: f64) -> bool {
    number as i64 as f64 == number || (number.abs() >= EXACT_IN_DOUBLE && number.is_finite())
}

/// Whether the text is digits alone, after a minus sign or without one.
pub(in crate::data) fn is_integer(text: &[u8]) -> bool {
    let digits = text.strip_prefix(b"-").unwrap_or(text);
    !digits.is_empty() && digits.iter().all(u8::is_ascii_digit)
}

/// A whole number with all of its digits.
#[derive(Debug, PartialEq)]
pub(in crate::data) struct ExactInteger {
    pub value: i128,
    /// The number was printed from a double that is too large to have kept every digit.
    pub is_rounded: bool,
}

impl ExactInteger {
    /// Reads `12`, `+12`, `12.00` or `1.2e1`. `None` for anything but a whole number of up to 38
    /// digits.
    pub fn parse(text: &[u8]) -> Option<Self> {
        let text = str::from_utf8(text).ok()?;
        let (mantissa, exponent) = match text.split_once(['e', 'E']) {
            Some((mantissa, exponent)) => (mantissa, Some(exponent.parse::<i16>().ok()?)),
            None => (text, None),
        };
        let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
        let fraction = fraction.trim_end_matches('0');
        let digits: i128 = match fraction {
            "" => whole.parse().ok()?,
            _ => format!("{whole}{fraction}").parse().ok()?,
        };
        let shift = i64::from(exponent.unwrap_or(0)) - fraction.len() as i64;
        let scale = 10i128.checked_pow(shift.unsigned_abs().try_into().ok()?)?;
        let value = match shift {
            0.. => digits.checked_mul(scale)?,
            _ => (digits % scale == 0).then_some(digits / scale)?,
        };
        // A double prints as its shortest 17 digits or fewer, or as its exact value.
        let fits_double =
            || digits.unsigned_abs() < 10u128.pow(17) || value as f64 as i128 == value;
        let is_rounded =
            exponent.is_some() && (value as f64).abs() >= EXACT_IN_DOUBLE && fits_double();
        Some(Self { value, is_rounded })
    }
}

/// Whether the text is neither a number, however it is formatted, nor a missing value.
pub(in crate::data) fn is_word(text: &[u8]) -> bool {
    Parsed::plain(text) == Parsed::Other && !is_formatted_number(text)
}

/// Reads a number with this decimal mark, whose thousands may be set apart.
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

/// Whether text is meant as a number, even if it cannot be parsed: `1,5`, `$3.50`, `12%` or `(40)`.
pub(in crate::data) fn is_formatted_number(text: &[u8]) -> bool {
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
    fn up_to_four_digits_are_read_and_nothing_else() {
        for number in 0..10_000 {
            for text in [format!("{number}"), format!("{number:04}")] {
                assert_eq!(parse_up_to_four_digits(text.as_bytes()), Some(number));
            }
        }
        assert_eq!(parse_up_to_four_digits(b""), None);
        assert_eq!(parse_up_to_four_digits(b"12345"), None);
        for byte in (0..=u8::MAX).filter(|byte| !byte.is_ascii_digit()) {
            for length in 1..=4 {
                for position in 0..length {
                    let mut text = vec![b'9'; length];
                    text[position] = byte;
                    assert_eq!(parse_up_to_four_digits(&text), None, "{text:?}");
                }
            }
        }
    }

    #[test]
    fn a_number_is_read_only_if_it_has_one_meaning() {
        const COMMA: DecimalNotation = DecimalNotation::Known(Decimal::Comma);
        for (notation, text, cell) in [
            (DecimalNotation::Unknown, "1.234", Parsed::Ambiguous),
            (DecimalNotation::Unknown, "-1,234", Parsed::Ambiguous),
            (DecimalNotation::Unknown, "0,125", Parsed::Value(0.125)),
            (DecimalNotation::Unknown, "1.234.567", Parsed::Value(1_234_567.0)),
            (DecimalNotation::Unknown, "−1 234", Parsed::Value(-1234.0)),
            (DecimalNotation::LikelyPoint, "1.234", Parsed::Value(1.234)),
            (DecimalNotation::LikelyPoint, "1,234", Parsed::Ambiguous),
            (DecimalNotation::POINT, "1,234.5", Parsed::Value(1234.5)),
            (DecimalNotation::POINT, "1,5", Parsed::Other),
            (COMMA, "1.234", Parsed::Value(1234.0)),
            (COMMA, "-1,5E-3", Parsed::Value(-0.0015)),
            (COMMA, "1.5", Parsed::Other),
            (COMMA, "12 34", Parsed::Other),
            (COMMA, "--1", Parsed::Other),
        ] {
            assert_eq!(notation.read(text.as_bytes()), cell, "{text} in {notation:?}");
        }
    }

    #[test]
    fn a_short_number_has_the_value_that_the_standard_library_gives_it() {
        for text in ["0", "-7", "007", "1.", "0.1", "-12.50", "0.1234567890123", "999999999999999"]
        {
            assert_eq!(
                ShortNumber::parse(text.as_bytes()).map(ShortNumber::value),
                text.parse().ok(),
                "{text}"
            );
        }
        for text in ["", "-", ".", ".5", "1.2.3", "1e5", "--1", "1234567890123456"] {
            assert!(ShortNumber::parse(text.as_bytes()).is_none(), "{text}");
        }
    }

    #[test]
    fn a_whole_number_keeps_every_digit_in_any_spelling() {
        for (text, value, is_rounded) in [
            ("+12", 12, false),
            ("-12.00", -12, false),
            ("1e+05", 100_000, false),
            ("1.2345E7", 12_345_000, false),
            ("1200e-2", 12, false),
            ("18446744073709551615.0", u64::MAX.into(), false),
            ("1.234567890123456789E+18", 1_234_567_890_123_456_789, false),
            ("1.234567890123456768e+18", 1_234_567_890_123_456_768, true),
            ("1.2345678901234568e+18", 1_234_567_890_123_456_800, true),
        ] {
            assert_eq!(
                ExactInteger::parse(text.as_bytes()),
                Some(ExactInteger { value, is_rounded })
            );
        }
        for text in ["", "1.5", "1e-1", "12345e67", "1.2.3", "e5", "1e"] {
            assert_eq!(ExactInteger::parse(text.as_bytes()), None, "{text}");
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
