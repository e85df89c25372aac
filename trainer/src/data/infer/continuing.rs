//! Fits a new table to the schema of a saved model that is trained further.
//!
//! The saved inputs keep their order and new ones follow them. An input that the new data lacks
//! stays in the schema, marked as dropped. Every numeric and categorical input therefore keeps its
//! index, on which weights and keys depend.

use std::collections::BTreeMap;

use crate::data::encoding::Encoding;
use crate::data::names;
use crate::data::profile::{ColumnStats, Profile};
use crate::data::request::DataSpec;
use crate::data::schema::{Column, Fractions, Role, Schema, ValueType, fields_by_name};
use crate::error::quoted;
use crate::option_names::{INIT_MODEL_PATH, LOAD_MISSING_PARAMETER_STRATEGY, SCALING, SEPARATOR};

/// The saved model that a job continues, whose schema the new data must fit.
#[derive(Clone, Copy)]
pub(crate) struct ContinuedModel<'a> {
    pub encoding: &'a Encoding,
    /// Whether the job may give up what the model has learnt of a column, or change its label.
    pub allows_lost_inputs_or_new_label: bool,
    /// False for a job of no passes, which only copies or tests the model.
    pub will_train: bool,
}

impl<'a> ContinuedModel<'a> {
    fn schema(self) -> &'a Schema {
        &self.encoding.schema
    }

    /// For each of a table's columns, the index of the saved column of that name or position.
    fn match_saved_columns(
        self,
        columns: &[Column],
        saved_index_by_position: Option<&[usize]>,
    ) -> Vec<Option<usize>> {
        if let Some(order) = saved_index_by_position {
            return order.iter().copied().map(Some).collect();
        }
        let names: Vec<String> =
            columns.iter().map(|column| column.name.clone().unwrap_or_default()).collect();
        let mut matches = vec![None; columns.len()];
        for (saved, new_position) in
            fields_by_name(&names, &self.schema().columns).into_iter().enumerate()
        {
            if let Some(new_position) = new_position {
                matches[new_position] = Some(saved);
            }
        }
        matches
    }

    /// For each of a table's columns, the saved column whose role it takes.
    pub(super) fn inherited(self, profile: &Profile) -> Vec<Option<&'a Column>> {
        let matches =
            self.match_saved_columns(&profile.table.columns, profile.saved_columns.as_deref());
        let never_varied = self.encoding.constant_columns();
        let inherit = |(saved, stats): (Option<usize>, &ColumnStats)| {
            let column = &self.schema().columns[saved?];
            // A column that had one value, or none, gave no evidence for its role, so the new
            // values decide. The exception is a role that the user set: only a setting makes a
            // column with an id's name numeric, or a column of numbers categorical.
            let user_set_role = match column.role {
                Role::Number => column.known_name().is_some_and(names::is_id),
                _ => column.value_type != ValueType::String || column.role == Role::Sequence,
            };
            let is_undecided = never_varied[saved?] && !user_set_role && stats.distinct() > 1;
            let may_be_keys = stats.words * 2 >= stats.values()
                || stats.long > 0
                || column.known_name().is_some_and(names::is_id);
            let is_still_categorical =
                column.role == Role::Category && stats.fractions == 0 && may_be_keys;
            (column.value_type != ValueType::Null && (!is_undecided || is_still_categorical))
                .then_some(column)
        };
        matches.into_iter().zip(&profile.stats).map(inherit).collect()
    }

    /// The title of the saved label's column, if the new table must have that column.
    pub(super) fn required_label(self) -> Option<String> {
        let columns = &self.schema().columns;
        let index = columns.iter().position(|column| column.role == Role::Label)?;
        (!self.allows_lost_inputs_or_new_label).then(|| columns[index].title(index))
    }

    /// Whether `column`, which must be borrowed from the saved schema, is in the saved group of
    /// that name.
    pub(super) fn is_in_group(self, column: &Column, group: &str) -> bool {
        let members = self.schema().groups.get(group).into_iter().flatten();
        members.into_iter().any(|&index| std::ptr::eq(&self.schema().columns[index], column))
    }

    /// Returns the saved schema, extended with the columns of the new table's schema `new_schema`.
    pub(super) fn extend(
        self,
        new_schema: Schema,
        spec: &DataSpec,
        saved_index_by_position: Option<&[usize]>,
    ) -> Result<Schema, String> {
        let saved = self.schema();
        self.check_settings(&new_schema, spec)?;
        let successors = self.successors(&new_schema.columns, saved_index_by_position);
        let never_varied = self.encoding.constant_columns();

        // The index in the extended schema of each saved column, and of each column of
        // `new_schema`.
        let mut saved_to_extended = vec![None; saved.columns.len()];
        let mut new_to_extended = vec![None; new_schema.columns.len()];
        let mut columns = Vec::new();
        for (index, old) in saved.columns.iter().enumerate() {
            let is_used = old.role != Role::Ignored && !old.is_dropped && !never_varied[index];
            let column = match successors[index] {
                Some(position) => {
                    new_to_extended[position] = Some(columns.len());
                    let new = new_schema.columns[position].clone();
                    let is_time = |column: &Column| column.value_type == ValueType::Time;
                    // A feature keeps its saved type, unless it is an unused number that changes to
                    // or from a time.
                    let keeps_type = old.role.is_feature()
                        && (is_used || old.role.is_field() || is_time(old) == is_time(&new));
                    let Column { value_type, times, .. } = *if keeps_type { old } else { &new };
                    let fractions = self.fractions(old, &new, index)?;
                    Column { name: old.name.clone(), value_type, fractions, times, ..new }
                }
                None if is_used && !self.allows_lost_inputs_or_new_label => {
                    return Err(lost_column_message(old, index, &new_schema));
                }
                None if old.role.is_feature() => {
                    Column { is_dropped: true, is_late: false, position: None, ..old.clone() }
                }
                None => continue,
            };
            saved_to_extended[index] = Some(columns.len());
            columns.push(column);
        }
        for (new, index) in new_schema.columns.iter().zip(&mut new_to_extended) {
            if index.is_none() {
                *index = Some(columns.len());
                columns.push(new.clone());
            }
        }
        let new_to_extended: Vec<usize> = new_to_extended.into_iter().flatten().collect();
        for (position, &index) in new_to_extended.iter().enumerate() {
            columns[index].position = Some(position).filter(|&position| position != index);
        }

        let groups =
            self.extend_groups(&new_schema, &columns, &saved_to_extended, &new_to_extended)?;

        let saved_names = saved.table_order().into_iter().map(|index| &saved.columns[index].name);
        let has_same_layout =
            saved_names.eq(new_to_extended.iter().map(|&index| &columns[index].name));
        Ok(Schema {
            needs_header: saved.needs_header || !has_same_layout,
            has_thousands_points: saved.has_thousands_points || new_schema.has_thousands_points,
            counted: new_schema.counted.map(|position| new_to_extended[position]),
            target: new_schema.target,
            image: new_schema.image.or(saved.image),
            separator: new_schema.separator.or(saved.separator),
            columns,
            groups,
            ..saved.clone()
        })
    }

    /// The rule for the fractions of the saved column `old` at `index`, which `new` continues.
    fn fractions(
        self,
        old: &Column,
        new: &Column,
        index: usize,
    ) -> Result<Option<Fractions>, String> {
        match (old.fractions, new.fractions) {
            (Some(Fractions::Value), Some(Fractions::Digits)) => {
                if self.allows_lost_inputs_or_new_label {
                    return Ok(new.fractions);
                }
                Err(format!(
                    "column {} now holds codes such as 1.10 beside 1.1, which the model in \
                     {INIT_MODEL_PATH} takes for one number; write each number in one way, or to \
                     keep them apart, pass {LOAD_MISSING_PARAMETER_STRATEGY} rand, and the values \
                     that end in 0 are learnt anew",
                    old.title(index)
                ))
            }
            // The model has learnt no fraction in this column yet.
            (None, Some(Fractions::Value)) if old.value_type == ValueType::Integer => {
                Ok(new.fractions)
            }
            (saved, _) => Ok(saved),
        }
    }

    /// Merges the saved groups with those of `new_schema`, as indices into the extended schema's
    /// `columns`. A saved member must stay in its group.
    fn extend_groups(
        self,
        new_schema: &Schema,
        columns: &[Column],
        saved_to_extended: &[Option<usize>],
        new_to_extended: &[usize],
    ) -> Result<BTreeMap<String, Vec<usize>>, String> {
        let mut groups = self.schema().groups.clone();
        for index in groups.values_mut().flatten() {
            *index = saved_to_extended[*index].expect("every saved input stays in the schema");
        }
        for (name, members) in &new_schema.groups {
            let members: Vec<usize> =
                members.iter().map(|&position| new_to_extended[position]).collect();
            let group = groups.entry(name.clone()).or_default();
            if let Some(&index) =
                group.iter().find(|index| !members.contains(index) && !columns[**index].is_dropped)
            {
                return Err(format!(
                    "this job and the model in {INIT_MODEL_PATH} differ in the group {}; keep column {} in it, \
                     since its weights are for that column",
                    quoted(name),
                    columns[index].title(index)
                ));
            }
            let new_members: Vec<usize> =
                members.into_iter().filter(|index| !group.contains(index)).collect();
            group.extend(new_members);
        }
        Ok(groups)
    }

    /// For each saved column, the index of the column in `new_columns` that continues it.
    fn successors(
        self,
        new_columns: &[Column],
        saved_index_by_position: Option<&[usize]>,
    ) -> Vec<Option<usize>> {
        let saved = &self.schema().columns;
        let continues = |old: &Column, new: &Column| {
            (old.role, old.length, old.id_limit.is_some())
                == (new.role, new.length, new.id_limit.is_some())
        };
        let dropped: Vec<usize> =
            (0..saved.len()).filter(|&index| saved[index].is_dropped).collect();
        let mut successors = vec![None; saved.len()];
        for (position, (new, matched)) in new_columns
            .iter()
            .zip(self.match_saved_columns(new_columns, saved_index_by_position))
            .enumerate()
        {
            // A column that was dropped gets its weights back when it returns.
            let dropped_with_same_name = dropped
                .iter()
                .copied()
                .filter(|&index| new.known_name().is_some() && saved[index].name == new.name);
            let mut candidates = matched.into_iter().chain(dropped_with_same_name);
            if let Some(index) = candidates
                .find(|&index| successors[index].is_none() && continues(&saved[index], new))
            {
                successors[index] = Some(position);
            }
        }
        successors
    }

    /// Refuses a setting under which the saved weights would see other values.
    pub(super) fn check_settings(self, new_schema: &Schema, spec: &DataSpec) -> Result<(), String> {
        let saved = self.schema();
        let has_other_classes =
            spec.classes.is_some_and(|count| count.0 != self.encoding.classes.len());
        let has_other_scaling = !saved.columns.is_empty()
            && spec.scaling.is_some_and(|scaling| scaling != saved.scaling);
        let has_other_separator = spec.separator.is_some()
            && spec.separator != saved.separator
            && saved.count(Role::Sequence) > 0;
        let refusal = |what: &str| {
            format!(
                "this job and the model in {INIT_MODEL_PATH} differ in {what}; give the data, the flags \
                 and the [data] that it was trained with"
            )
        };
        let never_allowed = [
            ("the format of the data", saved.format != new_schema.format),
            (&SCALING.to_string(), has_other_scaling),
            (&SEPARATOR.to_string(), has_other_separator),
        ];
        if let Some((what, _)) = never_allowed.iter().find(|(_, differs)| *differs) {
            return Err(refusal(what));
        }
        let allowed_on_request = [
            ("the kind of label", saved.target != new_schema.target),
            ("the number of classes", has_other_classes),
            ("the size of the pictures", spec.image.is_some() && spec.image != saved.image),
        ];
        match allowed_on_request.iter().find(|(_, differs)| *differs) {
            Some((what, _)) if !self.allows_lost_inputs_or_new_label => {
                Err(format!("{}, or pass {LOAD_MISSING_PARAMETER_STRATEGY} rand", refusal(what)))
            }
            _ => Ok(()),
        }
    }
}

/// The refusal for a saved column that no column of `new_schema` continues.
fn lost_column_message(old: &Column, index: usize, new_schema: &Schema) -> String {
    let is_in_new_table =
        old.name.is_none() || new_schema.columns.iter().any(|new| new.name == old.name);
    let (problem, remedy) = if is_in_new_table {
        (
            format!("this job and the model in {INIT_MODEL_PATH} differ in"),
            "give the flags and the [data] that it was trained with",
        )
    } else {
        ("the header lacks the saved model's".to_owned(), "add or rename it")
    };
    format!(
        "{problem} column {}; {remedy}, or do without what the model has learnt of that column, with \
         {LOAD_MISSING_PARAMETER_STRATEGY} rand",
        old.title(index)
    )
}
