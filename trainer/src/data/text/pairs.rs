//! The words of a line in LibSVM's dialect.

use crate::data::number::Cell;

/// Whether a line is a label followed by at least one pair.
pub(super) fn has_features(line: &[u8]) -> bool {
    let mut tokens = tokens(std::iter::once(line));
    tokens.next().is_some_and(is_label)
        && tokens.next().and_then(split_pair).is_some_and(|(id, value)| {
            id.iter().all(u8::is_ascii_digit) && matches!(Cell::plain(value), Cell::Number(_))
        })
}

/// The words of a line before its comment, without the query id that ranking files carry.
pub(in crate::data) fn tokens<'a>(
    pieces: impl Iterator<Item = &'a [u8]>,
) -> impl Iterator<Item = &'a [u8]> {
    pieces
        .flat_map(|piece| piece.split(u8::is_ascii_whitespace))
        .take_while(|token| !token.starts_with(b"#"))
        .filter(|token| !token.is_empty() && !token.starts_with(b"qid:"))
}

pub(in crate::data) fn is_label(token: &[u8]) -> bool {
    !token.iter().any(|byte| b":,;".contains(byte))
}

pub(in crate::data) fn split_pair(token: &[u8]) -> Option<(&[u8], &[u8])> {
    let colon = token.iter().position(|&byte| byte == b':')?;
    Some((&token[..colon], &token[colon + 1..]))
}
