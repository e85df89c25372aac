//! Counts the kinds of value in one column. No count that decides a schema depends on the order of
//! the rows.

use std::collections::BTreeMap;
use std::mem;

use wide::u8x16;

use super::fractions::FractionStats;
use crate::data::distinct::DistinctCounter;
use crate::data::schema::{Times, ValueType};
use crate::data::settings::Decimal;
use crate::data::value::key::{self, EXACT_IN_FLOAT};
use crate::data::value::number::{
    DecimalNotation, EXACT_IN_DOUBLE, ExactInteger, Parsed, ShortNumber, is_formatted_number,
    is_whole,
};
use crate::data::value::time::{Time, TimeKind};
use crate::data::value::truth::TRUTH_WORDS;
use crate::data::value::{Locale, RowValues, Value};

/// A whole number of 16 digits is an id, since no measurement has as many.
const MIN_LONG_ID: f64 = 1e15;
/// Whole numbers of 9 digits are seldom counts.
const MIN_LARGE: u64 = 100_000_000;

// Classes of bytes. A field's classes together tell most values apart without parsing them.
const DIGIT: u8 = 1;
const EXPONENT: u8 = 2;
const HEX_LETTER: u8 = 4;
const LETTER: u8 = 8;
const OTHER: u8 = 16;
static BYTE_CLASSES: [u8; 256] = {
    let (mut classes, mut byte) = ([OTHER; 256], 0);
    while byte < 128 {
        classes[byte] = match (byte as u8).to_ascii_lowercase() {
            b'0'..=b'9' => DIGIT,
            b'e' => EXPONENT,
            b'a'..=b'f' => HEX_LETTER,
            b'g'..=b'z' | b'_' => LETTER,
            _ => OTHER,
        };
        byte += 1;
    }
    classes
};

/// How many numbers, times and words one column has, and how they are spread. The column's role and
/// type are inferred from these counts.
#[derive(Clone, Debug, Default, PartialEq)]
pub(in crate::data) struct ColumnStats {
    /// The whole numbers of up to 15 digits.
    pub short: WholeNumbers,
    /// The count of whole numbers that have 16 digits or more, and have lost none of them.
    pub long: u64,
    /// Whether any long number has more digits than a double could have kept.
    pub has_id_beyond_double: bool,
    /// Floats that are whole only because they are too large to have a fraction.
    pub rounded: u64,
    /// All other numbers.
    pub fractions: u64,
    /// The count of `fractions` whose mark may separate thousands instead, as in `1,234`.
    maybe_thousands: u64,
    /// How the numbers with a decimal mark are written.
    pub spellings: FractionStats,
    pub times: u64,
    /// The count of `times` that are times of day or durations.
    spans: u64,
    /// The count of values that are neither numbers nor times.
    pub words: u64,
    /// The count of `words` that are `true` or `false`, up to the first word that is no truth
    /// value.
    pub booleans: u64,
    /// The count of `words` that mean yes or no, up to the first other word.
    truth_words: u64,
    /// The count of `words` such as `[1, 2]`.
    pub printed_lists: u64,
    /// Values of any kind that are eight hexadecimal digits.
    pub hex: u64,
    /// Whether a whole number was written with a zero in front.
    pub has_padding: bool,
    /// Whether a whole number was written as `1.234`.
    pub has_thousands_point: bool,
    /// Whether a file declares the values to be strings.
    pub has_strings: bool,
    /// Whether a file declares the values to be floats.
    pub has_floats: bool,
    /// How many lists there are of each length. A slot with one value is no list.
    pub lengths: BTreeMap<usize, u64>,
    /// The first word, for messages.
    pub first_word: Vec<u8>,
    /// Whether any word differs from the first.
    pub has_several_words: bool,
    distinct: DistinctCounter,
}

/// The range and spread of a column's whole numbers, which help to tell ids from quantities.
#[derive(Clone, Debug, PartialEq)]
pub(in crate::data) struct WholeNumbers {
    pub count: u64,
    pub min: i64,
    pub max: i64,
    sum: i128,
    squares: u128,
    /// The count of numbers that have 9 digits or more.
    pub large: u64,
    pub multiples_of_five: u64,
}

