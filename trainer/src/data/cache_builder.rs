//! Reads files into a cache, and works out their encoding if it is not given.
//!
//! A table's schema depends on all of its values, but most tables need only one scan. The first
//! rows give a provisional schema, under which the records are cached while every value is
//! profiled. The files are read again only if the whole profile gives another schema.

use std::cell::RefCell;
use std::path::PathBuf;

use serde::Serialize;

use super::batch::Weighting;
use super::cache::{Cache, CacheInfo, CacheWriter};
use super::classes::{ClassHints, ClassIndex, LabelCounts, outlier_problem};
use super::context::{Purpose, ReadContext};
use super::encoding::Encoding;
use super::feature_stats::FeatureStats;
use super::files::Files;
use super::infer::{ContinuedModel, InitialSchema, SchemaInference};
use super::profile::Profile;
use super::record::{RecordLayout, RecordReader, label_id};
use super::request::{DataRequest, DataSpec};
use super::scan::{ScanReport, with_skip_advice};
use super::schema::{Label, Role, Schema, ValueType};
use super::share::Share;
use super::sketch::{self, CountMinSketch};
use crate::error::{Result, listed, quoted};
use crate::folder::Folder;
use crate::json::to_json;

/// Raise this when the same files would give another cache.
const CACHE_FORMAT: u32 = 4;
/// The most rows, and the most values, from which the provisional schema is inferred.
const MAX_PROVISIONAL_ROWS: u64 = 10_000;
const MAX_PROVISIONAL_VALUES: u64 = 400_000;

/// Where the encoding of a data set comes from.
#[derive(Clone, Copy)]
pub(crate) enum EncodingSource<'a> {
    /// The job has an encoding already.
    Given { encoding: &'a Encoding, weighting: Weighting },
    /// The encoding is inferred from the data, and from the saved model if the job continues one.
    Inferred(Option<ContinuedModel<'a>>),
}

/// Opens or builds the cache of one rank's share of a data set.
pub(super) struct CacheBuilder<'a> {
    files: &'a Files,
    request: &'a DataRequest,
    /// The model file's settings, merged with the user's options.
    spec: DataSpec,
    purpose: Purpose,
    share: Share,
    folder: &'a Folder,
    path: PathBuf,
    /// Whether the job uses [`Weighting::AsWritten`], which keeps rows of weight 0 and counts every
    /// record once.
    has_weights_as_written: bool,
}

/// What is known of the classes when a scan begins.
#[derive(Clone, Copy)]
enum ClassSet<'a> {
    /// The job or the saved model has these classes.
    Given(&'a [String]),
    /// An earlier scan found these classes, and also outliers that are now to be skipped.
    WithoutOutliers(&'a [String], ClassHints),
    /// The scan collects the labels.
    Unknown(ClassHints),
}

/// Decides whether a record's label is acceptable, and counts labels while the classes are unknown.
struct LabelChecker<'a> {
    classes: ClassSet<'a>,
    index: ClassIndex,
    labels: LabelCounts,
}

impl<'a> LabelChecker<'a> {
    fn new(classes: ClassSet<'a>) -> Self {
        let known = match classes {
            ClassSet::Given(known) | ClassSet::WithoutOutliers(known, _) => known,
            ClassSet::Unknown(_) => &[],
        };
        Self { classes, index: ClassIndex::new(known), labels: LabelCounts::default() }
    }

    /// The number of classes, if it is known or declared.
    fn class_count(&self) -> Option<usize> {
        match self.classes {
            ClassSet::Given(known) | ClassSet::WithoutOutliers(known, _) => {
                Some(known.len()).filter(|&count| count > 0)
            }
            ClassSet::Unknown(hints) => hints.declared,
        }
    }

    /// Checks one label. The inner error says why the record is a bad line. The outer error ends
    /// the scan.
    fn check(&mut self, label: &str, reader: &dyn RecordReader) -> Result<Result<(), String>> {
        let is_known = || self.index.of(label_id(label)).is_some();
        match self.classes {
            ClassSet::Given(known) if !is_known() => Ok(Err(unknown_label_message(label, known))),
            ClassSet::WithoutOutliers(_, hints) if !is_known() => {
                Ok(Err(outlier_problem(label, hints)))
            }
            ClassSet::Given(_) | ClassSet::WithoutOutliers(..) => Ok(Ok(())),
            ClassSet::Unknown(_) => self.labels.add(label, reader),
        }
    }
}

/// The outcome of one scan of all the files.
struct Scan {
    writer: CacheWriter,
    report: ScanReport,
    total_weight: f64,
    /// Empty unless the classes were unknown.
    labels: LabelCounts,
    /// Empty unless the caller asked for feature statistics.
    feature_stats: FeatureStats,
}

