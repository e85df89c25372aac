//! The columns of the training table, and statistics of their values.

use std::sync::{Arc, Mutex, MutexGuard};

use super::stats::ColumnStats;
use crate::data::files::{Files, Kind};
use crate::data::names::folded;
use crate::data::request::DataRequest;
use crate::data::schema::{Column, Format, Label, MAX_COLUMNS, Role, Schema, Type};
use crate::data::table::{FileColumns, RowValues, Structure, TableFile, fields_by_name};
use crate::data::value::{Locale, Value};
use crate::error::{Location, Result};

#[derive(Clone)]
pub(in crate::data) struct Profile {
    /// The table's columns in its own order, with no roles yet. A reader finds them in each file.
    pub table: Schema,
    pub(super) structures: Vec<Structure>,
    pub(super) stats: Vec<ColumnStats>,
    /// If the table has no names to match, the saved model's column for each of its own.
    pub(super) saved_columns: Option<Vec<usize>>,
    /// Where the table's first header is.
    pub(super) place: Location,
}

/// A profile that a reader's threads add to.
#[derive(Clone)]
pub(in crate::data) struct SharedProfile(Arc<Mutex<Profile>>);

impl SharedProfile {
    pub fn new(profile: &Profile) -> Self {
        Self(Arc::new(Mutex::new(profile.clone())))
    }

    pub fn lock(&self) -> MutexGuard<'_, Profile> {
        self.0.lock().expect("no thread panics while it counts values")
    }
}

impl Profile {
    pub(super) fn new(names: Vec<Option<String>>, place: Location) -> Self {
        let table = Schema::new(Format::Table, Label::None);
        let mut profile =
            Self { table, structures: Vec::new(), stats: Vec::new(), saved_columns: None, place };
        names.into_iter().for_each(|name| profile.push(name, false));
        profile
    }

    /// A table of the columns that a saved model was last trained on.
    pub(super) fn of_saved(saved: &Schema, place: Location) -> Self {
        let order = saved.table_order();
        let names = order.iter().map(|&index| saved.columns[index].name.clone()).collect();
        Self { saved_columns: Some(order), ..Self::new(names, place) }
    }

    fn push(&mut self, name: Option<String>, is_late: bool) {
        // A file need not have a column without a name, since a stray delimiter makes one.
        let role = if name.as_deref() == Some("") { Role::Ignored } else { Role::Category };
        self.table.columns.push(Column { is_late, ..Column::new(name, Type::Null, role) });
        self.structures.push(Structure::Scalar);
        self.stats.push(ColumnStats::default());
    }

    /// Collects the columns of all files, with no values yet. `None` if every file is empty.
    pub(super) fn discover(
        files: &Files,
        request: &DataRequest,
        saved: Option<&Schema>,
    ) -> Result<Option<Self>> {
        let spec = request.merged();
        let declared = folded(&spec.columns).into_iter().map(Some).collect();
        let mut profile =
            Some(Self::new(declared, files.place())).filter(|_| !spec.columns.is_empty());
        for source in
            files.sources.iter().filter(|source| matches!(source.kind, Kind::Text | Kind::Parquet))
        {
            let known = profile.as_ref().map(|profile| &profile.table).or(saved);
            let Some(file) =
                TableFile::open(source, &spec)?.columns(&source.path, request, known)?
            else {
                continue;
            };
            let names: Option<Vec<String>> = file.names.iter().cloned().collect();
            let names = names.map(|names| folded(&names));
            let profile = profile.get_or_insert_with(|| match (&names, saved) {
                (Some(names), _) if saved.is_none_or(has_names) => {
                    Self::new(names.iter().cloned().map(Some).collect(), file.place.clone())
                }
                (_, Some(saved)) => Self::of_saved(saved, file.place.clone()),
                _ => Self::new(file.names.clone(), file.place.clone()),
            });
            profile.merge(&names.unwrap_or_default(), &file, spec.columns.is_empty());
            if profile.stats.len() > MAX_COLUMNS {
                return Err(file
                    .place
                    .refuse(format!("the files have more than {MAX_COLUMNS} columns together")));
            }
        }
        Ok(profile.map(Self::with_slots_sorted))
    }

    /// Notes what a file says of the table's columns, and adds those that are new.
    fn merge(&mut self, names: &[String], file: &FileColumns, may_grow: bool) {
        let mut fields = fields_by_name(names, &self.table.columns);
        if !has_names(&self.table) {
            fields =
                (0..fields.len()).map(|field| (field < names.len()).then_some(field)).collect();
        } else if may_grow && self.saved_columns.is_none() {
            let mut is_known = vec![false; names.len()];
            fields.iter().flatten().for_each(|&field| is_known[field] = true);
            for field in
                (0..names.len()).filter(|&field| !is_known[field] && !names[field].is_empty())
            {
                self.push(Some(names[field].clone()), file.structures[field] != Structure::Slot);
                fields.push(Some(field));
            }
        }
        for (structure, field) in self.structures.iter_mut().zip(fields) {
            let declared = field.map(|field| file.structures[field]);
            *structure =
                declared.filter(|&declared| declared != Structure::Scalar).unwrap_or(*structure);
        }
    }

    /// Slots have no order in their files, so they are sorted: numbers by value, and then words.
    fn with_slots_sorted(mut self) -> Self {
        if self.structures.iter().all(|&structure| structure == Structure::Slot) {
            self.table.columns.sort_by_cached_key(|column| {
                let name = column.name.clone().unwrap_or_default();
                let stem =
                    name.trim_end_matches(|character: char| character.is_ascii_digit()).to_owned();
                (stem, name.len(), name)
            });
        }
        self
    }

    /// Excludes a column from the profile, so that its values are not parsed.
    pub(super) fn leave_out(&mut self, index: usize) {
        let column = &mut self.table.columns[index];
        (column.role, column.value_type) = (Role::Ignored, Type::Untyped);
    }

    /// Takes the field of each of the table's columns, and forgets those that need no statistics.
    pub fn without_left_out(&self, fields: Vec<Option<usize>>) -> Vec<Option<usize>> {
        let pairs = fields.into_iter().zip(&self.table.columns);
        pairs.map(|(field, column)| field.filter(|_| !Self::is_left_out(column))).collect()
    }

    pub(super) fn is_left_out(column: &Column) -> bool {
        column.value_type == Type::Untyped
    }

    /// Counts a row's values. `fields` has the field of each of the table's columns.
    pub fn add(&mut self, row: &impl RowValues, fields: &[Option<usize>], locale: Locale) {
        for (stats, field) in self.stats.iter_mut().zip(fields) {
            let Some(field) = *field else { continue };
            match row.value(field) {
                Value::List(length) => {
                    stats.add_list((0..length).map(|index| row.item(field, index)), locale)
                }
                value => stats.add(value, locale),
            }
        }
    }
}

fn has_names(table: &Schema) -> bool {
    table.columns.iter().any(|column| column.name.is_some())
}
