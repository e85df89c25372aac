//! Gives each column of a table its role and type.
//!
//! The first of these that applies decides the role: the user's settings, the saved model, the
//! model's requirements, a well-known data set, and the column's own values. A column that none of
//! them decides is refused.

use std::collections::BTreeMap;

use super::continuing::ContinuedModel;
use super::known_datasets;
use super::label::LabelSearch;
use super::role::{self, Ambiguity};
use super::selection::ColumnSelection;
use crate::data::names;
use crate::data::profile::Profile;
use crate::data::request::{DataRequest, DataSpec, Target};
use crate::data::schema::{Column, Format, Label, MAX_COLUMNS, Role, Schema, ValueType};
use crate::data::settings::{Scaling, Selector};
use crate::data::value::Structure;
use crate::error::{listed, quoted};
use crate::option_names::{CATEGORICAL, IGNORE, NUMERIC, SEQUENCES};

/// Builds a table's schema from its profile, by giving each column a role and a type.
pub(super) struct TableInference<'a> {
    profile: Profile,
    request: &'a DataRequest,
    spec: DataSpec,
    continued: Option<ContinuedModel<'a>>,
    /// The role of each column, or `None` while it is undecided.
    roles: Vec<Option<Role>>,
    /// For each column, the column of the saved model that it continues.
    inherited: Vec<Option<&'a Column>>,
    /// The role that each column has in a well-known or generated data set. Settings and the saved
    /// model override it.
    presets: Vec<Option<Role>>,
    is_generated: bool,
}

impl<'a> TableInference<'a> {
    pub fn new(
        mut profile: Profile,
        request: &'a DataRequest,
        continued: Option<ContinuedModel<'a>>,
    ) -> Self {
        if known_datasets::has_criteo_values(&profile)
            && profile.table.columns[0].name.is_none()
            && continued.is_none()
        {
            let columns = profile.table.columns.iter_mut();
            for (column, name) in columns.zip(known_datasets::criteo_names()) {
                column.name = Some(name);
            }
        }
        let inherited = match continued {
            Some(continued) => continued.inherited(&profile),
            None => vec![None; profile.stats.len()],
        };
        let (spec, presets) = (request.merged(), known_datasets::roles(&profile));
        Self {
            profile,
            request,
            spec,
            continued,
            roles: Vec::new(),
            inherited,
            presets,
            is_generated: false,
        }
    }

    /// Marks the table as generated data, whose columns have the roles in `presets`.
    pub fn with_generated_roles(self, presets: Vec<Option<Role>>) -> Self {
        Self { presets, is_generated: true, ..self }
    }

    /// The roles that the settings and the saved model decide, without the values.
    pub fn preassigned_roles(&self) -> Result<Vec<Option<Role>>, String> {
        let mut roles = self.selection().roles(&self.spec)?;
        for (role, inherited) in roles.iter_mut().zip(&self.inherited) {
            let inherited = inherited.map(|column| match column.role {
                // An earlier label or weight must not become an input.
                Role::Label if self.spec.label.is_some() => Role::Ignored,
                Role::Weight if self.spec.weight.is_some() => Role::Ignored,
                role => role,
            });
            *role = match (*role, inherited) {
                (Some(Role::Number | Role::Category), Some(Role::Label)) => inherited,
                _ => role.or(inherited),
            };
        }
        Ok(roles)
    }

    /// Decides every column's role and type, or returns the message with which the data is refused.
    pub fn schema(mut self) -> Result<Schema, String> {
        self.roles = self.preassigned_roles()?;
        let counted = self.assign_counted_column()?;
        let target = self.choose_label(counted)?;
        self.assign_id_columns()?;
        self.infer_other_roles()?;

        let columns = (0..self.roles.len()).map(|index| self.column(index));
        let mut schema = Schema {
            columns: columns.collect::<Result<_, _>>()?,
            scaling: if known_datasets::has_criteo_values(&self.profile) {
                Scaling::Log
            } else {
                Scaling::Standard
            },
            separator: self.spec.separator,
            image: self.spec.image,
            groups: self.groups()?,
            counted,
            has_thousands_points: (self.profile.stats.iter().zip(&self.roles))
                .any(|(stats, &role)| stats.has_thousands_point && role == Some(Role::Number)),
            ..Schema::new(Format::Table, target)
        };
        schema.scaling = self.spec.scaling.unwrap_or(schema.scaling);
        self.set_id_limits(&mut schema);
        if self.profile.saved_columns.is_none() {
            drop_artifact_columns(&mut schema);
        }
        if let Some(continued) = self.continued {
            schema = continued.extend(schema, &self.spec, self.profile.saved_columns.as_deref())?;
        }
        check_numbers(&schema).map(|()| schema)
    }