impl<'a> CacheBuilder<'a> {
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

    /// Opens the cache that an earlier run built from the same input, or else builds the cache.
    pub fn run(mut self, encoding_source: EncodingSource<'_>) -> Result<Cache> {
        self.has_weights_as_written = matches!(
            encoding_source,
            EncodingSource::Given { weighting: Weighting::AsWritten, .. }
        );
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
        let inferred_from = match encoding_source {
            EncodingSource::Given { .. } => None,
            EncodingSource::Inferred(continued) => Some(digest(&continued.map(|model| {
                (model.encoding, model.allows_lost_inputs_or_new_label, model.will_train)
            }))),
        };
        let is_reusable = |cache: &Cache| match encoding_source {
            EncodingSource::Given { encoding, .. } => {
                cache.info().encoding.is_interchangeable_with(encoding)
            }
            EncodingSource::Inferred(_) => cache.info().inferred_from == inferred_from,
        };
        if let Some(cache) = Cache::open(&self.path, &fingerprint).filter(is_reusable) {
            return Ok(cache);
        }
        let outcome = match encoding_source {
            EncodingSource::Given { encoding, .. } => self
                .scan(&encoding.schema, ClassSet::Given(&encoding.classes), false, None)
                .map(|scan| (scan, encoding.clone())),
            EncodingSource::Inferred(continued) => {
                self.infer(SchemaInference { files: self.files, request: self.request, continued })
            }
        };
        // Report a changed file first, since the change may be what made a line bad.
        self.files.check_unchanged()?;
        let (Scan { writer, report, total_weight, .. }, encoding) = outcome?;
        report.log();
        let size = report.size;
        let mean_weight = if total_weight > 0.0 { total_weight / size.records as f64 } else { 1.0 };
        writer.finish(CacheInfo { fingerprint, inferred_from, size, mean_weight, encoding })
    }

    /// Infers the encoding, and returns it with the scan that cached the records under it.
    fn infer(&self, inference: SchemaInference<'_>) -> Result<(Scan, Encoding)> {
        let saved = inference.continued.map(|continued| continued.encoding);
        let scan_with = |schema: &Schema, profile: Option<&RefCell<Profile>>| {
            let classes = match inference
                .continued
                .filter(|continued| !continued.allows_lost_inputs_or_new_label)
            {
                Some(continued) => ClassSet::Given(&continued.encoding.classes),
                None => ClassSet::Unknown(inference.class_hints(schema)),
            };
            self.scan(schema, classes, true, profile)
        };
        let (mut schema, scan) = match inference.initial_schema()? {
            InitialSchema::Schema(schema) => (schema, None),
            InitialSchema::Table { profile, draft } => {
                self.infer_table(&inference, *profile, &draft, scan_with)?
            }
        };
        let mut scan = scan.unwrap_or_else(|| scan_with(&schema, None))?;
        let classes = if schema.target != Label::Classes {
            Vec::new()
        } else if let Some(saved) = saved
            && scan.labels.are_all_in(&ClassIndex::new(&saved.classes))
            && self.spec.classes.is_none_or(|count| count.0 == saved.classes.len())
        {
            saved.classes.clone()
        } else {
            self.choose_classes(&mut scan, &schema, inference.class_hints(&schema))?
        };
        let label_type = label_type(schema.target, &classes);
        for column in schema.columns.iter_mut().filter(|column| column.role == Role::Label) {
            column.value_type = label_type;
        }
        let will_train = inference.continued.is_none_or(|continued| continued.will_train);
        let moments = scan.feature_stats.moments(saved);
        let fields = scan.feature_stats.field_stats(saved, will_train);
        Ok((scan, Encoding { schema, moments, fields, classes }))
    }

