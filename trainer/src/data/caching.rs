//! Reads files into a cache, and works out their encoding if it is not given.
//!
//! A table's schema depends on all of its values, but most tables need only one pass. The first
//! rows give a provisional schema, under which the records are cached while every value is
//! profiled. The files are read again only if the whole profile gives another schema.

use std::path::PathBuf;

use serde::Serialize;

use super::batch::Weighting;
use super::cache::{Cache, CacheWriter, Origin};
use super::classes::{ClassIndex, Expected, Labels, stray_problem};
use super::dataset::Share;
use super::encoding::Encoding;
use super::files::Files;
use super::infer::{ContinuedModel, Inference, Outline, Profile, SharedProfile};
use super::readers::{PassReport, or_skip};
use super::reading::{Purpose, Reading};
use super::record::{Packing, label_id};
use super::request::{DataRequest, DataSpec};
use super::schema::{Label, Role, Schema, Type};
use super::sketch::{self, Sketch};
use super::survey::Survey;
use crate::error::{Result, listed, quoted};
use crate::folder::Folder;
use crate::json::to_json;

/// Raise this when the same files would give another cache.
const CACHE_FORMAT: u32 = 3;
/// The most rows, and the most values, from which the provisional schema is inferred.
const FIRST_ROWS: u64 = 10_000;
const FIRST_VALUES: u64 = 400_000;

/// Where the encoding of some data comes from.
#[derive(Clone, Copy)]
pub(crate) enum EncodingSource<'a> {
    /// The job has one already.
    Given { encoding: &'a Encoding, weighting: Weighting },
    /// From the data, and from the model that the job continues.
    Inferred(Option<ContinuedModel<'a>>),
}

pub(super) struct Caching<'a> {
    files: &'a Files,
    request: &'a DataRequest,
    spec: DataSpec,
    purpose: Purpose,
    share: Share,
    folder: &'a Folder,
    path: PathBuf,
    has_weights_as_written: bool,
}

