//! Works out the schema from the beginning of the training data.

use super::classes::Expected;
use super::files::{Files, Kind, Source};
use super::pictures;
use super::request::{DataSpec, Needs, Request, Target};
use super::schema::{Format, Schema};
use super::table::{self, Head};
use super::text::Dialect;
use super::values::{Selector, Shape};
use crate::error::{Place, Result};

/// `spec` is the request's, with its flags applied.
pub(super) fn infer(
    files: &Files,
    spec: &DataSpec,
    request: &Request,
) -> Result<(Schema, Expected)> {
    for (index, source) in files.sources.iter().enumerate() {
        let Some(schema) = schema_of(source, &files.sources[index + 1..], spec, request)? else {
            continue;
        };
        let declared = spec.classes.map(|count| count.0);
        let expected = Expected {
            declared: match &source.kind {
                Kind::Generated(recipe) => declared.or(recipe.classes).or(Some(2)),
                _ => declared,
            },
            are_deliberate: matches!(source.kind, Kind::Pictures),
            needs_no_negatives: request.needs.target == Target::OptionalClasses,
        };
        return Ok((schema, expected));
    }
    Err(files.no_records())
}

/// `None` if the source is empty.
fn schema_of(
    source: &Source,
    later: &[Source],
    spec: &DataSpec,
    request: &Request,
) -> Result<Option<Schema>> {
    let needs = &request.needs;
    let schema = match (&source.kind, spec.image) {
        (Kind::Text | Kind::Parquet, _) => {
            let head = Head::open(source, spec)?;
            if head.rows.is_empty() {
                return Ok(None);
            } else if head.dialect != Some(Dialect::LibSvm) {
                return table::infer(head, later, spec, request).map(Some);
            }
            let id_limit = needs
                .id_limits
                .iter()
                .filter(|(group, _)| group.is_none())
                .map(|&(_, rows)| rows)
                .min();
            without_columns(Format::LibSvm, spec, needs).map(|schema| Schema { id_limit, ..schema })
        }
        (Kind::Generated(recipe), None) => recipe.schema(spec, needs),
        (_, Some(shape)) => of_pictures(shape, spec, needs),
        (Kind::IdxImages { .. }, None) => {
            of_pictures(pictures::idx::shape(&source.path)?, spec, needs)
        }
        (Kind::Pictures, None) => {
            of_pictures(pictures::folder::first_shape(&source.path)?, spec, needs)
        }
    };
    schema.map(Some).map_err(|problem| Place::file(&source.path).refuse(problem))
}

fn of_pictures(shape: Shape, spec: &DataSpec, needs: &Needs) -> Result<Schema, String> {
    match shape {
        Shape([1 | 3, _, _]) => {
            Ok(Schema { image: Some(shape), ..without_columns(Format::Pictures, spec, needs)? })
        }
        Shape([channels, _, _]) => Err(format!(
            "pictures cannot have {channels} channels; begin the model file's `image` with 1 for grey or 3 for colour"
        )),
    }
}

fn without_columns(format: Format, spec: &DataSpec, needs: &Needs) -> Result<Schema, String> {
    let is_first = |label: &Selector| label.text() == "1";
    let settings = [
        ("--label", !spec.label.as_ref().is_none_or(is_first)),
        ("--weight", spec.weight.is_some()),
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
    Ok(Schema::new(format, needs.target.label()))
}
