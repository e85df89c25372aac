//! A table file with its first rows in memory, to be examined before they are read as data.

use std::cmp::Reverse;
use std::collections::{BTreeMap, VecDeque};
use std::path::PathBuf;

use crate::data::files::{Kind, Source};
use crate::data::number::Notation;
use crate::data::request::DataSpec;
use crate::data::row::{Row, Rows};
use crate::data::text::{Dialect, TextRows};
use crate::error::{Place, Result};

pub(super) const SAMPLE_ROWS: usize = 10_000;
pub(super) const SAMPLE_BYTES: usize = 4 << 20;
/// Enough to find the header and the width, and cheap enough for every one of many files.
const FIRST_ROWS: usize = 500;
const MAX_TITLE_ROWS: usize = 30;

pub(in crate::data) struct Head {
    pub path: PathBuf,
    /// `None` if the file is not text.
    pub dialect: Option<Dialect>,
    /// Whether there is a header, if the format or the user says so.
    pub(super) has_header: Option<bool>,
    pub(super) notation: Notation,
    /// What each field holds, if the format says so.
    pub(super) forms: Vec<Form>,
    pub rows: VecDeque<Row>,
    rest: Option<Box<dyn Rows>>,
    bytes: usize,
}

#[derive(Clone, Copy, PartialEq)]
#[cfg_attr(not(feature = "parquet"), expect(dead_code))]
pub(super) enum Form {
    Value,
    List,
    /// A struct, a map, or a list of lists or of floats, which can only be left out.
    Nested,
}

impl Head {
    pub fn open(source: &Source, spec: &DataSpec) -> Result<Self> {
        let mut head = Self {
            path: source.path.clone(),
            dialect: None,
            has_header: Some(true),
            notation: Notation::POINT,
            forms: Vec::new(),
            rows: VecDeque::new(),
            rest: None,
            bytes: 0,
        };
        match source.kind {
            Kind::Parquet => head.open_parquet()?,
            _ => head.open_text(spec)?,
        }
        head.extend(FIRST_ROWS)?;
        Ok(head)
    }

    fn open_text(&mut self, spec: &DataSpec) -> Result<()> {
        let dialect = spec.delimiter.map(|delimiter| Dialect::Table { delimiter: delimiter.0 });
        let rows = TextRows::open(&self.path, dialect)?;
        self.notation = match (spec.decimal, rows.dialect) {
            (Some(decimal), _) => Notation::Known(decimal),
            // Spreadsheets turn to semicolons where the comma is the decimal mark.
            (None, Dialect::Table { delimiter: b';' }) => Notation::Unknown,
            (None, _) => Notation::LikelyPoint,
        };
        (self.dialect, self.has_header) = (Some(rows.dialect), spec.header);
        self.rest = Some(Box::new(rows));
        Ok(())
    }

    #[cfg(feature = "parquet")]
    fn open_parquet(&mut self) -> Result<()> {
        let rows = super::parquet::ParquetRows::open(&self.path)?;
        self.rows.push_back(rows.header());
        self.forms = rows.forms();
        self.rest = Some(Box::new(rows));
        Ok(())
    }

    #[cfg(not(feature = "parquet"))]
    fn open_parquet(&mut self) -> Result<()> {
        let problem = "this build cannot read Parquet; build with --features parquet, or convert the file to CSV";
        Err(Place::file(&self.path).refuse(problem))
    }

    /// Reads on until there are `rows` rows, if the file and the memory allow.
    pub(super) fn extend(&mut self, rows: usize) -> Result<()> {
        while self.rows.len() < rows
            && self.bytes < SAMPLE_BYTES
            && let Some(rest) = &mut self.rest
        {
            let mut row = Row::default();
            if !rest.read(&mut row)? {
                self.rest = None;
            } else {
                if row.fault.is_some() {
                    row.raw = csv::ByteRecord::new();
                }
                self.bytes += row.bytes();
                self.rows.push_back(row);
            }
        }
        Ok(())
    }

    pub(super) fn place(&self, row: usize) -> Place {
        match self.rows.get(row).filter(|_| self.dialect.is_some()) {
            Some(row) => Place::line(&self.path, row.line),
            None => Place::file(&self.path),
        }
    }

    pub(super) fn form(&self, field: usize) -> Form {
        self.forms.get(field).copied().unwrap_or(Form::Value)
    }

    /// The number of fields that most rows have, from row `start` on. Titles tend to have one.
    pub(super) fn width(&self, start: usize) -> Option<usize> {
        let mut widths = BTreeMap::new();
        for (index, row) in
            self.rows.iter().enumerate().skip(start).filter(|(_, row)| row.fault.is_none())
        {
            widths.entry(row.len()).or_insert((0, Reverse(index))).0 += 1;
        }
        widths.into_iter().max_by_key(|&(width, rows)| (width > 1, rows)).map(|(width, _)| width)
    }

    /// The rows from `start` on that have `width` fields.
    pub(super) fn body(&self, start: usize, width: usize) -> impl Iterator<Item = &Row> + Clone {
        self.rows.iter().skip(start).filter(move |row| row.len() == width)
    }

    /// The rows that have nothing but titles and notes above them.
    pub(super) fn header_candidates(&self) -> impl DoubleEndedIterator<Item = usize> {
        let is_note = |row: &Row, header: &Row| {
            let (filled, names) = (row.filled(), header.filled());
            row.fault.is_none() && filled < names && (filled <= 2 || filled * 2 <= names)
        };
        let most = if self.dialect.is_some() { MAX_TITLE_ROWS } else { 0 };
        (0..self.rows.len().min(most + 1)).filter(move |&index| {
            self.rows.iter().take(index).all(|row| is_note(row, &self.rows[index]))
        })
    }
}

impl Rows for Head {
    fn read(&mut self, row: &mut Row) -> Result<bool> {
        match (self.rows.pop_front(), &mut self.rest) {
            (Some(first), _) => {
                *row = first;
                Ok(true)
            }
            (None, Some(rest)) => rest.read(row),
            (None, None) => Ok(false),
        }
    }
}
