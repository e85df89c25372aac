//! Works out the schema of the training data.
//!
//! A table's schema depends on statistics of all its values, which a [`Profile`] collects while the
//! files are read.

mod continuing;
mod discover;
mod known_datasets;
mod label;
mod role;
mod selection;
mod table;

pub(crate) use self::continuing::ContinuedModel;
use self::table::TableInference;
use super::classes::ClassHints;
use super::files::{Files, Source};
use super::generated::Recipe;
use super::listing::SourceKind;
use super::pictures;
use super::profile::Profile;
use super::request::{DataRequest, DataSpec, Target};
use super::schema::{Format, Role, Schema};
use super::settings::{ImageShape, Selector};
use super::table::TableFile;
use crate::error::{Location, Result};
use crate::option_names::{CATEGORICAL, GROUP, IGNORE, LABEL, NUMERIC, SEQUENCES, WEIGHT};

/// Infers the schema of the training data from the files, the settings and any saved model.
pub(super) struct SchemaInference<'a> {
    pub files: &'a Files,
    pub request: &'a DataRequest,
    pub continued: Option<ContinuedModel<'a>>,
}

/// What is known of the schema before any value has been read.
pub(super) enum InitialSchema {
    /// The format has no columns to infer, so the schema is complete.
    Schema(Schema),
    /// The data is a table, whose values must be profiled first. The `draft` schema has no inputs,
    /// and serves only to collect the profile.
    Table { profile: Box<Profile>, draft: Schema },
}

