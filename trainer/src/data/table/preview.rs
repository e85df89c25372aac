//! A delimited file with its first rows in memory, to find its header before it is read as data.

use std::cmp::Reverse;
use std::collections::{BTreeMap, VecDeque};
use std::path::{Path, PathBuf};

use crate::data::request::DataSpec;
use crate::data::text::row::{Row, RowSource};
use crate::data::text::{TextFormat, TextRows};
use crate::data::value::number::{DecimalNotation, Parsed, is_word};
use crate::data::value::{Locale, time};
use crate::error::{Location, Result};

/// This many rows are enough to find the header and the width, and cheap to read from each of many
/// files.
const INITIAL_ROWS: usize = 500;
/// At most this many rows are searched for a number or a date that shows how the file writes them.
const MAX_LOCALE_ROWS: usize = 10_000;
const MAX_PREVIEW_BYTES: usize = 4 << 20;
/// The most rows of titles and notes that may stand above the header.
const MAX_TITLE_ROWS: usize = 30;

/// An open delimited file whose first rows are held in memory, so that its header, width and locale
/// can be found before it is read as data.
pub(in crate::data) struct FilePreview {
    pub(super) path: PathBuf,
    pub(super) format: TextFormat,
    /// Whether there is a header, if the user says so.
    pub(super) has_header: Option<bool>,
    notation: DecimalNotation,
    pub(super) rows: VecDeque<Row>,
    /// If the whole file has been read: a row without fields that counts the empty rows at the
    /// file's end.
    end_marker: Option<Row>,
    unread_rows: TextRows,
    /// The total size of the rows that have been read into `rows`.
    bytes: usize,
}

impl FilePreview {
    pub(super) fn read(path: &Path, rows: TextRows, spec: &DataSpec) -> Result<Self> {
        let notation = match (spec.decimal, rows.format) {
            (Some(decimal), _) => DecimalNotation::Known(decimal),
            // Spreadsheets turn to semicolons where the comma is the decimal mark.
            (None, TextFormat::Delimited(b';')) => DecimalNotation::Unknown,
            (None, _) => DecimalNotation::LikelyPoint,
        };
        let mut preview = Self {
            path: path.to_owned(),
            format: rows.format,
            has_header: spec.header,
            notation,
            rows: VecDeque::new(),
            end_marker: None,
            unread_rows: rows,
            bytes: 0,
        };
        preview.extend(INITIAL_ROWS).map(|()| preview)
    }

    /// Reads on until there are `rows` rows, if the file and the memory allow.
    fn extend(&mut self, rows: usize) -> Result<()> {
        while self.rows.len() < rows && self.bytes < MAX_PREVIEW_BYTES {
            let mut row = Row::default();
            if !self.unread_rows.read(&mut row)? {
                break;
            }
            if row.len() == 0 {
                self.end_marker = Some(row);
                break;
            }
            if row.error.is_some() {
                row.raw = Default::default();
            }
            self.bytes += row.bytes();
            self.rows.push_back(row);
        }
        Ok(())
    }

    /// Works out how `fields` write numbers and dates, from the rows from `start` on. If
    /// `doubts_point`, then `1.234` is no evidence of a decimal point.
    pub(super) fn locale(
        &mut self,
        start: usize,
        width: usize,
        fields: &[usize],
        doubts_point: bool,
    ) -> Result<Locale> {
        let notation = match self.notation {
            DecimalNotation::LikelyPoint if doubts_point => DecimalNotation::Unknown,
            notation => notation,
        };
        let is_ambiguous_date = |text| time::parse(text, None) == Parsed::Ambiguous;
        let has_ambiguous_date = self.cells(start, width, fields).any(is_ambiguous_date);
        if has_ambiguous_date || notation == DecimalNotation::Unknown {
            self.extend(start + MAX_LOCALE_ROWS)?;
        }
        let columns =
            fields.iter().map(|&field| self.body(start, width).map(move |row| row.field(field)));
        Ok(Locale {
            notation: notation.settle(columns),
            date_order: self.cells(start, width, fields).find_map(time::date_order),
        })
    }

    /// The decimal mark that one field's values show from row `start` on, if they show any.
    pub(super) fn notation_of(
        &self,
        start: usize,
        width: usize,
        field: usize,
    ) -> Option<DecimalNotation> {
        let values = self.body(start, width).map(|row| row.field(field));
        Some(self.notation.settle([values].into_iter())).filter(|&shown| shown != self.notation)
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

    /// Leaves out the first `rows` rows.
    pub(super) fn skip(&mut self, rows: usize) {
        self.rows.drain(..rows);
    }

    pub(super) fn location(&self, row: usize) -> Location {
        Location { path: self.path.clone(), line: self.rows.get(row).map(|row| row.line) }
    }

    /// The number of fields that most rows have, from row `start` on. A width of 1 is chosen last,
    /// since titles tend to have one field. Of equally common widths, the earliest wins.
    pub(super) fn width(&self, start: usize) -> Option<usize> {
        let mut widths = BTreeMap::new();
        for (index, row) in
            self.rows.iter().enumerate().skip(start).filter(|(_, row)| row.error.is_none())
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
            let (note_fields, names) = (row.non_empty_count(), header.non_empty_count());
            row.error.is_none()
                && note_fields < names
                && (note_fields <= 2 || note_fields * 2 <= names)
        };
        (0..self.rows.len().min(MAX_TITLE_ROWS + 1)).filter(move |&index| {
            self.rows.iter().take(index).all(|row| is_note(row, &self.rows[index]))
        })
    }
}

impl RowSource for FilePreview {
    fn read(&mut self, row: &mut Row) -> Result<bool> {
        match self.rows.pop_front().or_else(|| self.end_marker.take()) {
            Some(first) => {
                *row = first;
                Ok(true)
            }
            None => self.unread_rows.read(row),
        }
    }
}
