//! Works out the schema of the training data.
//!
//! For a table that takes statistics of all its values, which a [`Profile`] collects while the
//! files are read.

mod continuing;
mod label;
mod layouts;
mod profile;
mod role;
mod selection;
mod stats;
mod table;

pub(crate) use self::continuing::ContinuedModel;
pub(super) use self::profile::{Profile, SharedProfile};
use self::table::TableInference;
use super::classes::Expected;
use super::files::{Files, Kind, Source};
use super::generated::Recipe;
use super::pictures;
use super::request::{DataRequest, DataSpec, Target};
use super::schema::{Format, Role, Schema};
use super::settings::{Selector, Shape};
use super::table::TableFile;
use crate::error::{Location, Result};

pub(super) struct Inference<'a> {
    pub files: &'a Files,
    pub request: &'a DataRequest,
    pub continued: Option<ContinuedModel<'a>>,
}

/// What is known before any value has been read.
pub(super) enum Outline {
    Schema(Schema),
    /// A table's columns. Its `draft` schema reads no input, and serves to collect a profile.
    Table {
        profile: Box<Profile>,
        draft: Schema,
    },
}

impl Inference<'_> {
    pub fn outline(&self) -> Result<Outline> {
        let spec = self.request.merged();
        let saved = self.continued.map(|continued| &continued.encoding.schema);
        let Some(first) = self.first_source(&spec)? else { return Err(self.files.no_records()) };
        let image = spec.image.or(saved
            .and_then(|saved| saved.image)
            .filter(|_| saved.is_some_and(|saved| saved.format == Format::Pictures)));
        let schema = match (&first.kind, image) {
            (Kind::Text, _) if matches!(TableFile::open(first, &spec)?, TableFile::LibSvm) => {
                let limits =
                    self.request.needs.id_limits.iter().filter(|(group, _)| group.is_none());
                let id_limit = limits.map(|&(_, rows)| rows).min();
                self.without_columns(Format::LibSvm, &spec)
                    .map(|schema| Schema { id_limit, ..schema })
            }
            (Kind::Text | Kind::Parquet, _) => return self.outline_table(&spec, saved),
            (Kind::Generated(recipe), None) => self.generated(recipe, &spec, saved, &first.path),
            (_, Some(shape)) => self.of_pictures(shape, &spec),
            (Kind::IdxImages { .. }, None) => {
                self.of_pictures(pictures::idx::shape(&first.path)?, &spec)
            }
            (Kind::Pictures, None) => {
                self.of_pictures(pictures::folder::first_shape(first)?, &spec)
            }
        };
        schema.map(Outline::Schema).map_err(|problem| Location::file(&first.path).refuse(problem))
    }

    /// The schema of a table whose values have these statistics.
    pub fn table_schema(&self, profile: Profile) -> Result<Schema> {
        let place = profile.place.clone();
        let inference = TableInference::new(profile, self.request, self.continued);
        inference.schema().map_err(|problem| place.refuse(problem))
    }

    /// What is known of the classes of data with this schema.
    pub fn expected_classes(&self, schema: &Schema) -> Expected {
        let first = &self.files.sources[0].kind;
        let declared = self.request.merged().classes.map(|count| count.0);
        let saved = self
            .continued
            .map(|continued| continued.encoding.classes.len())
            .filter(|&count| count > 0);
        let label = schema.columns.iter().find(|column| column.role == Role::Label);
        Expected {
            declared: match first {
                Kind::Generated(recipe) => declared.or(recipe.classes).or(saved).or(Some(2)),
                _ => declared,
            },
            are_deliberate: matches!(first, Kind::Pictures),
            is_click: label
                .and_then(|column| column.known_name())
                .is_some_and(|name| ["click", "clicked", "is_click"].contains(&name)),
            is_pairwise: self.request.needs.target == Target::OptionalClasses,
        }
    }

    /// The first source that is not an empty text file.
    fn first_source(&self, spec: &DataSpec) -> Result<Option<&Source>> {
        for source in &self.files.sources {
            if !matches!(source.kind, Kind::Text) || !TableFile::open(source, spec)?.is_empty() {
                return Ok(Some(source));
            }
        }
        Ok(None)
    }

    fn outline_table(&self, spec: &DataSpec, saved: Option<&Schema>) -> Result<Outline> {
        if let Some(saved) = saved.filter(|saved| saved.format != Format::Table) {
            let table = Schema::new(Format::Table, saved.target);
            self.check_continued(&table, spec)
                .map_err(|problem| self.files.place().refuse(problem))?;
        }
        let mut profile = Profile::discover(self.files, self.request, saved)?
            .ok_or_else(|| self.files.no_records())?;
        // A setting that names no column is refused later, since a layout may yet name the columns.
        let roles = TableInference::new(profile.clone(), self.request, self.continued)
            .settled_roles()
            .unwrap_or_default();
        let mut draft = profile.table.clone();
        draft.columns.iter_mut().for_each(|column| column.role = Role::Ignored);
        for (index, role) in roles.into_iter().enumerate() {
            match role {
                Some(Role::Ignored) => profile.leave_out(index),
                Some(Role::Weight) => draft.columns[index].role = Role::Weight,
                _ => {}
            }
        }
        Ok(Outline::Table { profile: Box::new(profile), draft })
    }

    fn generated(
        &self,
        recipe: &Recipe,
        spec: &DataSpec,
        saved: Option<&Schema>,
        path: &std::path::Path,
    ) -> Result<Schema, String> {
        let (profile, roles) = match saved.filter(|saved| saved.format == Format::Table) {
            Some(saved) => (
                Profile::of_saved(saved, Location::file(path)),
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
        TableInference::new(profile, self.request, self.continued).generated(roles).schema()
    }

    fn of_pictures(&self, shape: Shape, spec: &DataSpec) -> Result<Schema, String> {
        match shape {
            Shape([1 | 3, _, _]) => {
                Ok(Schema { image: Some(shape), ..self.without_columns(Format::Pictures, spec)? })
            }
            Shape([channels, _, _]) => Err(format!(
                "pictures cannot have {channels} channels; begin the model file's `image` with 1 for grey or 3 for colour"
            )),
        }
    }

    fn without_columns(&self, format: Format, spec: &DataSpec) -> Result<Schema, String> {
        let needs = &self.request.needs;
        let is_first = |label: &Selector| label.text() == "1";
        let settings = [
            ("--label", !spec.label.as_ref().is_none_or(is_first)),
            ("--weight", spec.weight.is_some()),
            ("--numeric", !spec.numeric.is_empty()),
            ("--categorical", !spec.categorical.is_empty()),
            ("--sequences", !spec.sequences.is_empty()),
            ("--ignore", !spec.ignore.is_empty()),
            ("--group", !spec.groups.is_empty()),
            ("a loss that counts a column", needs.counted.is_some()),
        ];
        if let Some((setting, _)) = settings.iter().find(|(_, is_set)| *is_set) {
            let data = if format == Format::LibSvm { "a LibSVM file has" } else { "pictures have" };
            return Err(format!(
                "{data} no columns to name; use a table, or do without {setting}, in the model file too"
            ));
        }
        let schema = Schema::new(format, needs.target.label());
        self.check_continued(&schema, spec).map(|()| schema)
    }

    fn check_continued(&self, schema: &Schema, spec: &DataSpec) -> Result<(), String> {
        self.continued.map_or(Ok(()), |continued| continued.check_settings(schema, spec))
    }
}
