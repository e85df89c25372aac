//! Measures a saved model on labelled data. `docs/evaluation.md` defines each figure.
//!
//! The files are read as a stream. For recall at K they are read twice, first for the items.

mod curves;
mod figures;
mod group_auc;
mod page;
mod recall;
mod slices;
mod tables;

use std::fmt::Write;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::sync::Arc;

use serde::{Serialize, Serializer};

use self::curves::{CalibrationBin, CalibrationCounter, RocPoint};
use self::figures::{FigureCounter, Figures, ScoredRecord, Task};
use self::group_auc::{GroupAuc, GroupAucCounter};
use self::recall::Ranker;
use self::slices::{SliceCounter, Slices};
pub use self::tables::FigureTable;
use super::{Predictor, Scorer, Unseen};
use crate::data::{BatchStream, DataOptions, KeptColumn, OwnedValue, ScoringBatch, ScoringInput};
use crate::error::{Error, Location, Result, quoted};
use crate::loss::Sample;
use crate::model::Loss;
use crate::option_names::{AUC_BY, BY, ITEMS, RECALL_AT, WEIGHT};

/// An in-batch loss depends on the size of a batch, which a saved model does not record. This is
/// training's default.
const DEFAULT_IN_BATCH_SIZE: usize = 128;
const DEFAULT_CUTOFFS: [u32; 3] = [1, 10, 100];

/// What to measure a model on, and which figures to add.
#[derive(Clone, Debug)]
pub struct EvaluationOptions {
    /// Files that are read as the training data was, with their labels.
    pub data: Vec<PathBuf>,
    /// How the files are written, whether their bad lines are skipped, and which column has the
    /// sample weights if training's does not.
    pub dialect: DataOptions,
    /// Whether training's column of sample weights is left unread.
    pub is_unweighted: bool,
    /// Columns for each of whose values the figures are given apart.
    pub by: Vec<String>,
    /// Columns within each of whose values AUC is computed, and then averaged.
    pub auc_by: Vec<String>,
    /// Each K of recall at K. `None` gives a retrieval model the default ones.
    pub recall_at: Option<Vec<u32>>,
    /// Files of items that are candidates for recall at K, beside those of the data.
    pub items: Vec<PathBuf>,
    /// The number of records that are scored together.
    pub batch_size: Option<NonZeroUsize>,
    /// Columns that may hold no value that training saw. `*` is a wildcard.
    pub allow_unseen: Vec<String>,
    /// The threads that compute the layers.
    pub threads: NonZeroUsize,
}

/// How well a model does on some data.
#[derive(Debug, Serialize)]
pub struct Evaluation {
    #[serde(flatten)]
    figures: Figures,
    calibration_error: Option<f64>,
    /// The number of items that recall at K chose from.
    items: Option<usize>,
    group_auc: Vec<GroupAuc>,
    by: Vec<Slices>,
    roc_curve: Vec<RocPoint>,
    calibration_curve: Vec<CalibrationBin>,
    classes: Vec<String>,
    skipped_lines: u64,
    /// For each column that a hashed table reads, how many of its values training never saw.
    #[serde(serialize_with = "with_shares")]
    pub unseen: Vec<Unseen>,
    #[serde(skip)]
    task: Task,
}

/// Everything that is added up over the records.
struct Counters {
    task: Task,
    overall: FigureCounter,
    calibration: CalibrationCounter,
    /// One for each of the first kept columns.
    slices: Vec<SliceCounter>,
    /// One for each of the other kept columns.
    groups: Vec<GroupAucCounter>,
    /// A buffer for the text of a kept value.
    text: String,
}

impl Predictor {
    /// Scores all the data, and compares the scores with the labels.
    pub fn evaluate(&self, options: &EvaluationOptions) -> Result<Evaluation> {
        let task = self.task(options)?;
        let loss = task.loss;
        let batch_size = match options.batch_size {
            Some(size) => size.get(),
            None if loss == Loss::InBatch => DEFAULT_IN_BATCH_SIZE,
            None => self.batch_size(),
        };
        let input = self.labelled_input(options)?;
        self.check_keys_match(&input, batch_size, &options.allow_unseen)?;
        let mut ranker = (!task.cutoffs.is_empty())
            .then(|| Ranker::collect_items(self, &input, batch_size, options))
            .transpose()?;

        let mut counters = Counters::new(task, options);
        let mut scorer = Scorer::new(self, options.threads)?;
        let mut stream = BatchStream::open(&input, batch_size)?;
        let (mut outputs, mut ranks) = (Vec::new(), Vec::new());
        let refuse = |problem| input.files.location().refuse(problem);
        while stream.advance()? {
            let ScoringBatch { batch, kept, sample_weights } = stream.chunk();
            scorer.score(batch)?.clone_into(&mut outputs);
            if let Some(ranker) = &mut ranker {
                ranker.rank(&scorer, batch, &mut ranks).map_err(refuse)?;
            }
            let kept_columns = kept.len() / batch.rows();
            for (row, sample) in loss.samples(&outputs, batch).enumerate() {
                if !sample.outputs.iter().all(|output| output.is_finite()) {
                    return Err(Error::NonFiniteScore { record: counters.overall.samples() + 1 });
                }
                let sample = Sample { weight: sample_weights[row], ..sample };
                let record = counters.task.record(sample, ranks.get(row).copied());
                counters
                    .add(record, &kept[row * kept_columns..][..kept_columns])
                    .map_err(refuse)?;
            }
        }
        let skipped_lines = input.log_report();
        if counters.overall.weight() == 0.0 {
            return Err(refuse("no record has a weight above 0; check the weights".to_owned()));
        }
        let items = ranker.as_ref().map(Ranker::items);
        Ok(Evaluation {
            items,
            skipped_lines,
            unseen: scorer.unseen(),
            ..counters.finish(self.classes())
        })
    }

