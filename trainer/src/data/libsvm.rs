//! Reads LibSVM files: a label, then `id:value` pairs. Ids are kept exactly, as keys.

use std::path::Path;

use super::ahead::RowsAhead;
use super::cell::{Cell, read_label};
use super::dialect::Dialect;
use super::record::{Reader, Record};
use super::rows::Rows;
use crate::error::{Place, Result, quoted};

pub(super) struct LibSvmReader {
    rows: RowsAhead,
}

impl LibSvmReader {
    pub fn open(path: &Path) -> Result<Self> {
        Ok(Self { rows: RowsAhead::new(Rows::open(path, Some(Dialect::LibSvm))?, false)? })
    }
}

impl Reader for LibSvmReader {
    fn read(&mut self, record: &mut Record) -> Result<bool> {
        while self.rows.advance()? {
            let mut tokens = tokens(self.rows.row().fields());
            let Some(label) = tokens.next() else { continue };
            parse(label, tokens, record).map_err(|problem| self.place().refuse(problem))?;
            return Ok(true);
        }
        Ok(false)
    }

    fn place(&self) -> Place {
        self.rows.place()
    }
}

/// Whether a line is a label followed by at least one pair.
pub(super) fn has_features(line: &[u8]) -> bool {
    let mut tokens = tokens(std::iter::once(line));
    tokens.next().is_some_and(is_label)
        && tokens.next().and_then(split_pair).is_some_and(|(id, value)| {
            id.iter().all(u8::is_ascii_digit) && matches!(Cell::of(value), Cell::Number(_))
        })
}

/// The words of a line before its comment, without the query id that ranking files carry.
fn tokens<'a>(pieces: impl Iterator<Item = &'a [u8]>) -> impl Iterator<Item = &'a [u8]> {
    pieces
        .flat_map(|piece| piece.split(u8::is_ascii_whitespace))
        .take_while(|token| !token.starts_with(b"#"))
        .filter(|token| !token.is_empty() && !token.starts_with(b"qid:"))
}

fn is_label(token: &[u8]) -> bool {
    !token.iter().any(|byte| b":,;".contains(byte))
}

fn split_pair(token: &[u8]) -> Option<(&[u8], &[u8])> {
    let colon = token.iter().position(|&byte| byte == b':')?;
    Some((&token[..colon], &token[colon + 1..]))
}

fn parse<'a>(
    label: &[u8],
    pairs: impl Iterator<Item = &'a [u8]>,
    record: &mut Record,
) -> Result<(), String> {
    if !is_label(label) {
        return Err(format!(
            "{} is not one label; each line of a LibSVM file is a label, then id:value pairs",
            quoted(label)
        ));
    }
    read_label(label, &mut record.label)?;
    for pair in pairs {
        let refuse = |why| format!("{} {why}; correct or remove the line", quoted(pair));
        let (id, value) = split_pair(pair).ok_or_else(|| refuse("is not an id:value pair"))?;
        let id = str::from_utf8(id).ok().and_then(|id| id.parse().ok());
        let id =
            id.ok_or_else(|| refuse("has an id that is not a whole number from 0 to 2^64-1"))?;
        match Cell::of(value) {
            Cell::Number(0.0) => {}
            Cell::Number(value) if (value as f32).is_finite() => {
                record.bag.push((id, value as f32))
            }
            _ => return Err(refuse("has a value that is not a finite number")),
        }
    }
    Ok(())
}