/// What a pass knows of the labels.
#[derive(Clone, Copy)]
enum Classes<'a> {
    Known(&'a [String]),
    /// An earlier pass has found these classes, and some stray labels besides.
    Settled(&'a [String], Expected),
    Unknown(Expected),
}

/// The outcome of one pass over all the files.
struct Pass {
    writer: CacheWriter,
    report: PassReport,
    total_weight: f64,
    /// This field and the next stay empty unless the caller asked for a survey.
    labels: Labels,
    survey: Survey,
}

impl<'a> Caching<'a> {
    pub fn new(
        files: &'a Files,
        request: &'a DataRequest,
        purpose: Purpose,
        share: Share,
        folder: &'a Folder,
    ) -> Self {
        let name = if purpose == Purpose::Training { "train.cache" } else { "test.cache" };
        let (spec, path) = (request.merged(), folder.path().join(name));
        Self { files, request, spec, purpose, share, folder, path, has_weights_as_written: false }
    }

    /// Opens the cache that an earlier run made from the same input, or makes it.
    pub fn run(mut self, basis: EncodingSource<'_>) -> Result<Cache> {
        self.has_weights_as_written =
            matches!(basis, EncodingSource::Given { weighting: Weighting::AsWritten, .. });
        let DataRequest { options, needs, .. } = self.request;
        let digests: Vec<&str> = self.files.digests().collect();
        let fingerprint = digest(&(
            CACHE_FORMAT,
            digests,
            &self.spec,
            options.skip_bad_lines,
            needs,
            self.share,
            self.has_weights_as_written,
        ));
        let inferred_from = match basis {
            EncodingSource::Given { .. } => None,
            EncodingSource::Inferred(continued) => {
                Some(digest(&continued.map(|it| (it.encoding, it.may_forget, it.will_train))))
            }
        };
        let is_reusable = |cache: &Cache| match basis {
            EncodingSource::Given { encoding, .. } => {
                cache.origin().encoding.is_interchangeable_with(encoding)
            }
            EncodingSource::Inferred(_) => cache.origin().inferred_from == inferred_from,
        };
        if let Some(cache) = Cache::open(&self.path, &fingerprint).filter(is_reusable) {
            return Ok(cache);
        }
        let outcome = match basis {
            EncodingSource::Given { encoding, .. } => self
                .pass(&encoding.schema, Classes::Known(&encoding.classes), false, None)
                .map(|pass| (pass, encoding.clone())),
            EncodingSource::Inferred(continued) => {
                self.infer(Inference { files: self.files, request: self.request, continued })
            }
        };
        // Report a changed file first, since the change may be what made a line bad.
        self.files.check_unchanged()?;
        let (Pass { writer, report, total_weight, .. }, encoding) = outcome?;
        report.log();
        let size = report.size;
        let mean_weight = if total_weight > 0.0 { total_weight / size.records as f64 } else { 1.0 };
        writer.finish(Origin { fingerprint, inferred_from, size, mean_weight, encoding })
    }

    fn infer(&self, inference: Inference<'_>) -> Result<(Pass, Encoding)> {
        let saved = inference.continued.map(|continued| continued.encoding);
        let survey = |schema: &Schema, profile: Option<&SharedProfile>| {
            let classes = match inference.continued.filter(|continued| !continued.may_forget) {
                Some(continued) => Classes::Known(&continued.encoding.classes),
                None => Classes::Unknown(inference.expected_classes(schema)),
            };
            self.pass(schema, classes, true, profile)
        };
        let (mut schema, pass) = match inference.outline()? {
            Outline::Schema(schema) => (schema, None),
            Outline::Table { profile, draft } => {
                self.infer_table(&inference, *profile, &draft, survey)?
            }
        };
        let mut pass = pass.unwrap_or_else(|| survey(&schema, None))?;
        let classes = match saved.map(|saved| &saved.classes) {
            _ if schema.target != Label::Classes => Vec::new(),
            Some(classes)
                if pass.labels.are_all_in(&ClassIndex::new(classes))
                    && self.spec.classes.is_none_or(|count| count.0 == classes.len()) =>
            {
                classes.clone()
            }
            _ => self.settle_classes(&mut pass, &schema, inference.expected_classes(&schema))?,
        };
        let label_type = label_type(schema.target, &classes);
        schema
            .columns
            .iter_mut()
            .filter(|column| column.role == Role::Label)
            .for_each(|column| column.value_type = label_type);
        let (moments, fields) = (pass.survey.moments(saved), pass.survey.field_stats(saved));
        Ok((pass, Encoding { schema, moments, fields, classes }))
    }

    /// Gives the schema, and the outcome of a pass under it if one has been made.
    fn infer_table(
        &self,
        inference: &Inference<'_>,
        blank: Profile,
        draft: &Schema,
        survey: impl Fn(&Schema, Option<&SharedProfile>) -> Result<Pass>,
    ) -> Result<(Schema, Option<Result<Pass>>)> {
        let profile_of_first = |limit: u64| {
            let profile = SharedProfile::new(&blank);
            let reading = Reading {
                profile: Some(&profile),
                ..Reading::new(draft, self.purpose, &self.spec)
            };
            let report = reading.pass(
                self.files,
                self.request.options.skip_bad_lines,
                limit,
                |_, _, _| Ok(Ok(())),
            )?;
            let profile = profile.lock().clone();
            Ok::<_, crate::Error>((profile, report.size.records < limit))
        };
        let limit = (FIRST_VALUES / draft.columns.len().max(1) as u64).clamp(1, FIRST_ROWS);
        let (first_rows, is_everything) = profile_of_first(limit)?;
        let provisional = inference.table_schema(first_rows);
        if is_everything {
            return Ok((provisional?, None));
        }
        let profile = SharedProfile::new(&blank);
        let attempt = provisional.ok().map(|schema| (survey(&schema, Some(&profile)), schema));
        let schema = inference.table_schema(match attempt {
            Some((Ok(_), _)) => profile.lock().clone(),
            // A line that is bad under the provisional schema may be good under the true one.
            _ => profile_of_first(u64::MAX)?.0,
        })?;
        let pass = attempt
            .filter(|(_, provisional)| provisional.reads_like(&schema))
            .map(|(pass, _)| pass);
        Ok((schema, pass))
    }

    /// A label is known to be a stray only at the end, so skipping one takes another pass.
    fn settle_classes(
        &self,
        pass: &mut Pass,
        schema: &Schema,
        expected: Expected,
    ) -> Result<Vec<String>> {
        let refuse = |problem| self.files.place().refuse(problem);
        pass.labels.check_variety(expected).map_err(refuse)?;
        let Some((strays, first, place)) = pass.labels.strays(expected) else {
            return pass.labels.classes(expected).map_err(refuse);
        };
        if !self.request.options.skip_bad_lines {
            return Err(place.refuse(or_skip(&stray_problem(first, expected))));
        }
        tracing::warn!(
            "reading the data again, without the labels {}",
            listed(strays.iter().map(quoted))
        );
        pass.labels.remove(&strays);
        let classes = pass.labels.classes(expected).map_err(refuse)?;
        *pass = self.pass(schema, Classes::Settled(&classes, expected), true, None)?;
        Ok(classes)
    }

    /// Caches this rank's share of the records.
    fn pass(
        &self,
        schema: &Schema,
        classes: Classes<'_>,
        surveys: bool,
        profile: Option<&SharedProfile>,
    ) -> Result<Pass> {
        let (known, count) = match classes {
            Classes::Known(classes) | Classes::Settled(classes, _) => (
                Some((classes, ClassIndex::new(classes))),
                Some(classes.len()).filter(|&count| count > 0),
            ),
            Classes::Unknown(expected) => (None, expected.declared),
        };
        let mut reading =
            Reading { classes: count, profile, ..Reading::new(schema, self.purpose, &self.spec) };
        reading.drops_zero_weights &= !self.has_weights_as_written;
        let packing = Packing::new(schema);
        let counted = schema.counted_field().filter(|_| self.purpose == Purpose::Training);
        let mut writer = CacheWriter::create(self.folder, &self.path)?;
        let (mut labels, mut survey, mut total_weight) =
            (Labels::default(), Survey::new(schema), 0.0);
        let report = reading.pass(
            self.files,
            self.request.options.skip_bad_lines,
            u64::MAX,
            |number, record, reader| {
                match &known {
                    _ if schema.target != Label::Classes => {}
                    Some((_, index)) if index.of(label_id(&record.label)).is_some() => {}
                    Some(_) if let Classes::Settled(_, expected) = classes => {
                        return Ok(Err(stray_problem(&record.label, expected)));
                    }
                    Some((classes, _)) => return Ok(Err(unknown_label(&record.label, classes))),
                    None => {
                        if let Err(problem) = labels.add(&record.label, reader)? {
                            return Ok(Err(problem));
                        }
                    }
                }
                if surveys {
                    survey.add(record);
                }
                let weight = record.weight.filter(|_| !self.has_weights_as_written).unwrap_or(1.0);
                total_weight += weight;
                if let Some(field) = counted {
                    writer
                        .counts
                        .get_or_insert_with(Sketch::new)
                        .add(sketch::item(record.field(field, &packing)), weight);
                }
                if number % u64::from(self.share.ranks) == u64::from(self.share.rank) {
                    writer.append(record, &packing)?;
                }
                Ok(Ok(()))
            },
        )?;
        Ok(Pass { writer, report, total_weight, labels, survey })
    }
}

fn unknown_label(label: &str, classes: &[String]) -> String {
    format!(
        "the label {} is none of the training data's: {}; correct or remove the line",
        quoted(label),
        listed(classes.iter().map(quoted))
    )
}

/// It follows from what the labels mean, so that `1`, `1.0` and `TRUE` give one schema.
fn label_type(target: Label, classes: &[String]) -> Type {
    match target {
        Label::Number => Type::Float,
        _ if classes.is_empty() || classes == ["0", "1"] => Type::Boolean,
        _ if classes.iter().all(|class| class.parse::<i64>().is_ok()) => Type::Integer,
        _ => Type::String,
    }
}

fn digest(content: &impl Serialize) -> String {
    blake3::hash(to_json(content).as_bytes()).to_string()
}
