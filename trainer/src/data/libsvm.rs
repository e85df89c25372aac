//! Reads LibSVM files: a label, then `id:value` pairs. Ids are kept exactly, as keys.

use std::path::Path;

use super::reading::Reading;
use super::record::{Fault, Next, Reader, Record};
use super::row::RowCursor;
use super::schema::Label;
use super::text::tokens::{is_query_id, split_pair, tokens};
use super::text::{TextFormat, TextRows};
use super::value::label::read_label;
use super::value::number::Parsed;
use super::value::{Locale, Value};
use crate::error::{Location, Result, quoted};

pub(super) struct LibSvmReader {
    rows: RowCursor,
    label: Label,
    id_limit: Option<u64>,
}

impl LibSvmReader {
    pub fn open(path: &Path, reading: &Reading) -> Result<Self> {
        let rows =
            RowCursor::new(path, TextRows::open(path, reading.spec, Some(TextFormat::LibSvm))?)?;
        Ok(Self { rows, label: reading.label(), id_limit: reading.schema.id_limit })
    }

    fn parse<'a>(
        &self,
        first: &'a [u8],
        rest: impl Iterator<Item = &'a [u8]>,
        record: &mut Record,
    ) -> Result<(), Fault> {
        if !first.iter().any(|byte| b":,;".contains(byte)) {
            read_label(Value::Text(first), self.label, Locale::PLAIN, record)?;
        } else if self.label == Label::None {
            self.parse_pair(first, record)?;
        } else {
            return Err(Fault::Line(format!(
                "{} is not one label; each line of a LibSVM file is a label, then id:value pairs",
                quoted(first)
            )));
        }
        rest.into_iter().try_for_each(|pair| self.parse_pair(pair, record))
    }

    fn parse_pair(&self, pair: &[u8], record: &mut Record) -> Result<(), Fault> {
        let refuse =
            |why: &str| Fault::Line(format!("{} {why}; correct or remove the line", quoted(pair)));
        let (id, value) = split_pair(pair).ok_or_else(|| refuse("is not an id:value pair"))?;
        let id = str::from_utf8(id)
            .ok()
            .and_then(|id| id.parse::<u64>().ok())
            .ok_or_else(|| refuse("has an id that is not a whole number from 0 to 2^64-1"))?;
        if let Some(limit) = self.id_limit.filter(|&limit| id >= limit) {
            return Err(refuse(&format!(
                "has an id that is not below the embedding's {limit} rows"
            )));
        }
        match Parsed::plain(value) {
            // A feature that is missing is left out, as one of 0 is.
            Parsed::Value(0.0) => {}
            Parsed::Missing if value.eq_ignore_ascii_case(b"nan") => {}
            Parsed::Value(value) if (value as f32).is_finite() => {
                record.keys.push(id);
                record.values.push(value as f32);
            }
            _ => return Err(refuse("has a value that is not a finite number")),
        }
        Ok(())
    }
}

impl Reader for LibSvmReader {
    fn read(&mut self, record: &mut Record) -> Result<Next> {
        while self.rows.advance()? {
            if let Some(fault) = self.rows.row().fault {
                return Ok(Next::Bad(fault.to_owned()));
            }
            let mut tokens = tokens(self.rows.row().fields()).filter(|token| !is_query_id(token));
            if let Some(first) = tokens.next() {
                return Next::of(self.parse(first, tokens, record), self);
            }
        }
        Ok(Next::End)
    }

    fn place(&self) -> Location {
        self.rows.place()
    }
}