    fn selection(&self) -> ColumnSelection<'_> {
        ColumnSelection(&self.profile.table.columns)
    }

    fn name(&self, index: usize) -> &str {
        self.profile.table.columns[index].known_name().unwrap_or_default()
    }

    /// The groups, in which a column that has no role yet counts as an input.
    fn groups(&self) -> Result<BTreeMap<String, Vec<usize>>, String> {
        self.selection().groups(&self.spec, |index| self.roles[index].is_none_or(Role::is_feature))
    }

    /// Finds the column whose values the loss counts, and makes that column categorical.
    fn assign_counted_column(&mut self) -> Result<Option<usize>, String> {
        let Some(name) = &self.request.needs.counted else { return Ok(None) };
        let index =
            self.selection().exactly_one(&Selector::Text(name.clone()), "the loss's item")?;
        let is_scalar = self.profile.structures[index] == Structure::Scalar;
        let role = self.roles[index].get_or_insert(if is_scalar {
            Role::Category
        } else {
            Role::Sequence
        });
        if !role.is_field() {
            return Err(format!(
                "the loss's item {} is not a categorical column; name one that is",
                quoted(name)
            ));
        }
        Ok(Some(index))
    }

    /// Gives one column the label's role if the table has a label, and returns how labels are read.
    /// `counted` is the index of the column that the loss counts.
    fn choose_label(&mut self, counted: Option<usize>) -> Result<Label, String> {
        let target = self.request.needs.target;
        let is_unassigned = |&index: &usize| match self.roles[index] {
            None => self.presets[index] != Some(Role::Ignored),
            // A pattern such as `categorical = ['*']` names the label too.
            Some(Role::Number | Role::Category) => {
                self.inherited[index].is_none() && counted != Some(index)
            }
            Some(_) => false,
        };
        let unassigned_columns: Vec<usize> = (0..self.roles.len()).filter(is_unassigned).collect();
        let is_optional = matches!(target, Target::OptionalClasses | Target::None);
        let named =
            || unassigned_columns.iter().copied().find(|&index| names::is_label(self.name(index)));
        let saved_label = self.continued.and_then(|continued| continued.required_label());
        let index = match self.roles.iter().position(|&role| role == Some(Role::Label)) {
            Some(index) => Some(index),
            None if let Some(title) = saved_label => {
                return Err(format!(
                    "the header lacks column {title}, the saved model's label; add or rename it"
                ));
            }
            None if self.is_generated => {
                named().or(unassigned_columns.last().copied().filter(|_| !is_optional))
            }
            None => {
                let declared_classes = self.spec.classes.map(|count| count.0);
                LabelSearch { profile: &self.profile, unassigned_columns, target, declared_classes }
                    .find()?
            }
        };
        let Some(index) = index else { return Ok(Label::None) };
        // A label that the model has no use for must not become one of its inputs.
        let is_unused = target == Target::None && self.is_generated;
        self.roles[index] = Some(if is_unused { Role::Ignored } else { Role::Label });
        Ok(match target {
            Target::None if !is_unused => Label::Positive,
            target => target.label(),
        })
    }

    /// For each embedding with declared rows, the columns that it reads and its number of rows. A
    /// group that does not exist is refused later by the model, which can name the layer that reads
    /// the group.
    fn declared_rows(&self, groups: &BTreeMap<String, Vec<usize>>) -> Vec<(Vec<usize>, u64)> {
        let members = |group: &Option<String>| match group {
            Some(group) => {
                groups.get(group).cloned().unwrap_or_else(|| self.inherited_group(group))
            }
            None => (0..self.roles.len()).collect(),
        };
        self.request.needs.id_limits.iter().map(|(group, rows)| (members(group), *rows)).collect()
    }

    /// The columns that continue members of the saved model's group of this name.
    fn inherited_group(&self, group: &str) -> Vec<usize> {
        let is_member = |column: &Column| {
            self.continued.is_some_and(|continued| continued.is_in_group(column, group))
        };
        (0..self.roles.len())
            .filter(|&index| self.inherited[index].is_some_and(is_member))
            .collect()
    }

    /// Makes columns of whole numbers categorical if an embedding with declared rows reads them.
    fn assign_id_columns(&mut self) -> Result<(), String> {
        for (members, _) in self.declared_rows(&self.groups()?) {
            // If the user has named some id columns, assume that the list is complete.
            if members.iter().any(|&index| self.roles[index] == Some(Role::Category)) {
                continue;
            }
            for index in members {
                let is_scalar = self.profile.structures[index] == Structure::Scalar;
                if is_scalar
                    && self.presets[index].is_none()
                    && self.profile.stats[index].is_whole()
                {
                    self.roles[index].get_or_insert(Role::Category);
                }
            }
        }
        Ok(())
    }

    /// Limits the ids of each column to the rows of the smallest embedding with declared rows that
    /// reads the column.
    fn set_id_limits(&self, schema: &mut Schema) {
        for (members, rows) in self.declared_rows(&schema.groups) {
            for index in members {
                let column = &mut schema.columns[index];
                if column.role.is_field() {
                    column.id_limit = Some(column.id_limit.map_or(rows, |limit| limit.min(rows)));
                    column.fractions = None;
                }
            }
        }
    }

    /// Gives every remaining column a role, or refuses all the ambiguous columns in one message.
    fn infer_other_roles(&mut self) -> Result<(), String> {
        let mut ambiguities = BTreeMap::<Ambiguity, Vec<usize>>::new();
        for index in 0..self.roles.len() {
            let (structure, stats) = (self.profile.structures[index], &self.profile.stats[index]);
            let inferred = match self.roles[index].or(self.presets[index]) {
                Some(Role::Ignored) => Ok(Role::Ignored),
                Some(_) if structure == Structure::Nested => Err(Ambiguity::Nested),
                Some(Role::Category)
                    if !stats.lengths.is_empty() && self.inherited[index].is_none() =>
                {
                    Ok(Role::Sequence)
                }
                Some(role) => Ok(role),
                // Every pixel is a number, even a pixel that is always empty.
                None if self.spec.image.is_some()
                    && stats.words * 2 <= stats.values()
                    && stats.lengths.is_empty() =>
                {
                    Ok(Role::Number)
                }
                None => role::infer(
                    self.name(index),
                    structure,
                    stats,
                    self.request.options.skip_bad_lines,
                ),
            };
            match inferred {
                Ok(role) => self.roles[index] = Some(role),
                Err(ambiguity) => ambiguities.entry(ambiguity).or_default().push(index),
            }
        }
        let problems: Vec<String> = ambiguities
            .iter()
            .map(|(ambiguity, indices)| self.explain(*ambiguity, indices))
            .collect();
        if problems.is_empty() { Ok(()) } else { Err(problems.join("; also, ")) }
    }

    /// Says what is ambiguous about the columns at `indices`, and which option resolves it.
    fn explain(&self, ambiguity: Ambiguity, indices: &[usize]) -> String {
        let titles =
            listed(indices.iter().map(|&index| self.profile.table.columns[index].title(index)));
        let subject = if indices.len() == 1 {
            format!("column {titles} holds")
        } else {
            format!("columns {titles} hold")
        };
        let advice =
            |option, already_named| self.selection().advice(option, already_named, indices);
        let categorical = advice(CATEGORICAL, &self.spec.categorical);
        let (numeric, ignore) =
            (advice(NUMERIC, &self.spec.numeric), advice(IGNORE, &self.spec.ignore));
        let sequences = advice(SEQUENCES, &self.spec.sequences);
        let stats = &self.profile.stats[indices[0]];
        match ambiguity {
            Ambiguity::MayBeIds => format!(
                "{subject} whole numbers that may be ids; pass {categorical} for ids, or {numeric} for quantities"
            ),
            Ambiguity::Mixed if stats.words == 0 => {
                format!("{subject} both numbers and times; write them in one way, or pass {ignore}")
            }
            Ambiguity::Mixed => format!(
                "{subject} many numbers or times, and also words such as {}; pass {categorical} if they are \
                 codes, or else leave a field empty where its value is unknown",
                quoted(&stats.first_word)
            ),
            Ambiguity::Nested => format!(
                "{subject} nested values, such as a struct, a map or lists of lists; give each value a \
                 column of its own, or pass {ignore}"
            ),
            Ambiguity::PrintedLists if stats.first_word.contains(&b'.') => {
                format!(
                    "{subject} lists of numbers as text; save the table as Parquet, or pass {ignore}"
                )
            }
            Ambiguity::PrintedLists => {
                format!("{subject} lists as text; pass {sequences} for ids or words, or {ignore}")
            }
            Ambiguity::Ragged if stats.is_whole() => format!(
                "{subject} lists of floats of several lengths; pass {sequences} if they are ids, or give every row as many"
            ),
            Ambiguity::Ragged => format!(
                "{subject} vectors of several lengths; give every row as many numbers, or pass {ignore}"
            ),
        }
    }

    /// Builds the schema's entry for a column whose role has been decided.
    fn column(&self, index: usize) -> Result<Column, String> {
        let (stats, profiled) = (&self.profile.stats[index], &self.profile.table.columns[index]);
        let role = self.roles[index].expect("every column has been given a role");
        let is_empty = stats.values() == 0 && !Profile::is_left_out(profiled) && !self.is_generated;
        // A field of text is one value until it is split.
        let is_unsplit_text =
            role == Role::Sequence && self.profile.structures[index] == Structure::Scalar;
        let value_type = match role {
            Role::Number | Role::Weight if self.is_generated => ValueType::Float,
            Role::Number => stats.number_type(),
            Role::Weight => ValueType::Float,
            Role::Sequence if is_unsplit_text => ValueType::String,
            Role::Category | Role::Sequence => stats.key_type(),
            Role::Ignored if is_empty => ValueType::Null,
            // A label's type follows from its classes, once those are known.
            Role::Label | Role::Ignored => ValueType::Untyped,
        };
        let mut column = Column {
            fractions: stats.spellings.decision().filter(|_| role.is_field() && !is_unsplit_text),
            times: (role == Role::Number && value_type == ValueType::Time)
                .then(|| stats.usual_times()),
            is_late: profiled.is_late,
            ..Column::new(profiled.name.clone(), value_type, role)
        };
        if role == Role::Number {
            column.length = match self.inherited[index]
                .filter(|saved| saved.role == role && stats.lengths.is_empty())
            {
                Some(saved) => saved.length,
                None => role::vector_length(stats)
                    .map_err(|ambiguity| self.explain(ambiguity, &[index]))?,
            };
        }
        Ok(column)
    }
}