impl Default for WholeNumbers {
    fn default() -> Self {
        Self {
            count: 0,
            min: i64::MAX,
            max: i64::MIN,
            sum: 0,
            squares: 0,
            large: 0,
            multiples_of_five: 0,
        }
    }
}

impl WholeNumbers {
    #[inline]
    fn add(&mut self, number: i64) {
        let magnitude = number.unsigned_abs();
        self.count += 1;
        (self.min, self.max) = (self.min.min(number), self.max.max(number));
        self.sum += i128::from(number);
        self.squares = self.squares.saturating_add(u128::from(magnitude) * u128::from(magnitude));
        self.large += u64::from(magnitude >= MIN_LARGE);
        self.multiples_of_five += u64::from(magnitude.is_multiple_of(5));
    }

    fn merge(&mut self, other: &Self) {
        self.count += other.count;
        (self.min, self.max) = (self.min.min(other.min), self.max.max(other.max));
        self.sum += other.sum;
        self.squares = self.squares.saturating_add(other.squares);
        self.large += other.large;
        self.multiples_of_five += other.multiples_of_five;
    }

    /// How many whole numbers lie from the least to the greatest.
    pub fn range(&self) -> u64 {
        if self.count == 0 { 0 } else { self.max.abs_diff(self.min) + 1 }
    }

    /// Whether the numbers fill their range about evenly, as ids do. Quantities have a bell's
    /// shape, or a long tail.
    pub fn are_spread_evenly(&self) -> bool {
        let (count, range) = (self.count as f64, self.range() as f64);
        let mean = self.sum as f64 / count;
        let deviation = (self.squares as f64 / count - mean * mean).sqrt();
        // An even spread has its mean halfway, and a deviation of 0.29 of the range.
        (0.25..0.75).contains(&((mean - self.min as f64) / range)) && deviation > 0.2 * range
    }
}

impl ColumnStats {
    #[inline(always)]
    pub fn add(&mut self, value: Value<'_>, locale: Locale) {
        match value {
            Value::Text(text) => self.add_text(text, locale),
            Value::Null | Value::String(b"") | Value::List(_) => {}
            Value::String(text) => {
                self.has_strings = true;
                self.spellings.add_text(text, Locale::PLAIN.notation);
                self.hex += u64::from(is_hex(text));
                self.add_word(text);
            }
            Value::Boolean(truth) => self.add_word(if truth { b"true" } else { b"false" }),
            Value::Integer(integer) => match i64::try_from(integer) {
                Ok(short) if short.unsigned_abs() < MIN_LONG_ID as u64 => self.add_short(short),
                _ => self.add_long(integer),
            },
            Value::Float(number) => self.add_float(number.into(), EXACT_IN_FLOAT),
            Value::Double(number) => self.add_float(number, EXACT_IN_DOUBLE),
            Value::Time(time) => self.add_time(time),
        }
    }

    /// Counts a field of `row`, whatever it holds.
    pub fn add_field(&mut self, row: &impl RowValues, field: usize, locale: Locale) {
        match row.value(field) {
            Value::List(length) => {
                *self.lengths.entry(length).or_default() += 1;
                (0..length).for_each(|index| self.add(row.item(field, index), locale));
            }
            value => self.add(value, locale),
        }
    }

    /// Like [`Self::add`], for text that [`key::is_plain_word`] accepts and whose key is known.
    #[inline(always)]
    pub fn add_plain_text(&mut self, text: &[u8], key: u64, locale: Locale) {
        let is_hex = is_hex(text);
        // Hexadecimal digits may also be a number such as 12345e67, unless one is another letter.
        let is_word = match text.try_into() {
            Ok(digits) if is_hex => has_letter_but_e(digits),
            _ => text.len() > 5 && text[0].is_ascii_alphabetic(),
        };
        if is_word {
            self.hex += u64::from(is_hex);
            self.add_hashed_word(text, key);
        } else {
            self.add_text(text, locale);
        }
    }

    /// Returns the counts, and starts new ones for the rows that follow. The distinct values stay
    /// counted, which does no harm in [`Self::append`] and makes counting them again faster.
    pub fn take(&mut self) -> Self {
        let (distinct, spellings) = (self.distinct.clone(), self.spellings.for_later_rows());
        mem::replace(self, Self { distinct, spellings, ..Self::default() })
    }

