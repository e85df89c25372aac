//! A number with a decimal mark, digit for digit. As a category, `1.10` may differ from `1.1`.

use super::number::DecimalNotation;

/// A double keeps no more significant digits than this.
const DIGITS_IN_DOUBLE: usize = 17;

/// Text such as `-1.10` or `0,5`, with no exponent and no thousands separator.
#[derive(Clone, Copy)]
pub(in crate::data) struct Digits<'a> {
    pub is_negative: bool,
    /// The digits before the mark.
    pub whole: &'a [u8],
    /// The digits after the mark, of which there is at least one.
    pub decimals: &'a [u8],
}

impl<'a> Digits<'a> {
    /// Takes either mark. Only where the mark could separate thousands, as in `1,234`, must it be
    /// the decimal mark of `notation`.
    #[inline]
    pub fn parse(text: &'a [u8], notation: DecimalNotation) -> Option<Self> {
        let (is_negative, unsigned) = match text {
            [b'-', unsigned @ ..] => (true, unsigned),
            [b'+', unsigned @ ..] => (false, unsigned),
            _ => (false, text),
        };
        let (whole, rest) = unsigned.split_at(unsigned.iter().position(|b| !b.is_ascii_digit())?);
        let (is_decimal_mark, decimals) = match rest {
            [b'.', decimals @ ..] => (notation.point_is_decimal_mark(), decimals),
            [b',', decimals @ ..] => (notation.comma_is_decimal_mark(), decimals),
            _ => return None,
        };
        let may_be_thousands =
            decimals.len() == 3 && whole.len() <= 3 && matches!(whole, [b'1'..=b'9', ..]);
        let is_number = !decimals.is_empty() && decimals.iter().all(u8::is_ascii_digit);
        (is_number && (is_decimal_mark || !may_be_thousands)).then_some(Self {
            is_negative,
            whole,
            decimals,
        })
    }

    /// Appends the same digits, with a point for the mark.
    pub fn write(self, buffer: &mut Vec<u8>) {
        buffer.extend(self.is_negative.then_some(b'-'));
        buffer.extend([self.whole, b".", self.decimals].into_iter().flatten());
    }

    pub fn value(self) -> f64 {
        let mut text = Vec::new();
        self.write(&mut text);
        fast_float2::parse(text).expect("digits around a point are a number")
    }

    /// Whether the number is a code such as `038.9`, or has more digits than its value keeps.
    pub fn is_code(self) -> bool {
        let digits = self.whole.iter().chain(self.decimals).skip_while(|&&digit| digit == b'0');
        matches!(self.whole, [b'0', _, ..])
            || digits.skip(DIGITS_IN_DOUBLE).any(|&digit| digit != b'0')
    }
}