/// Refuses a schema that has too many numbers or columns, or whose numbers do not fill the declared
/// image.
fn check_numbers(schema: &Schema) -> Result<(), String> {
    match (schema.numbers(), schema.image) {
        (numbers, Some(shape)) if shape.values() != numbers => Err(format!(
            "the model file's image of {:?} has {} values, but the table has {numbers} numeric columns; \
             correct one or the other",
            shape.0,
            shape.values()
        )),
        (numbers, None) if numbers > MAX_COLUMNS => Err(format!(
            "a row has {numbers} numbers, and the limit is {MAX_COLUMNS}; use shorter vectors"
        )),
        _ if schema.columns.len() > MAX_COLUMNS => {
            Err(format!("the model would have more than {MAX_COLUMNS} columns"))
        }
        _ => Ok(()),
    }
}

/// Drops the columns that come from how the file was saved: blanks at the end, and row numbers.
fn drop_artifact_columns(schema: &mut Schema) {
    let is_blank =
        |column: &mut Column| column.value_type == ValueType::Null && column.known_name().is_none();
    while schema.columns.pop_if(is_blank).is_some() {}
    let is_nameless = |column: &Column| column.name.as_deref() == Some("");
    if let [first, rest @ ..] = schema.columns.as_slice()
        && first.role == Role::Ignored
        && is_nameless(first)
        && !rest.is_empty()
        && !rest.iter().any(is_nameless)
    {
        schema.columns.remove(0);
        for index in schema.groups.values_mut().flatten().chain(&mut schema.counted) {
            *index -= 1;
        }
    }
}
