//! Reads the records of a table file in any format.

use std::cell::RefCell;
use std::mem;

use super::convert::RowConverter;
use super::kept::KeptReading;
use super::plan::{ReadPlan, WeightFilter};
use super::rows::{ChunkRows, NextRow, TableRows};
use crate::data::context::{Purpose, ReadContext};
use crate::data::parallel::{ChunkFormat, ChunkReader};
use crate::data::profile::{PartialProfile, Profile};
use crate::data::record::{ReadOutcome, Record, RecordReader, RowError};
use crate::data::text::row::RowChunk;
use crate::data::value::{OutputType, RowValues, Value};
use crate::error::{Location, Result};

/// Reads the rows of a table file, leaves out those that do not count, and converts the others to
/// records.
pub(super) struct TableReader<'a, R> {
    rows: R,
    converter: RowConverter<'a>,
    weight_filter: Option<WeightFilter>,
    /// The statistics of the rows that have been read.
    partial_profile: PartialProfile,
    /// The profile to which `partial_profile` is appended when the reader is dropped.
    profile: Option<&'a RefCell<Profile>>,
}

impl<'a, R: TableRows> TableReader<'a, R> {
    pub fn new(rows: R, mut plan: ReadPlan, context: &ReadContext<'a>) -> Self {
        let kept = KeptReading::list(&plan, context);
        plan.remove_unread(context);
        let weight_filter = plan.weight_filter(context);
        let partial_profile = PartialProfile::new(plan.profiled.len());
        let mut converter = RowConverter::new(context.schema, context.purpose, plan);
        converter.kept = kept;
        Self { rows, converter, weight_filter, partial_profile, profile: context.profile }
    }

    fn has_zero_weight(&self) -> bool {
        self.weight_filter.is_some_and(|filter| filter.drops(self.rows.row()))
    }

    /// Adds the current row to the profile, if there is one, and converts the row into `record`.
    #[inline]
    fn read_row(&mut self, record: &mut Record) -> Result<(), RowError> {
        let converted = self.converter.convert(self.rows.row(), record, &mut self.partial_profile);
        self.rows.check().and(converted)
    }
}

impl<R> Drop for TableReader<'_, R> {
    fn drop(&mut self) {
        if let Some(profile) = self.profile {
            profile.borrow_mut().append(mem::take(&mut self.partial_profile));
        }
    }
}

impl<R: TableRows> RecordReader for TableReader<'_, R> {
    fn read(&mut self, record: &mut Record) -> Result<ReadOutcome> {
        let converted = loop {
            match self.rows.advance()? {
                NextRow::End => return Ok(ReadOutcome::End),
                NextRow::Bad(error) => break Err(error),
                // Prediction scores an empty row too, so that the scores line up with the rows.
                NextRow::Empty if self.converter.purpose == Purpose::Prediction => {
                    break self.converter.convert(&EmptyRow, record, &mut self.partial_profile);
                }
                NextRow::Empty => {}
                NextRow::Row if self.has_zero_weight() => {}
                NextRow::Row => break self.read_row(record),
            }
        };
        ReadOutcome::of(converted, self)
    }

    fn location(&self) -> Location {
        self.rows.location()
    }

    fn header_below_title(&self) -> Option<Location> {
        self.converter.plan.header_below_title.clone()
    }

    fn kept_types(&self) -> Vec<OutputType> {
        self.converter.plan.kept_types.clone()
    }
}

/// A table in a text file, which several threads read chunk by chunk.
pub(super) struct TextTable<R> {
    pub rows: R,
    pub plan: ReadPlan,
}

impl<R: ChunkRows> ChunkFormat for TextTable<R> {
    fn reader<'a>(&'a self, context: &ReadContext<'a>) -> impl ChunkReader + 'a {
        TableReader::new(self.rows.clone(), self.plan.clone(), context)
    }

    fn profiled_columns(&self) -> usize {
        self.plan.profiled.len()
    }

    fn check_file(&self) -> Result<()> {
        self.rows.check_file()
    }

    fn header_below_title(&self) -> Option<Location> {
        self.plan.header_below_title.clone()
    }

    fn kept_types(&self) -> Vec<OutputType> {
        self.plan.kept_types.clone()
    }
}

impl<R: ChunkRows> ChunkReader for TableReader<'_, R> {
    fn chunk(&mut self) -> &mut RowChunk {
        self.rows.chunk()
    }

    fn take_profile(&mut self) -> PartialProfile {
        self.partial_profile.take()
    }
}

/// A row in which every value is missing.
struct EmptyRow;

impl RowValues for EmptyRow {
    fn value(&self, _: usize) -> Value<'_> {
        Value::Null
    }

    fn item(&self, _: usize, _: usize) -> Value<'_> {
        Value::Null
    }
}
