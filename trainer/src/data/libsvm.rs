//! Reads LibSVM files: a label, then `id:value` pairs. Ids are kept exactly, as keys.

use std::path::{Path, PathBuf};

use super::context::ReadContext;
use super::label::read_label;
use super::parallel::{ChunkFormat, ChunkReader, ParallelReader};
use super::record::{ReadOutcome, Record, RecordReader, RowError};
use super::schema::Label;
use super::text::row::RowChunk;
use super::text::tokens::{is_query_id, split_pair, tokens};
use super::text::{TextFormat, TextRows};
use super::value::number::Parsed;
use super::value::{Locale, Value};
use crate::error::{Location, Result, quoted};

pub(super) fn open<'a>(
    path: &Path,
    context: &ReadContext<'a>,
) -> Result<impl RecordReader + use<'a>> {
    let rows = TextRows::open(path, context.spec, Some(TextFormat::LibSvm))?;
    let reader = LibSvmReader {
        chunk: RowChunk::default(),
        path: path.to_owned(),
        label: context.label(),
        id_limit: context.schema.id_limit,
    };
    Ok(ParallelReader::new(path, rows, reader, context))
}

/// Reads the records of one chunk of a LibSVM file.
#[derive(Clone)]
struct LibSvmReader {
    chunk: RowChunk,
    path: PathBuf,
    label: Label,
    id_limit: Option<u64>,
}

impl ChunkFormat for LibSvmReader {
    fn reader<'a>(&'a self, _: &ReadContext<'a>) -> impl ChunkReader + 'a {
        self.clone()
    }
}

impl ChunkReader for LibSvmReader {
    fn chunk(&mut self) -> &mut RowChunk {
        &mut self.chunk
    }
}

impl LibSvmReader {
    fn parse<'a>(
        &self,
        first: &'a [u8],
        rest: impl Iterator<Item = &'a [u8]>,
        record: &mut Record,
    ) -> Result<(), RowError> {
        if !first.iter().any(|byte| b":,;".contains(byte)) {
            read_label(Value::Text(first), self.label, Locale::PLAIN, record)?;
        } else if self.label == Label::None {
            self.parse_pair(first, record)?;
        } else {
            return Err(RowError::BadLine(format!(
                "{} is not one label; each line of a LibSVM file is a label, then id:value pairs",
                quoted(first)
            )));
        }
        rest.into_iter().try_for_each(|pair| self.parse_pair(pair, record))
    }

    fn parse_pair(&self, pair: &[u8], record: &mut Record) -> Result<(), RowError> {
        let refuse = |why: &str| {
            RowError::BadLine(format!("{} {why}; correct or remove the line", quoted(pair)))
        };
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
            // A missing feature is left out, like a feature whose value is 0.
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

impl RecordReader for LibSvmReader {
    fn read(&mut self, record: &mut Record) -> Result<ReadOutcome> {
        while self.chunk.advance() {
            if let Some(error) = self.chunk.row().error {
                return Ok(ReadOutcome::Bad(error.to_string()));
            }
            let mut tokens = tokens(self.chunk.row().fields()).filter(|token| !is_query_id(token));
            if let Some(first) = tokens.next() {
                return ReadOutcome::of(self.parse(first, tokens, record), self);
            }
        }
        Ok(ReadOutcome::End)
    }

    fn location(&self) -> Location {
        Location::line(&self.path, self.chunk.row().line)
    }
}
