//! The columns of the training table, and statistics of their values.

mod fractions;
mod stats;

pub(super) use self::stats::ColumnStats;
use super::schema::{Column, Format, Label, Role, Schema, ValueType};
use super::value::Structure;
use crate::error::Location;

/// The columns of the training table with statistics of their values, from which the schema is
/// inferred.
#[derive(Clone)]
pub(super) struct Profile {
    /// The table's columns in the table's order, with no roles yet. A reader finds these columns in
    /// each file.
    pub table: Schema,
    /// The structure of each column.
    pub structures: Vec<Structure>,
    /// The statistics of each column.
    pub stats: Vec<ColumnStats>,
    /// Set if columns are matched by position: for each column, its index in the saved model's
    /// schema.
    pub saved_columns: Option<Vec<usize>>,
    /// The location of the table's first header, for messages.
    pub location: Location,
}

impl Profile {
    pub fn new(names: Vec<Option<String>>, location: Location) -> Self {
        let table = Schema::new(Format::Table, Label::None);
        let mut profile = Self {
            table,
            structures: Vec::new(),
            stats: Vec::new(),
            saved_columns: None,
            location,
        };
        for name in names {
            profile.push(name, false);
        }
        profile
    }

    /// A table of the columns that a saved model was last trained on.
    pub fn from_saved_schema(saved: &Schema, location: Location) -> Self {
        let order = saved.table_order();
        let names = order.iter().map(|&index| saved.columns[index].name.clone()).collect();
        Self { saved_columns: Some(order), ..Self::new(names, location) }
    }

    /// Adds a column. A late column is one that the first file lacks.
    pub fn push(&mut self, name: Option<String>, is_late: bool) {
        // A stray delimiter makes a column with an empty name. Marking that column as ignored lets
        // other files lack it.
        let role = if name.as_deref() == Some("") { Role::Ignored } else { Role::Category };
        self.table.columns.push(Column { is_late, ..Column::new(name, ValueType::Null, role) });
        self.structures.push(Structure::Scalar);
        self.stats.push(ColumnStats::default());
    }

    /// Excludes a column from the profile, so that its values are not parsed.
    pub fn leave_out(&mut self, index: usize) {
        let column = &mut self.table.columns[index];
        (column.role, column.value_type) = (Role::Ignored, ValueType::Untyped);
    }

    /// Takes the file's field for each column, and clears the entries of the columns that are left
    /// out.
    pub fn without_left_out(&self, fields: Vec<Option<usize>>) -> Vec<Option<usize>> {
        let pairs = fields.into_iter().zip(&self.table.columns);
        pairs.map(|(field, column)| field.filter(|_| !Self::is_left_out(column))).collect()
    }

    pub fn is_left_out(column: &Column) -> bool {
        column.value_type == ValueType::Untyped
    }

    /// Notes that the rows which follow are another file's.
    pub fn start_file(&mut self) {
        self.stats.iter_mut().for_each(|stats| stats.spellings.start_file());
    }

    /// Adds the statistics of the rows that follow those counted so far.
    pub fn append(&mut self, later: PartialProfile) {
        for (stats, later) in self.stats.iter_mut().zip(later.0) {
            stats.append(later);
        }
    }
}

/// The statistics of each column in some consecutive rows, to be appended to a [`Profile`].
#[derive(Default)]
pub(super) struct PartialProfile(pub Vec<ColumnStats>);

impl PartialProfile {
    pub fn new(columns: usize) -> Self {
        Self(vec![ColumnStats::default(); columns])
    }

    /// Returns the statistics so far, and starts new ones for the rows that follow.
    pub fn take(&mut self) -> Self {
        Self(self.0.iter_mut().map(ColumnStats::take).collect())
    }
}
