//! Tells from a column's values whether `1.10` and `1.1` are one category or two.
//!
//! A program writes a column of numbers either with no final zeros, or with the same number of
//! decimals throughout. Only a file that does neither can hold codes such as version numbers.

use std::mem;

use crate::data::schema::Fractions;
use crate::data::value::digits::Digits;
use crate::data::value::number::{DecimalNotation, ShortNumber};

/// The most spellings that are compared with each other. A column with more is assumed to have two
/// of one number.
const MAX_SPELLINGS: usize = 64;
/// The last bits of a double, which tell numbers apart only from their 14th digit on.
const DECIMALS_MASK: u64 = 63;

/// How a column writes the numbers that have a decimal mark.
#[derive(Clone, Debug, Default, PartialEq)]
pub(in crate::data) struct FractionStats {
    /// Whether any number is not whole.
    pub has_fraction: bool,
    /// Whether any number is [a code](Digits::is_code) by itself.
    has_code: bool,
    /// Each spelling as its value's bits, with its number of decimals in [`DECIMALS_MASK`]. The
    /// list ascends, and is emptied for good once there are too many.
    spellings: Vec<u64>,
    has_too_many: bool,
    current_file: FileStyle,
    has_earlier_uneven_file: bool,
}

/// How many decimals the numbers of one file have.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
struct FileStyle {
    /// Bit `n` is set if a number has `n` decimals.
    decimals: u64,
    /// Whether a number ends in 0. The `.0` with which many programs end a whole number does not count.
    has_final_zero: bool,
}

impl FileStyle {
    fn is_uneven(self) -> bool {
        self.has_final_zero && self.decimals.count_ones() > 1
    }
}

impl FractionStats {
    /// Counts any text that is a number with a decimal mark.
    #[inline]
    pub fn add_text(&mut self, text: &[u8], notation: DecimalNotation) {
        if let Some(digits) = Digits::parse(text, notation) {
            self.has_code |= digits.is_code();
            self.has_fraction |= digits.decimals.iter().any(|&digit| digit != b'0');
            self.add(digits.value(), digits.decimals.len(), text);
        }
    }

    /// Like [`Self::add_text`], for text that has been read as `number`. The caller sets
    /// `has_fraction`.
    #[inline]
    pub fn add_short(&mut self, number: ShortNumber, text: &[u8]) {
        if let Some(decimals @ 1..) = number.decimals {
            self.has_code |=
                matches!(text, [b'0', b'0'..=b'9', ..] | [b'-', b'0', b'0'..=b'9', ..]);
            self.add(number.value(), decimals, text);
        }
    }

    #[inline]
    fn add(&mut self, value: f64, decimals: usize, text: &[u8]) {
        let decimals = DECIMALS_MASK.min(decimals as u64);
        self.current_file.decimals |= 1 << decimals;
        self.current_file.has_final_zero |= (decimals > 1) & text.ends_with(b"0");
        if !self.has_too_many {
            // Adding 0 turns -0 into 0.
            self.insert(((value + 0.0).to_bits() & !DECIMALS_MASK) | decimals);
        }
    }

    fn insert(&mut self, spelling: u64) {
        match self.spellings.binary_search(&spelling) {
            Err(_) if self.spellings.len() == MAX_SPELLINGS => self.stop_comparing(),
            Err(index) if !self.has_too_many => self.spellings.insert(index, spelling),
            _ => {}
        }
    }

    fn stop_comparing(&mut self) {
        (self.spellings, self.has_too_many) = (Vec::new(), true);
    }

    /// Empty statistics for the rows that follow, which do not compare spellings in vain.
    pub fn for_later_rows(&self) -> Self {
        Self { has_too_many: self.has_too_many, ..Self::default() }
    }

    /// Adds the statistics of later rows of the current file.
    pub fn append(&mut self, later: Self) {
        self.has_fraction |= later.has_fraction;
        self.has_code |= later.has_code;
        self.current_file.decimals |= later.current_file.decimals;
        self.current_file.has_final_zero |= later.current_file.has_final_zero;
        if later.has_too_many {
            self.stop_comparing();
        }
        later.spellings.into_iter().for_each(|spelling| self.insert(spelling));
    }

    /// Begins another file, which another program may have saved.
    pub fn start_file(&mut self) {
        self.has_earlier_uneven_file |= mem::take(&mut self.current_file).is_uneven();
    }

    /// What makes a fraction's key if the column is categorical. `None` if it has no fractions.
    pub fn decision(&self) -> Option<Fractions> {
        let is_uneven = self.has_earlier_uneven_file || self.current_file.is_uneven();
        let has_twins = self.spellings.windows(2).any(|pair| pair[0] ^ pair[1] <= DECIMALS_MASK);
        if self.has_code || (is_uneven && (has_twins || self.has_too_many)) {
            Some(Fractions::Digits)
        } else {
            self.has_fraction.then_some(Fractions::Value)
        }
    }
}