    /// Adds the counts of the rows that follow those counted so far. The result is the same as if
    /// their values had been added one by one.
    pub fn append(&mut self, later: Self) {
        self.short.merge(&later.short);
        self.distinct.merge(&later.distinct);
        self.long += later.long;
        self.rounded += later.rounded;
        self.fractions += later.fractions;
        self.maybe_thousands += later.maybe_thousands;
        self.spellings.append(later.spellings);
        self.times += later.times;
        self.spans += later.spans;
        self.printed_lists += later.printed_lists;
        self.hex += later.hex;
        self.has_id_beyond_double |= later.has_id_beyond_double;
        self.has_padding |= later.has_padding;
        self.has_thousands_point |= later.has_thousands_point;
        self.has_strings |= later.has_strings;
        self.has_floats |= later.has_floats;
        for (length, count) in later.lengths {
            *self.lengths.entry(length).or_default() += count;
        }
        if self.truth_words == self.words {
            self.truth_words += later.truth_words;
            self.booleans += later.booleans;
        }
        self.has_several_words |= later.has_several_words;
        if self.words == 0 {
            self.first_word = later.first_word;
        } else if later.words > 0 {
            self.has_several_words |= later.first_word != self.first_word;
        }
        self.words += later.words;
    }

    fn add_time(&mut self, time: Time) {
        self.times += 1;
        self.spans += u64::from(time.kind == TimeKind::Span);
        self.distinct.add_number(time.seconds().to_bits());
    }

    #[inline]
    fn add_text(&mut self, text: &[u8], locale: Locale) {
        // Try first the fast path for the kind of value that the column has mostly held so far.
        if self.words <= self.short.count + self.fractions {
            if let Some(number) = locale.notation.read_short(text) {
                self.add_short_text(number, text);
                return;
            }
        } else if text.len() > 5 && text[0].is_ascii_alphabetic() && key::is_plain_word(text) {
            self.hex += u64::from(is_hex(text));
            self.add_word(text);
            return;
        }
        let classes =
            text.iter().fold(0, |classes, &byte| classes | BYTE_CLASSES[usize::from(byte)]);
        self.hex += u64::from((text.len() == 8) & (classes & (LETTER | OTHER) == 0));
        // A short word may be a missing value or a number, such as NA, null or inf.
        let may_be_special = || text.len() <= 4 && matches!(text[0], b'n' | b'N' | b'i' | b'I');
        if classes & OTHER == 0 && classes & (HEX_LETTER | LETTER) != 0 && !may_be_special() {
            self.add_word(text);
        } else if !text.is_empty() {
            self.parse_and_add(text, locale);
        }
    }

    /// Like [`Self::add`], for text that has been read as `number`.
    #[inline(always)]
    pub fn add_short_text(&mut self, number: ShortNumber, text: &[u8]) {
        if number.decimals.is_some() {
            self.spellings.add_short(number, text);
            self.add_number(number.value(), EXACT_IN_DOUBLE);
            return;
        }
        self.has_padding |= (text.len() > 1) & (text[0] == b'0');
        self.hex += u64::from((text.len() == 8) & (text[0] != b'-'));
        self.add_short(number.digits);
    }

    /// The slow path of `add_text`, which runs the full parsers of numbers and times.
    #[inline(never)]
    fn parse_and_add(&mut self, text: &[u8], locale: Locale) {
        self.has_padding |=
            text.len() > 1 && text[0] == b'0' && text.iter().all(u8::is_ascii_digit);
        self.spellings.add_text(text, locale.notation);
        self.has_thousands_point |= locale.notation == DecimalNotation::Known(Decimal::Comma)
            && matches!(text, [.., b'.', _, _, _])
            && DecimalNotation::Unknown.read(text) == Parsed::Ambiguous;
        match locale.notation.read(text) {
            Parsed::Missing => {}
            Parsed::Value(number) if is_whole(number) && number.abs() >= MIN_LONG_ID => {
                match ExactInteger::parse(text) {
                    Some(id) if !id.is_rounded => self.add_long(id.value),
                    // The number has more digits than even 128 bits hold.
                    None if text.iter().all(u8::is_ascii_digit) => self.add_word(text),
                    _ => self.add_number(number, 0.0),
                }
            }
            Parsed::Value(number) => self.add_number(number, EXACT_IN_DOUBLE),
            parsed => match Value::Text(text).time(locale) {
                Parsed::Missing => {}
                Parsed::Value(time) => self.add_time(time),
                Parsed::Ambiguous => {
                    self.times += 1;
                    self.distinct.add(key::hash(text));
                }
                Parsed::Other if parsed == Parsed::Ambiguous || is_formatted_number(text) => {
                    self.fractions += 1;
                    self.maybe_thousands += u64::from(parsed == Parsed::Ambiguous);
                    self.distinct.add(key::hash(text));
                }
                Parsed::Other => self.add_word(text),
            },
        }
    }