    /// Infers a table's schema. Also returns the outcome of a scan under that schema, if one was
    /// made on the way.
    fn infer_table(
        &self,
        inference: &SchemaInference<'_>,
        empty_profile: Profile,
        draft: &Schema,
        scan_with: impl Fn(&Schema, Option<&RefCell<Profile>>) -> Result<Scan>,
    ) -> Result<(Schema, Option<Result<Scan>>)> {
        // Returns the profile of the first `limit` records, and whether the data has no more.
        let profile_first_rows = |limit: u64| {
            let profile = RefCell::new(empty_profile.clone());
            let context = ReadContext {
                profile: Some(&profile),
                ..ReadContext::new(draft, self.purpose, &self.spec)
            };
            let report = context.scan(
                self.files,
                self.request.options.skip_bad_lines,
                limit,
                |_, _, _| Ok(Ok(())),
            )?;
            Ok::<_, crate::Error>((profile.into_inner(), report.size.records < limit))
        };
        let limit = (MAX_PROVISIONAL_VALUES / draft.columns.len().max(1) as u64)
            .clamp(1, MAX_PROVISIONAL_ROWS);
        let (first_rows, has_read_all_rows) = profile_first_rows(limit)?;
        let provisional = inference.table_schema(first_rows);
        if has_read_all_rows {
            return Ok((provisional?, None));
        }
        let profile = RefCell::new(empty_profile.clone());
        let provisional_scan =
            provisional.ok().map(|schema| (scan_with(&schema, Some(&profile)), schema));
        let schema = inference.table_schema(match provisional_scan {
            Some((Ok(_), _)) => profile.into_inner(),
            // A line that is bad under the provisional schema may be good under the true one.
            _ => profile_first_rows(u64::MAX)?.0,
        })?;
        let scan = provisional_scan
            .filter(|(_, provisional)| provisional.gives_same_records_as(&schema))
            .map(|(scan, _)| scan);
        Ok((schema, scan))
    }

    /// Turns the labels that `scan` counted into classes. A label is known to be an outlier only
    /// once all labels are counted, so skipping outliers takes another scan, which replaces `scan`.
    fn choose_classes(
        &self,
        scan: &mut Scan,
        schema: &Schema,
        hints: ClassHints,
    ) -> Result<Vec<String>> {
        let refuse = |problem| self.files.location().refuse(problem);
        scan.labels.check_variety(hints).map_err(refuse)?;
        let Some((outliers, first, location)) = scan.labels.outliers(hints) else {
            return scan.labels.classes(hints).map_err(refuse);
        };
        if !self.request.options.skip_bad_lines {
            return Err(location.refuse(with_skip_advice(&outlier_problem(first, hints))));
        }
        tracing::warn!(
            "reading the data again, without the labels {}",
            listed(outliers.iter().map(quoted))
        );
        scan.labels.remove(&outliers);
        let classes = scan.labels.classes(hints).map_err(refuse)?;
        *scan = self.scan(schema, ClassSet::WithoutOutliers(&classes, hints), true, None)?;
        Ok(classes)
    }

    /// Reads all the files, and caches this rank's share of the records.
    fn scan(
        &self,
        schema: &Schema,
        classes: ClassSet<'_>,
        collects_stats: bool,
        profile: Option<&RefCell<Profile>>,
    ) -> Result<Scan> {
        let mut checker = LabelChecker::new(classes);
        let mut context = ReadContext {
            classes: checker.class_count(),
            profile,
            ..ReadContext::new(schema, self.purpose, &self.spec)
        };
        context.drops_zero_weights &= !self.has_weights_as_written;
        let record_layout = RecordLayout::new(schema);
        let counted_field = schema.counted_field().filter(|_| self.purpose == Purpose::Training);
        let mut writer = CacheWriter::create(self.folder, &self.path)?;
        let mut feature_stats = FeatureStats::new(schema);
        let mut total_weight = 0.0;
        let report = context.scan(
            self.files,
            self.request.options.skip_bad_lines,
            u64::MAX,
            |number, record, reader| {
                if schema.target == Label::Classes
                    && let Err(problem) = checker.check(&record.label, reader)?
                {
                    return Ok(Err(problem));
                }
                if collects_stats {
                    feature_stats.add(record);
                }
                let weight = record.weight.filter(|_| !self.has_weights_as_written).unwrap_or(1.0);
                total_weight += weight;
                if let Some(field) = counted_field {
                    writer
                        .counts
                        .get_or_insert_with(CountMinSketch::new)
                        .add(sketch::item(record.field(field, &record_layout)), weight);
                }
                if self.share.contains(number) {
                    writer.append(record, &record_layout)?;
                }
                Ok(Ok(()))
            },
        )?;
        Ok(Scan { writer, report, total_weight, labels: checker.labels, feature_stats })
    }
}

pub(super) fn unknown_label_message(label: &str, classes: &[String]) -> String {
    format!(
        "the label {} is none of the training data's: {}; correct or remove the line",
        quoted(label),
        listed(classes.iter().map(quoted))
    )
}

/// The type of the label column. The type follows from the classes and not from their spelling, so
/// that `1`, `1.0` and `TRUE` give one schema.
fn label_type(target: Label, classes: &[String]) -> ValueType {
    if target == Label::Number {
        ValueType::Float
    } else if classes.is_empty() || classes == ["0", "1"] {
        ValueType::Boolean
    } else if classes.iter().all(|class| class.parse::<i64>().is_ok()) {
        ValueType::Integer
    } else {
        ValueType::String
    }
}

fn digest(content: &impl Serialize) -> String {
    blake3::hash(to_json(content).as_bytes()).to_string()
}
