//! A delimited file with its first rows in memory, to find its header before it is read as data.

use std::cmp::Reverse;
use std::collections::{BTreeMap, VecDeque};
use std::path::{Path, PathBuf};

use crate::data::request::DataSpec;
use crate::data::row::{Row, Rows};
use crate::data::text::{TextFormat, TextRows};
use crate::data::value::number::{Notation, Parsed, is_word};
use crate::data::value::{Locale, time};
use crate::error::{Location, Result};

/// Enough to find the header and the width, and cheap enough for every one of many files.
const FIRST_ROWS: usize = 500;
/// So many rows are searched for a number or a date that shows how the file writes them.
const MOST_ROWS: usize = 10_000;
const MOST_BYTES: usize = 4 << 20;
const MAX_TITLE_ROWS: usize = 30;

pub(in crate::data) struct Head {
    pub(super) path: PathBuf,
    pub(super) format: TextFormat,
    /// Whether there is a header, if the user says so.
    pub(super) has_header: Option<bool>,
    notation: Notation,
    pub(super) rows: VecDeque<Row>,
    /// It carries the empty rows at the end of a file that has been read whole.
    end_marker: Option<Row>,
    rest: TextRows,
    bytes: usize,
}

impl Head {
    pub(super) fn read(path: &Path, rows: TextRows, spec: &DataSpec) -> Result<Self> {
        let notation = match (spec.decimal, rows.format) {
            (Some(decimal), _) => Notation::Known(decimal),
            // Spreadsheets turn to semicolons where the comma is the decimal mark.
            (None, TextFormat::Delimited(b';')) => Notation::Unknown,
            (None, _) => Notation::LikelyPoint,
        };
        let mut head = Self {
            path: path.to_owned(),
            format: rows.format,
            has_header: spec.header,
            notation,
            rows: VecDeque::new(),
            end_marker: None,
            rest: rows,
            bytes: 0,
        };
        head.extend(FIRST_ROWS).map(|()| head)
    }

    /// Reads on until there are `rows` rows, if the file and the memory allow.
    fn extend(&mut self, rows: usize) -> Result<()> {
        while self.rows.len() < rows && self.bytes < MOST_BYTES {
            let mut row = Row::default();
            if !self.rest.read(&mut row)? {
                break;
            } else if row.len() == 0 {
                self.end_marker = Some(row);
                break;
            } else if row.fault.is_some() {
                row.raw = Default::default();
            }
            self.bytes += row.bytes();
            self.rows.push_back(row);
        }
        Ok(())
    }

    /// How these fields write numbers and dates, in the rows from `start` on.
    pub(super) fn locale(
        &mut self,
        start: usize,
        width: usize,
        fields: &[usize],
    ) -> Result<Locale> {
        let is_ambiguous_date = |text| time::parse(text, None) == Parsed::Ambiguous;
        let has_ambiguous_date = self.cells(start, width, fields).any(is_ambiguous_date);
        if has_ambiguous_date || self.notation == Notation::Unknown {
            self.extend(start + MOST_ROWS)?;
        }
        Ok(Locale {
            notation: self.notation.settle(self.cells(start, width, fields)),
            date_order: self.cells(start, width, fields).find_map(time::date_order),
        })
    }

    fn cells(&self, start: usize, width: usize, fields: &[usize]) -> impl Iterator<Item = &[u8]> {
        self.body(start, width).flat_map(|row| fields.iter().map(|&field| row.field(field)))
    }

    /// Whether most of a field's values from row `start` on are numbers.
    pub(super) fn is_numeric(&self, start: usize, width: usize, field: usize) -> bool {
        let values = self.body(start, width).map(|row| row.field(field));
        let values = values.filter(|text| Parsed::plain(text) != Parsed::Missing);
        values.map(|text| if is_word(text) { -1 } else { 1 }).sum::<i64>() > 0
    }

    /// The file without its first `start` rows.
    pub(super) fn starting_at(mut self, start: usize) -> Self {
        self.rows.drain(..start);
        self
    }

    pub(super) fn place(&self, row: usize) -> Location {
        Location { path: self.path.clone(), line: self.rows.get(row).map(|row| row.line) }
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
        (0..self.rows.len().min(MAX_TITLE_ROWS + 1)).filter(move |&index| {
            self.rows.iter().take(index).all(|row| is_note(row, &self.rows[index]))
        })
    }
}

impl Rows for Head {
    fn read(&mut self, row: &mut Row) -> Result<bool> {
        match self.rows.pop_front().or_else(|| self.end_marker.take()) {
            Some(first) => {
                *row = first;
                Ok(true)
            }
            None => self.rest.read(row),
        }
    }
}
