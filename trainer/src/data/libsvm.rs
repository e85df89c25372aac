//! Reads LibSVM files: a label, then `id:value` pairs. Ids are kept exactly, as keys.

use std::path::Path;

use super::ahead::RowsAhead;
use super::cell::{self, read_label};
use super::number::{Cell, Notation};
use super::reading::Reading;
use super::record::{Fault, Next, Reader, Record};
use super::schema::Label;
use super::text::pairs::{is_label, split_pair, tokens};
use super::text::{Dialect, TextRows};
use crate::error::{Place, Result, quoted};

pub(super) struct LibSvmReader {
    rows: RowsAhead,
    label: Label,
    id_limit: Option<u64>,
}

impl LibSvmReader {
    pub fn open(path: &Path, reading: &Reading) -> Result<Self> {
        let rows = RowsAhead::new(path, TextRows::open(path, Some(Dialect::LibSvm))?)?;
        Ok(Self { rows, label: reading.label(), id_limit: reading.schema.id_limit })
    }

    fn parse<'a>(
        &self,
        first: &'a [u8],
        rest: impl Iterator<Item = &'a [u8]>,
        record: &mut Record,
    ) -> Result<(), Fault> {
        if is_label(first) {
            read_label(first, self.label, Notation::POINT, record)?;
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
        let id = cell::id(id)
            .ok_or_else(|| refuse("has an id that is not a whole number from 0 to 2^64-1"))?;
        if let Some(limit) = self.id_limit.filter(|&limit| id >= limit) {
            return Err(refuse(&format!(
                "has an id that is not below the embedding's {limit} rows"
            )));
        }
        match Cell::plain(value) {
            Cell::Number(0.0) => {}
            Cell::Number(value) if (value as f32).is_finite() => {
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
            let mut tokens = tokens(self.rows.row().fields());
            if let Some(first) = tokens.next() {
                return Next::of(self.parse(first, tokens, record), self);
            }
        }
        Ok(Next::End)
    }

    fn place(&self) -> Place {
        self.rows.place()
    }
}
