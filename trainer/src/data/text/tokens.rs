//! The tokens of a line in LibSVM's format, or in PaddleRec's slot format.

use crate::data::value::number::{Parsed, is_integer};
use crate::data::value::truth::truth;

/// The words of a line before its comment.
pub(in crate::data) fn tokens<'a>(
    pieces: impl Iterator<Item = &'a [u8]>,
) -> impl Iterator<Item = &'a [u8]> {
    pieces
        .flat_map(|piece| piece.split(u8::is_ascii_whitespace))
        .take_while(|token| !token.starts_with(b"#"))
        .filter(|token| !token.is_empty())
}

/// Ranking files in LibSVM's format carry the id of each line's query.
pub(in crate::data) fn is_query_id(token: &[u8]) -> bool {
    token.starts_with(b"qid:")
}

pub(in crate::data) fn split_pair(token: &[u8]) -> Option<(&[u8], &[u8])> {
    let colon = token.iter().position(|&byte| byte == b':')?;
    Some((&token[..colon], &token[colon + 1..]))
}

pub(super) fn is_number(token: &[u8]) -> bool {
    fast_float2::parse::<f64, _>(token).is_ok()
}

/// Whether a token can be a label without a slot's name: a number or a truth value.
pub(in crate::data) fn is_bare_label(token: &[u8]) -> bool {
    matches!(Parsed::plain(token), Parsed::Value(_))
        || truth(&String::from_utf8_lossy(token).to_lowercase()).is_some()
}

pub(super) fn is_libsvm_pair(token: &[u8]) -> bool {
    split_pair(token).is_some_and(|(id, value)| is_integer(id) && is_number(value))
}

/// A slot's name and its value.
pub(in crate::data) fn split_slot(token: &[u8]) -> Option<(&[u8], &[u8])> {
    let is_name =
        |byte: &u8| byte.is_ascii_alphanumeric() || b"_-.".contains(byte) || !byte.is_ascii();
    split_pair(token).filter(|(name, value)| {
        !name.is_empty() && name.iter().all(is_name) && !value.contains(&b':')
    })
}