impl SchemaInference<'_> {
    /// Works out as much of the schema as the settings and the files' first rows decide.
    pub fn initial_schema(&self) -> Result<InitialSchema> {
        let spec = self.request.merged();
        let saved = self.continued.map(|continued| &continued.encoding.schema);
        let Some(first) = self.first_source(&spec)? else { return Err(self.files.no_records()) };
        let saved_image =
            saved.filter(|saved| saved.format == Format::Pictures).and_then(|saved| saved.image);
        let image = spec.image.or(saved_image);
        let schema = match (&first.kind, image) {
            (SourceKind::Text, _)
                if matches!(TableFile::open(first, &spec)?, TableFile::LibSvm) =>
            {
                let limits =
                    self.request.needs.id_limits.iter().filter(|(group, _)| group.is_none());
                let id_limit = limits.map(|&(_, rows)| rows).min();
                self.schema_without_columns(Format::LibSvm, &spec)
                    .map(|schema| Schema { id_limit, ..schema })
            }
            (SourceKind::Text | SourceKind::Parquet, _) => {
                return self.initial_table_schema(&spec, saved);
            }
            (SourceKind::Generated(recipe), None) => {
                self.generated_schema(recipe, &spec, saved, &first.path)
            }
            (_, Some(shape)) => self.picture_schema(shape, &spec),
            (SourceKind::IdxImages { .. }, None) => {
                self.picture_schema(pictures::idx::shape(&first.path)?, &spec)
            }
            (SourceKind::Pictures, None) => self
                .picture_schema(pictures::folder::first_shape(&first.path, first.cutoff)?, &spec),
        };
        schema
            .map(InitialSchema::Schema)
            .map_err(|problem| Location::file(&first.path).refuse(problem))
    }

    /// The schema of a table whose values have these statistics.
    pub fn table_schema(&self, profile: Profile) -> Result<Schema> {
        let location = profile.location.clone();
        let inference = TableInference::new(profile, self.request, self.continued);
        inference.schema().map_err(|problem| location.refuse(problem))
    }

    /// What is known of the classes of data with this schema.
    pub fn class_hints(&self, schema: &Schema) -> ClassHints {
        let first = &self.files.sources[0].kind;
        let declared = self.request.merged().classes.map(|count| count.0);
        let saved = self
            .continued
            .map(|continued| continued.encoding.classes.len())
            .filter(|&count| count > 0);
        let label = schema.columns.iter().find(|column| column.role == Role::Label);
        ClassHints {
            declared: match first {
                SourceKind::Generated(recipe) => declared.or(recipe.classes).or(saved).or(Some(2)),
                _ => declared,
            },
            are_folder_names: matches!(first, SourceKind::Pictures),
            is_click: label
                .and_then(|column| column.known_name())
                .is_some_and(|name| ["click", "clicked", "is_click"].contains(&name)),
            is_pairwise: self.request.needs.target == Target::OptionalClasses,
        }
    }

    /// The first source that is not an empty text file.
    fn first_source(&self, spec: &DataSpec) -> Result<Option<&Source>> {
        for source in &self.files.sources {
            if !matches!(source.kind, SourceKind::Text)
                || !TableFile::open(source, spec)?.is_empty()
            {
                return Ok(Some(source));
            }
        }
        Ok(None)
    }

    /// Finds a table's columns, and prepares the empty profile and the draft schema for the first
    /// scan.
    fn initial_table_schema(
        &self,
        spec: &DataSpec,
        saved: Option<&Schema>,
    ) -> Result<InitialSchema> {
        if let Some(saved) = saved.filter(|saved| saved.format != Format::Table) {
            let table = Schema::new(Format::Table, saved.target);
            self.check_continued(&table, spec)
                .map_err(|problem| self.files.location().refuse(problem))?;
        }
        let mut profile = discover::columns(self.files, self.request, saved)?
            .ok_or_else(|| self.files.no_records())?;
        // A setting that names no column is refused later, since recognising a well-known data set
        // may yet give the columns names.
        let roles = TableInference::new(profile.clone(), self.request, self.continued)
            .preassigned_roles()
            .unwrap_or_default();
        let mut draft = profile.table.clone();
        for column in &mut draft.columns {
            column.role = Role::Ignored;
        }
        for (index, role) in roles.into_iter().enumerate() {
            match role {
                Some(Role::Ignored) => profile.leave_out(index),
                Some(Role::Weight) => draft.columns[index].role = Role::Weight,
                _ => {}
            }
        }
        Ok(InitialSchema::Table { profile: Box::new(profile), draft })
    }

    /// The schema of a generated table, which has the saved model's columns or else the recipe's.
    fn generated_schema(
        &self,
        recipe: &Recipe,
        spec: &DataSpec,
        saved: Option<&Schema>,
        path: &std::path::Path,
    ) -> Result<Schema, String> {
        let (profile, roles) = match saved.filter(|saved| saved.format == Format::Table) {
            Some(saved) => (
                Profile::from_saved_schema(saved, Location::file(path)),
                vec![Some(Role::Ignored); saved.table_order().len()],
            ),
            None => {
                let (names, roles): (Vec<_>, Vec<_>) = recipe
                    .columns(spec, &self.request.needs)
                    .into_iter()
                    .map(|(name, role)| (Some(name), Some(role)))
                    .unzip();
                (Profile::new(names, Location::file(path)), roles)
            }
        };
        TableInference::new(profile, self.request, self.continued)
            .with_generated_roles(roles)
            .schema()
    }

    fn picture_schema(&self, shape: ImageShape, spec: &DataSpec) -> Result<Schema, String> {
        match shape {
            ImageShape([1 | 3, _, _]) => Ok(Schema {
                image: Some(shape),
                ..self.schema_without_columns(Format::Pictures, spec)?
            }),
            ImageShape([channels, _, _]) => Err(format!(
                "pictures cannot have {channels} channels; begin the model file's `image` with 1 for grey or 3 for colour"
            )),
        }
    }

    /// The schema of LibSVM or pictures. Refuses any setting that names a column.
    fn schema_without_columns(&self, format: Format, spec: &DataSpec) -> Result<Schema, String> {
        let needs = &self.request.needs;
        let is_first_column = |label: &Selector| label.text() == "1";
        let options = [
            (LABEL, !spec.label.as_ref().is_none_or(is_first_column)),
            (WEIGHT, spec.weight.is_some()),
            (NUMERIC, !spec.numeric.is_empty()),
            (CATEGORICAL, !spec.categorical.is_empty()),
            (SEQUENCES, !spec.sequences.is_empty()),
            (IGNORE, !spec.ignore.is_empty()),
            (GROUP, !spec.groups.is_empty()),
        ];
        let option =
            options.iter().find(|(_, is_set)| *is_set).map(|(option, _)| option.to_string());
        let loss = needs.counted.as_ref().map(|_| "a loss that counts a column".to_owned());
        if let Some(setting) = option.or(loss) {
            let data = if format == Format::LibSvm { "a LibSVM file has" } else { "pictures have" };
            return Err(format!(
                "{data} no columns to name; use a table, or do without {setting}, in the model file too"
            ));
        }
        let schema = Schema::new(format, needs.target.label());
        self.check_continued(&schema, spec).map(|()| schema)
    }

    /// If the job continues a saved model, refuses settings that conflict with that model.
    fn check_continued(&self, schema: &Schema, spec: &DataSpec) -> Result<(), String> {
        self.continued.map_or(Ok(()), |continued| continued.check_settings(schema, spec))
    }
}
