//! Tidies text, so that values that look the same get the same key.

use std::borrow::Cow;

use unicode_normalization::{IsNormalized, UnicodeNormalization, is_nfc_quick};

/// Text in normal form C, with plain spaces for no-break ones and no byte-order marks.
pub(super) fn normalised(text: &str) -> Cow<'_, str> {
    let is_invisible = |character: char| matches!(character, '\u{feff}' | '\u{200b}');
    let is_odd_space = |character: char| !character.is_ascii() && character.is_whitespace();
    let is_normal = || {
        is_nfc_quick(text.chars()) == IsNormalized::Yes
            && !text.contains(|character| is_invisible(character) || is_odd_space(character))
    };
    if text.is_ascii() || is_normal() {
        return text.into();
    }
    let visible = text.nfc().filter(|&character| !is_invisible(character));
    visible.map(|character| if is_odd_space(character) { ' ' } else { character }).collect()
}

/// Removes the spaces and quotes around a field. The CSV parser leaves the quotes on a field of a
/// tab-separated file, and on a field that follows a space.
#[inline]
pub(super) fn unquoted(field: &[u8]) -> &[u8] {
    if matches!(field, [first, ..] if *first > b'"') && matches!(field, [.., last] if *last > b' ')
    {
        return field;
    }
    match field.trim_ascii() {
        [b'"', inside @ .., b'"'] => inside.trim_ascii(),
        field => field,
    }
}
