//! A row of fields as text, whichever format it came from.

use std::borrow::Cow;

use csv::ByteRecord;
use encoding_rs::WINDOWS_1252;
use unicode_normalization::UnicodeNormalization;

use crate::error::Result;

pub(super) const MAX_ROW_BYTES: usize = 4 << 20;
/// Stands between the items of a list, in formats that have lists. No text holds it.
pub(super) const LIST_SEPARATOR: char = '\x1f';

pub(super) trait Rows: Send {
    /// Replaces `row` with the next one. Returns false at the end.
    fn read(&mut self, row: &mut Row) -> Result<bool>;
}

/// Its fields are UTF-8 in normal form C, and come without the spaces and quotes around them.
#[derive(Clone, Default)]
pub(super) struct Row {
    pub raw: ByteRecord,
    /// Where it begins, from 1.
    pub line: u64,
    /// Why it cannot be used.
    pub fault: Option<&'static str>,
    /// The first line since the previous row that had delimiters and no values.
    pub hollow_line: Option<u64>,
}

impl Row {
    pub fn len(&self) -> usize {
        self.raw.len()
    }

    #[inline]
    pub fn field(&self, index: usize) -> &[u8] {
        self.raw.get(index).map_or(&[], bare)
    }

    pub fn fields(&self) -> impl Iterator<Item = &[u8]> {
        self.raw.iter().map(bare)
    }

    /// How many fields hold anything.
    pub fn filled(&self) -> usize {
        self.fields().filter(|field| !field.is_empty()).count()
    }

    /// The length without the empty fields at the end.
    pub fn used_len(&self) -> usize {
        (0..self.len()).rfind(|&index| !self.field(index).is_empty()).map_or(0, |last| last + 1)
    }

    pub fn bytes(&self) -> usize {
        self.raw.as_slice().len() + self.len()
    }

    /// Brings the fields into their one form. A row of ASCII needs none of this.
    pub fn normalise(&mut self, spare: &mut ByteRecord) {
        spare.clear();
        self.raw.iter().for_each(|field| spare.push_field(normalised(field).as_bytes()));
        std::mem::swap(&mut self.raw, spare);
    }

    /// For a row that was split without regard to quotes. Spreadsheets write `"a ""b"""` there too.
    pub fn undouble_quotes(&mut self, spare: &mut ByteRecord) {
        spare.clear();
        for field in &self.raw {
            match (field, str::from_utf8(field)) {
                ([b'"', .., b'"'], Ok(text)) => {
                    let inside = text[1..text.len() - 1].replace("\"\"", "\"");
                    spare.push_field(inside.as_bytes());
                }
                _ => spare.push_field(field),
            }
        }
        std::mem::swap(&mut self.raw, spare);
    }
}

/// Text in normal form C, with plain spaces for no-break ones and no byte-order marks.
pub(super) fn normalised(text: &[u8]) -> Cow<'_, str> {
    let text = str::from_utf8(text)
        .map_or_else(|_| WINDOWS_1252.decode_without_bom_handling(text).0, Cow::from);
    if text.is_ascii() {
        return text;
    }
    let visible = text.nfc().filter(|character| !matches!(character, '\u{feff}' | '\u{200b}'));
    visible
        .map(
            |character| {
                if character.is_whitespace() && !character.is_ascii() { ' ' } else { character }
            },
        )
        .collect()
}

/// The parser leaves the quotes on a field of a tab-separated file, or on one that follows a space.
#[inline]
fn bare(field: &[u8]) -> &[u8] {
    if matches!(field, [first, ..] if *first > b'"') && matches!(field, [.., last] if *last > b' ')
    {
        return field;
    }
    match field.trim_ascii() {
        [b'"', inside @ .., b'"'] => inside.trim_ascii(),
        field => field,
    }
}