    /// Decides which figures apply to this model, and refuses those that cannot.
    fn task(&self, options: &EvaluationOptions) -> Result<Task> {
        let (loss, classes) = (self.model.graph().loss, self.classes().len());
        let refuse = |problem| Err(Location::file(&self.path).refuse(problem));
        if !options.auc_by.is_empty() && classes != 2 {
            return refuse(format!(
                "AUC needs a model of two classes; use {BY} instead of {AUC_BY}"
            ));
        }
        let mut cutoffs = match (&options.recall_at, loss) {
            (None, Loss::InBatch) => DEFAULT_CUTOFFS.to_vec(),
            (cutoffs, _) => cutoffs.clone().unwrap_or_default(),
        };
        if loss != Loss::InBatch && !(cutoffs.is_empty() && options.items.is_empty()) {
            let option = if cutoffs.is_empty() { ITEMS } else { RECALL_AT };
            return refuse(format!(
                "recall at K needs a model with an in_batch loss; leave out {option}"
            ));
        }
        cutoffs.sort_unstable();
        cutoffs.dedup();
        Ok(Task { loss, classes, cutoffs })
    }

    fn labelled_input(&self, options: &EvaluationOptions) -> Result<Arc<ScoringInput>> {
        let (files, request) = self.files_and_request(&options.data, &options.dialect)?;
        let weight = options.dialect.weight.as_slice();
        let kept = [
            KeptColumn::list(&options.by, BY),
            KeptColumn::list(&options.auc_by, AUC_BY),
            KeptColumn::list(weight, WEIGHT),
        ];
        let mut encoding = self.model.description().encoding.clone();
        if options.is_unweighted || !weight.is_empty() {
            encoding.leave_weights_unread();
        }
        Ok(Arc::new(ScoringInput::labelled(files, &encoding, &request, kept.concat())))
    }
}

impl Counters {
    fn new(task: Task, options: &EvaluationOptions) -> Self {
        Self {
            overall: FigureCounter::new(&task),
            calibration: CalibrationCounter::default(),
            slices: options.by.iter().cloned().map(SliceCounter::new).collect(),
            groups: options.auc_by.iter().cloned().map(GroupAucCounter::new).collect(),
            text: String::new(),
            task,
        }
    }

    /// Counts one record. The error says which limit the data is over.
    fn add(&mut self, record: ScoredRecord<'_>, kept: &[OwnedValue]) -> Result<(), String> {
        self.overall.add(&self.task, record);
        self.calibration.add(&self.task, record.sample);
        let (slice_values, group_values) = kept.split_at(self.slices.len());
        for (slices, value) in self.slices.iter_mut().zip(slice_values) {
            slices.add(&self.task, value_text(value, &mut self.text), record)?;
        }
        for (groups, value) in self.groups.iter_mut().zip(group_values) {
            let logit = self.task.loss.binary_logit(record.sample.outputs);
            let logit = logit.expect("AUC by group is refused unless there are two classes");
            groups.add(value_text(value, &mut self.text), logit, record.sample)?;
        }
        Ok(())
    }

    /// Computes the figures. The caller adds what it knows of the files and the items.
    fn finish(self, classes: &[String]) -> Evaluation {
        let Self { task, overall, calibration, slices, groups, .. } = self;
        if let Some(class) = overall.only_class() {
            tracing::warn!(
                "every label is {}, so the figures that compare classes are undefined",
                quoted(&classes[class])
            );
        }
        let calibration_curve = calibration.curve(&task, &overall);
        Evaluation {
            figures: overall.figures(&task),
            calibration_error: curves::calibration_error(&calibration_curve),
            items: None,
            group_auc: groups.into_iter().map(GroupAucCounter::finish).collect(),
            by: slices.into_iter().map(|slices| slices.finish(&task)).collect(),
            roc_curve: curves::roc(overall.logits()),
            calibration_curve,
            classes: classes.to_vec(),
            skipped_lines: 0,
            unseen: Vec::new(),
            task,
        }
    }
}

/// Writes each column's counts of unseen values, and their share.
fn with_shares<S: Serializer>(columns: &[Unseen], serializer: S) -> Result<S::Ok, S::Error> {
    #[derive(Serialize)]
    struct WithShare<'a> {
        #[serde(flatten)]
        counts: &'a Unseen,
        share: Option<f64>,
    }
    serializer.collect_seq(columns.iter().map(|counts| WithShare { counts, share: counts.share() }))
}

/// A kept value as a CSV file would hold it, or `None` if the value is missing.
fn value_text<'a>(value: &OwnedValue, buffer: &'a mut String) -> Option<&'a str> {
    buffer.clear();
    write!(buffer, "{}", value.get()).expect("writing to a String cannot fail");
    Some(buffer.trim_ascii()).filter(|text| !matches!(*text, "" | "NaN" | "nan" | "NAN"))
}
