//! Collects the columns of the training table from the headers of all its files.

use crate::data::files::Files;
use crate::data::listing::SourceKind;
use crate::data::names::case_folded;
use crate::data::profile::Profile;
use crate::data::request::DataRequest;
use crate::data::schema::{MAX_COLUMNS, Schema, fields_by_name};
use crate::data::table::{FileColumns, TableFile};
use crate::data::value::Structure;
use crate::error::Result;

/// Returns a profile with the columns of all files, and no values yet. Returns `None` if every file
/// is empty.
pub(super) fn columns(
    files: &Files,
    request: &DataRequest,
    saved: Option<&Schema>,
) -> Result<Option<Profile>> {
    let spec = request.merged();
    let mut profile = None;
    if !spec.columns.is_empty() {
        let declared = case_folded(&spec.columns).into_iter().map(Some).collect();
        profile = Some(Profile::new(declared, files.location()));
    }
    for source in files
        .sources
        .iter()
        .filter(|source| matches!(source.kind, SourceKind::Text | SourceKind::Parquet))
    {
        let known = profile.as_ref().map(|profile| &profile.table).or(saved);
        let Some(file) = TableFile::open(source, &spec)?.columns(&source.path, request, known)?
        else {
            continue;
        };
        let names: Option<Vec<String>> = file.names.iter().cloned().collect();
        let names = names.map(|names| case_folded(&names));
        let profile = profile.get_or_insert_with(|| match (&names, saved) {
            (Some(names), _) if saved.is_none_or(has_names) => {
                Profile::new(names.iter().cloned().map(Some).collect(), file.location.clone())
            }
            (_, Some(saved)) => Profile::from_saved_schema(saved, file.location.clone()),
            _ => Profile::new(file.names.clone(), file.location.clone()),
        });
        merge(profile, &names.unwrap_or_default(), &file, spec.columns.is_empty());
        if profile.stats.len() > MAX_COLUMNS {
            return Err(file
                .location
                .refuse(format!("the files have more than {MAX_COLUMNS} columns together")));
        }
    }
    if let Some(profile) = &mut profile {
        sort_slots(profile);
    }
    Ok(profile)
}

/// Notes the structure that a file declares for each of the profile's columns. With
/// `may_add_columns`, also adds the file's new columns.
fn merge(profile: &mut Profile, names: &[String], file: &FileColumns, may_add_columns: bool) {
    let mut fields = fields_by_name(names, &profile.table.columns);
    if !has_names(&profile.table) {
        fields = (0..fields.len()).map(|field| (field < names.len()).then_some(field)).collect();
    } else if may_add_columns && profile.saved_columns.is_none() {
        let mut is_known = vec![false; names.len()];
        for &field in fields.iter().flatten() {
            is_known[field] = true;
        }
        for field in (0..names.len()).filter(|&field| !is_known[field] && !names[field].is_empty())
        {
            profile.push(Some(names[field].clone()), file.structures[field] != Structure::Slot);
            fields.push(Some(field));
        }
    }
    for (structure, field) in profile.structures.iter_mut().zip(fields) {
        if let Some(field) = field
            && file.structures[field] != Structure::Scalar
        {
            *structure = file.structures[field];
        }
    }
}

/// Slots have no order in their files, so they are sorted: numbers by value, and then words.
fn sort_slots(profile: &mut Profile) {
    if profile.structures.iter().all(|&structure| structure == Structure::Slot) {
        profile.table.columns.sort_by_cached_key(|column| {
            let name = column.name.clone().unwrap_or_default();
            let stem =
                name.trim_end_matches(|character: char| character.is_ascii_digit()).to_owned();
            (stem, name.len(), name)
        });
    }
}

fn has_names(table: &Schema) -> bool {
    table.columns.iter().any(|column| column.name.is_some())
}