    #[inline]
    fn add_float(&mut self, number: f64, exact_below: f64) {
        if !number.is_nan() {
            self.has_floats = true;
            self.add_number(number, exact_below);
        }
    }

    /// Counts a number. `exact_below` is where the number's type begins to skip whole numbers.
    #[inline(always)]
    fn add_number(&mut self, number: f64, exact_below: f64) {
        let (is_whole, magnitude) = (is_whole(number), number.abs());
        if is_whole && magnitude < exact_below.min(MIN_LONG_ID) {
            self.add_short(number as i64);
        } else if is_whole && magnitude < exact_below {
            self.add_long(number as i128);
        } else {
            if is_whole {
                self.rounded += 1;
            } else {
                self.fractions += 1;
                self.spellings.has_fraction = true;
            }
            self.distinct.add_number(number.to_bits());
        }
    }

    #[inline(always)]
    fn add_short(&mut self, number: i64) {
        self.short.add(number);
        self.distinct.add_number(number as u64);
    }

    fn add_long(&mut self, id: i128) {
        self.long += 1;
        self.has_id_beyond_double |= id.unsigned_abs() >= EXACT_IN_DOUBLE as u128;
        self.distinct.add_number(id as u64);
    }

    #[inline(always)]
    fn add_word(&mut self, word: &[u8]) {
        self.add_hashed_word(word, key::hash(word));
        self.printed_lists += u64::from(matches!(word, [b'[', .., b']']));
    }

    /// Counts a word that is no printed list.
    #[inline(always)]
    fn add_hashed_word(&mut self, word: &[u8], hash: u64) {
        self.distinct.add(hash);
        if !self.has_several_words || self.truth_words == self.words {
            self.compare_word(word);
        }
        self.words += 1;
    }

    /// Compares a word with the first word and with the truth values. Most columns need this only
    /// for their first few words.
    #[inline(never)]
    fn compare_word(&mut self, word: &[u8]) {
        if self.words == 0 {
            self.first_word = word.to_vec();
        }
        self.has_several_words |= word != self.first_word;
        if self.truth_words == self.words {
            let is_any = |words: &[&str]| {
                words.iter().any(|known| word.eq_ignore_ascii_case(known.as_bytes()))
            };
            self.truth_words +=
                u64::from(is_any(TRUTH_WORDS.as_flattened()) || is_any(&["0", "1"]));
            self.booleans += u64::from(is_any(&TRUTH_WORDS[0]));
        }
    }

    /// How many values are whole numbers, of any length.
    pub fn whole(&self) -> u64 {
        self.short.count + self.long + self.rounded
    }

    pub fn numbers(&self) -> u64 {
        self.whole() + self.fractions
    }

    /// How many values are not missing.
    pub fn values(&self) -> u64 {
        self.numbers() + self.times + self.words
    }

    pub fn distinct(&self) -> u64 {
        self.distinct.estimate().min(self.values())
    }

    /// Whether the column's numbers are whole, except for a few that may be mistakes.
    pub fn is_whole(&self) -> bool {
        self.whole() > 0 && self.fractions * 100 <= self.whole()
    }

    /// Whether the column holds a yes and a no, in any spelling, and nothing else.
    pub fn is_binary(&self) -> bool {
        let has_two_numbers = self.short.min >= -1 && self.short.max == 1 && self.distinct() == 2;
        let has_two_words = self.truth_words == self.words && self.has_several_words;
        (self.values() == self.short.count && has_two_numbers)
            || (self.values() == self.words && has_two_words)
    }

    /// The type of the column if it is read as numbers.
    pub fn number_type(&self) -> ValueType {
        if self.times > self.numbers() {
            ValueType::Time
        } else if self.fractions + self.rounded == 0 {
            ValueType::Integer
        } else {
            ValueType::Float
        }
    }

