//! Counts the kinds of value in a column, to tell whether it holds numbers.
//!
//! A column that is nearly all numbers counts as numeric, so that the reader refuses its stray word
//! instead of quietly turning every number into a category.

use crate::data::cell::{category, is_whole};
use crate::data::classes::are_strays;
use crate::data::number::{Cell, is_formatted_number};

#[derive(Default)]
pub(super) struct Tally {
    pub numbers: u64,
    /// Those of the numbers that are not written as whole ones.
    pub fractions: u64,
    pub words: u64,
    /// Whole numbers with more digits than any measurement has.
    pub ids: u64,
}

impl Tally {
    pub fn values(&self) -> u64 {
        self.numbers + self.words + self.ids
    }

    pub fn is_mostly_numbers(&self) -> bool {
        self.numbers > self.words + self.ids
    }

    /// A user who `expects_bad_lines` may have more of them.
    pub fn is_numeric(&self, expects_bad_lines: bool) -> bool {
        let are_few = are_strays(self.words, self.numbers)
            || (expects_bad_lines && self.words * 10 <= self.numbers);
        self.is_mostly_numbers() && are_few
    }
}

impl<'a> FromIterator<&'a [u8]> for Tally {
    fn from_iter<I: IntoIterator<Item = &'a [u8]>>(values: I) -> Self {
        let mut tally = Self::default();
        for text in values {
            match Cell::plain(text) {
                Cell::Missing => {}
                Cell::Number(_) if text.len() > 15 && text.iter().all(u8::is_ascii_digit) => {
                    tally.ids += 1
                }
                Cell::Word if !is_formatted_number(text) => tally.words += 1,
                _ => {
                    tally.numbers += 1;
                    tally.fractions += u64::from(!is_whole(category(text)));
                }
            }
        }
        tally
    }
}

pub(super) fn is_word(text: &[u8]) -> bool {
    Cell::plain(text) == Cell::Word && !is_formatted_number(text)
}
