//! PaddleRec's slot format: `click:1 dense_feature:0.3 dense_feature:0.1 1:715353`.
//!
//! Each slot is a column. A line has its slots in any order, and each any number of times.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use hashbrown::{HashMap, HashSet};

use super::rows::{ChunkRows, NextRow, TableRows};
use crate::data::context::ReadContext;
use crate::data::record::RowError;
use crate::data::schema::MAX_COLUMNS;
use crate::data::text::TextRows;
use crate::data::text::row::{Row, RowChunk, RowCursor};
use crate::data::text::tokens::{is_bare_label, split_slot, tokens};
use crate::data::value::{RowValues, Value};
use crate::error::{Location, Result, quoted};

/// The slot of a value that stands first in its line, without a name.
const BARE_LABEL: &[u8] = b"label";

/// Reads the whole file, and returns the names of all its slots in lower case.
pub(super) fn names(path: &Path, rows: TextRows) -> Result<Vec<String>> {
    let (mut rows, mut names) = (RowCursor::new(path, rows)?, HashSet::<Vec<u8>>::new());
    while rows.advance()? {
        let row = rows.row();
        let has_new_name = slots(row).flatten().any(|(name, _)| !names.contains(name));
        // A bad line is refused or skipped when it is read, and brings no column.
        if has_new_name && row.error.is_none() && slots(row).all(|slot| slot.is_ok()) {
            for (name, _) in slots(row).flatten() {
                names.get_or_insert_with(name, <[u8]>::to_vec);
            }
        }
        if names.len() > MAX_COLUMNS {
            return Err(rows.location().refuse(format!(
                "there are more than {MAX_COLUMNS} slots; write each pair as slot:value, with the \
                 slot first, or use LibSVM's format"
            )));
        }
    }
    let names = names.iter().map(|name| String::from_utf8_lossy(name).to_lowercase());
    Ok(names.collect::<BTreeSet<_>>().into_iter().collect())
}

/// The names of the slots that are read, profiled or kept. Any other slot is skipped.
pub(super) fn wanted_names(context: &ReadContext) -> Vec<String> {
    let profile = context.profile.map(|profile| profile.borrow());
    let profiled = profile.iter().flat_map(|profile| &profile.table.columns);
    let names =
        context.schema.columns.iter().chain(profiled).filter_map(|column| column.known_name());
    let names = names.chain(context.kept.iter().map(|kept| &*kept.name)).map(str::to_lowercase);
    names.collect::<BTreeSet<_>>().into_iter().collect()
}

/// The name and value of each slot of a line, or a token that is neither.
fn slots(row: &Row) -> impl Iterator<Item = Result<(&[u8], &[u8]), &[u8]>> {
    tokens(row.raw.iter()).enumerate().map(|(index, token)| match split_slot(token) {
        Some(slot) => Ok(slot),
        None if index == 0 && is_bare_label(token) => Ok((BARE_LABEL, token)),
        None => Err(token),
    })
}

/// The lines of one chunk of a slot file as rows of a table, with one field for each wanted slot.
#[derive(Clone)]
pub(super) struct SlotRows {
    chunk: RowChunk,
    path: PathBuf,
    /// The field of each wanted slot, by the slot's name in lower case.
    fields: HashMap<Vec<u8>, usize>,
    /// For each field, where its values in the current line lie in `bytes`.
    values: Vec<Vec<std::ops::Range<usize>>>,
    bytes: Vec<u8>,
    /// A buffer for a slot's name in lower case.
    lower_case: Vec<u8>,
    found: Arc<FoundSlots>,
}

/// What the threads that read a file have found in any of its lines so far.
#[derive(Default)]
struct FoundSlots {
    /// Set once a line had a slot, wanted or not.
    any: OnceLock<()>,
    /// Set once a line had a wanted slot.
    wanted: OnceLock<()>,
}

impl SlotRows {
    pub fn new(path: &Path, names: &[String]) -> Self {
        Self {
            chunk: RowChunk::default(),
            path: path.to_owned(),
            fields: names.iter().map(|name| name.clone().into_bytes()).zip(0..).collect(),
            values: vec![Vec::new(); names.len()],
            bytes: Vec::new(),
            lower_case: Vec::new(),
            found: Arc::default(),
        }
    }

    /// Sorts the current line's values into their fields. Returns false for a line that holds only
    /// a comment.
    fn split_line(&mut self) -> Result<bool, RowError> {
        self.values.iter_mut().for_each(Vec::clear);
        self.bytes.clear();
        let mut has_slots = false;
        for slot in slots(self.chunk.row()) {
            let (name, value) = slot.map_err(|token| {
                format!("{} is not a slot:value pair; correct or remove the line", quoted(token))
            })?;
            let field = self.fields.get(name).or_else(|| {
                self.lower_case.clear();
                self.lower_case.extend(String::from_utf8_lossy(name).to_lowercase().bytes());
                self.fields.get(&self.lower_case)
            });
            if let Some(&field) = field {
                self.values[field].push(self.bytes.len()..self.bytes.len() + value.len());
                self.bytes.extend_from_slice(value);
                self.found.wanted.get_or_init(|| ());
            }
            has_slots = true;
        }
        if has_slots {
            self.found.any.get_or_init(|| ());
        }
        Ok(has_slots)
    }
}

impl RowValues for SlotRows {
    fn value(&self, field: usize) -> Value<'_> {
        match self.values[field].len() {
            0 => Value::Null,
            1 => self.item(field, 0),
            length => Value::List(length),
        }
    }

    fn item(&self, field: usize, index: usize) -> Value<'_> {
        Value::Text(&self.bytes[self.values[field][index].clone()])
    }
}

impl ChunkRows for SlotRows {
    fn chunk(&mut self) -> &mut RowChunk {
        &mut self.chunk
    }

    fn check_file(&self) -> Result<()> {
        if self.found.any.get().is_some() && self.found.wanted.get().is_none() {
            let problem =
                "the file has none of the training data's slots; check that it is the right one";
            return Err(Location::file(&self.path).refuse(problem));
        }
        Ok(())
    }
}

impl TableRows for SlotRows {
    fn row(&self) -> &impl RowValues {
        self
    }

    fn advance(&mut self) -> Result<NextRow> {
        while self.chunk.advance() {
            if let Some(error) = self.chunk.row().error {
                return Ok(NextRow::Bad(error.to_string().into()));
            }
            match self.split_line() {
                Ok(true) => return Ok(NextRow::Row),
                Ok(false) => {}
                Err(error) => return Ok(NextRow::Bad(error)),
            }
        }
        Ok(NextRow::End)
    }

    fn location(&self) -> Location {
        Location::line(&self.path, self.chunk.row().line)
    }
}