    /// What most of the column's times are.
    pub fn usual_times(&self) -> Times {
        if self.spans * 2 > self.times { Times::Spans } else { Times::Dates }
    }

    /// The type of the column if it is read as keys.
    pub fn key_type(&self) -> ValueType {
        let values = self.values();
        if values == 0 || self.has_strings {
            ValueType::String
        } else if values == self.booleans {
            ValueType::Boolean
        } else if values == self.times {
            ValueType::Time
        } else if self.words + self.times > 0 || self.has_padding {
            ValueType::String
        } else if self.fractions > self.maybe_thousands
            || (self.rounded > 0 && !self.has_id_beyond_double)
        {
            ValueType::Float
        } else {
            ValueType::Integer
        }
    }
}

/// Whether text is eight hexadecimal digits.
#[inline(always)]
fn is_hex(text: &[u8]) -> bool {
    text.try_into().is_ok_and(|bytes| {
        let bytes = lanes(bytes);
        (is_within(bytes, b'0', b'9') | is_within(lower_case(bytes), b'a', b'f')).to_bitmask()
            == 0xff
    })
}

/// Whether any of eight hexadecimal digits is a letter other than `e`.
#[inline(always)]
fn has_letter_but_e(digits: &[u8; 8]) -> bool {
    let digits = lower_case(lanes(digits));
    (is_within(digits, b'a', b'd') | is_within(digits, b'f', b'f')).to_bitmask() != 0
}

/// Eight bytes as a vector, whose other lanes are zero.
#[inline(always)]
fn lanes(bytes: &[u8; 8]) -> u8x16 {
    bytemuck::cast([*bytes, [0; 8]])
}

/// Turns ASCII letters into lower case. No other byte becomes a letter.
#[inline(always)]
fn lower_case(bytes: u8x16) -> u8x16 {
    bytes | u8x16::splat(0x20)
}

/// A mask of the lanes that hold `lowest` to `highest`.
#[inline(always)]
fn is_within(bytes: u8x16, lowest: u8, highest: u8) -> u8x16 {
    bytes.max(u8x16::splat(lowest)).min(u8x16::splat(highest)).simd_eq(bytes)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn stats_of(values: &[String]) -> ColumnStats {
        let mut stats = ColumnStats::default();
        for value in values {
            stats.add(Value::Text(value.as_bytes()), Locale::PLAIN);
        }
        stats
    }

    /// Counts text through the fast paths that take what the conversion has worked out.
    fn add_as_in_conversion(stats: &mut ColumnStats, text: &[u8]) {
        if let Some(number) = Locale::PLAIN.notation.read_short(text) {
            stats.add_short_text(number, text);
        } else if key::is_plain_word(text) {
            stats.add_plain_text(text, key::hash(text), Locale::PLAIN);
        } else {
            stats.add(Value::Text(text), Locale::PLAIN);
        }
    }

    proptest! {
        #[test]
        fn counting_in_two_parts_equals_counting_at_once(
            values in prop::collection::vec(
                "true|false|yes|no|NA|nan|Infinity|-?[0-9]{1,20}|-?[0-9]{1,3}[.,][0-9]{0,3}|[0-9a-fA-F]{8}|\
                 [0-9]{3}[eE][0-9e]{4}|\
                 (USD|R|e|a)[0-9/:^]{5,7}|2024-01-3[01]|01/02/2024|\\[1, 2\\]|[ -~]{0,8}",
                0..12,
            ),
        ) {
            for cut in 0..=values.len() {
                let (mut part, mut stats) = (ColumnStats::default(), ColumnStats::default());
                for values in [&values[..cut], &values[cut..]] {
                    values.iter().for_each(|value| add_as_in_conversion(&mut part, value.as_bytes()));
                    stats.append(part.take());
                }
                prop_assert!(stats == stats_of(&values), "cut at {cut}");
            }
        }

        #[test]
        fn only_eight_hexadecimal_digits_are_hex(text in "[/0-9:@A-G`a-g\\x10]{7,9}") {
            let expected = text.len() == 8 && text.bytes().all(|byte| byte.is_ascii_hexdigit());
            prop_assert_eq!(is_hex(text.as_bytes()), expected);
        }
    }
}
