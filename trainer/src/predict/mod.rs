//! Scores records with a saved model, a batch at a time and without parameter servers.
//!
//! Two threads read ahead: one splits the files into rows, and one turns rows into batches. The
//! caller's thread looks up the rows of the tables and runs the layers.

pub(crate) mod evaluation;
mod layer;
mod output;
#[cfg(feature = "parquet")]
mod parquet_output;
mod records;
mod scorer;
mod unseen;
mod writer;

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use self::layer::{VectorLayer, inputs_of};
pub use self::output::TableOptions;
pub use self::records::RecordScorer;
use self::scorer::BatchRows;
pub use self::scorer::Prediction;
pub(crate) use self::scorer::Scorer;
pub use self::unseen::Unseen;
use crate::data::{BatchStream, DataOptions, DataRequest, Files, OwnedValue, ScoringInput};
use crate::error::{Error, Result};
use crate::model::Loss;
use crate::weights::{SavedModel, ScoringModel};

/// A batch has as many records as give about this many values in all layers together.
const BATCH_VALUES: usize = 1 << 24;
const MAX_RECORDS: usize = 256;
/// With a table on disk, a larger batch has more neighbouring rows to read in one call.
const MAX_RECORDS_FROM_DISK: usize = 8192;

/// A saved model, checked and ready to score. Its large tables stay on disk.
pub struct Predictor {
    path: PathBuf,
    model: ScoringModel,
    /// The values of each dense parameter. The entry of a sparse parameter is empty.
    dense: Vec<Vec<f32>>,
}

/// What to score, and how.
#[derive(Clone, Debug)]
pub struct ScoringOptions {
    /// Files that are read as the training data was, and need no labels.
    pub data: Vec<PathBuf>,
    /// How the files are written. Only the encoding, header, delimiter and decimal mark are used.
    pub dialect: DataOptions,
    /// Columns to copy beside the scores, by name or by number from 1.
    pub keep: Vec<String>,
    /// A layer whose vectors are wanted instead of the scores. The files then need only the
    /// columns on which that layer depends.
    pub layer: Option<String>,
    /// Columns that may hold no value that training saw. `*` is a wildcard.
    pub allow_unseen: Vec<String>,
    /// The threads that compute the layers.
    pub threads: NonZeroUsize,
}

/// What is written for one record.
#[derive(Debug, PartialEq)]
pub enum RecordOutput<'a> {
    /// What the model says of the record.
    Prediction(Prediction<'a>),
    /// The output of [the chosen layer](ScoringOptions::layer).
    Vector(&'a [f32]),
}

/// Scores the records of some files in order, a batch at a time.
pub struct Predictions<'a> {
    predictor: &'a Predictor,
    input: Arc<ScoringInput>,
    keep: Vec<String>,
    layer: Option<VectorLayer>,
    stream: BatchStream,
    scorer: Scorer<'a>,
    /// The index in the current batch of the next record.
    next_row: usize,
    records: u64,
    has_ended: bool,
}

impl Predictor {
    /// Opens a `model.safetensors`, or the folder that holds one.
    pub fn open(path: &Path) -> Result<Self> {
        let model = SavedModel::open(path)?;
        let mut dense = Vec::new();
        for (table, parameter) in model.graph().parameters.iter().enumerate() {
            dense.push(if parameter.is_sparse() { Vec::new() } else { model.dense(table)? });
        }
        Ok(Self { path: model.path().to_owned(), dense, model: ScoringModel::Saved(model.into()) })
    }

    /// The label of each class. Empty if the model predicts a number, or was trained without
    /// labels.
    pub fn classes(&self) -> &[String] {
        &self.model.description().encoding.classes
    }

    /// Starts to score the data. Before any record is scored, this refuses data in which a column
    /// matches no trained key.
    pub fn score(&self, options: &ScoringOptions) -> Result<Predictions<'_>> {
        let (graph, encoding) = (self.model.graph(), &self.model.description().encoding);
        let find_layer = |name| VectorLayer::find(graph, name, &self.path);
        let layer = options.layer.as_deref().map(find_layer).transpose()?;
        let for_layer =
            layer.as_ref().map(|layer| encoding.reading_only(&inputs_of(graph, layer.node)));
        let encoding = for_layer.as_ref().unwrap_or(encoding);
        let (files, request) = self.files_and_request(&options.data, &options.dialect)?;
        let input = Arc::new(ScoringInput::new(files, encoding, &request, &options.keep));
        let batch_size = self.batch_size();
        self.check_keys_match(&input, batch_size, &options.allow_unseen)?;
        let mut scorer = Scorer::new(self, options.threads)?;
        scorer.leave_out_unread(encoding);
        Ok(Predictions {
            predictor: self,
            stream: BatchStream::open(&input, batch_size)?,
            input,
            keep: options.keep.clone(),
            layer,
            scorer,
            next_row: 0,
            records: 0,
            has_ended: false,
        })
    }

    /// Lists the files, and combines the model file's settings for reading them with `dialect`.
    fn files_and_request(
        &self,
        data: &[PathBuf],
        dialect: &DataOptions,
    ) -> Result<(Files, DataRequest)> {
        let spec = self.model.description().data_spec();
        let request = DataRequest { spec, options: dialect.clone(), ..DataRequest::default() };
        Ok((Files::open(data, None)?, request))
    }

    /// The number of records that are scored together.
    fn batch_size(&self) -> usize {
        let graph = self.model.graph();
        let values_per_record: usize = graph.nodes.iter().map(|node| node.form.width()).sum();
        // An in_batch model scores every pair of a batch, so its batches must stay small.
        let uses_large_batches = self.model.has_table_on_disk() && graph.loss != Loss::InBatch;
        (BATCH_VALUES / values_per_record)
            .clamp(1, if uses_large_batches { MAX_RECORDS_FROM_DISK } else { MAX_RECORDS })
    }

    /// Reads on until every column has shown a trained key, which is usually in the first batch.
    fn check_keys_match(
        &self,
        input: &Arc<ScoringInput>,
        batch_size: usize,
        allowed: &[String],
    ) -> Result<()> {
        let mut rows = BatchRows::new(&self.model);
        rows.unseen.leave_out_unread(input.encoding());
        if !rows.unseen.has_unmatched_column(allowed) {
            return Ok(());
        }
        let mut stream = BatchStream::open(input, batch_size)?;
        while rows.unseen.has_unmatched_column(allowed) {
            if !stream.advance()? {
                return rows
                    .unseen
                    .check(allowed)
                    .map_err(|problem| input.files.location().refuse(problem));
            }
            rows.look_up(&stream.chunk().batch)?;
        }
        Ok(())
    }
}

impl Predictions<'_> {
    /// Scores the next record, or returns `None` after the last.
    pub fn next_record(&mut self) -> Result<Option<RecordOutput<'_>>> {
        Ok(self.next_with_kept()?.map(|(output, _)| output))
    }

    /// How many records have been scored.
    pub fn records(&self) -> u64 {
        self.records
    }

    /// For each column that a hashed table reads, how many of its values so far training never saw.
    pub fn unseen(&self) -> Vec<Unseen> {
        self.scorer.unseen()
    }

    /// Like `next_record`, but also returns the record's values in the kept columns.
    fn next_with_kept(&mut self) -> Result<Option<(RecordOutput<'_>, &[OwnedValue])>> {
        if self.has_ended {
            return Ok(None);
        }
        let is_batch_used_up = self.next_row == self.stream.chunk().batch.rows();
        if is_batch_used_up && !self.score_batch()? {
            return Ok(None);
        }
        let (row, chunk) = (self.next_row, self.stream.chunk());
        self.next_row += 1;
        self.records += 1;
        let output = match self.layer {
            Some(VectorLayer { node, width, .. }) => {
                let vector = &self.scorer.node_output(node)[row * width..][..width];
                vector.iter().all(|value| value.is_finite()).then_some(RecordOutput::Vector(vector))
            }
            None => self.scorer.prediction(row).map(RecordOutput::Prediction),
        };
        let output = output.ok_or(Error::NonFiniteScore { record: self.records })?;
        Ok(Some((output, &chunk.kept[row * self.keep.len()..][..self.keep.len()])))
    }

    /// Reads and scores the next batch. Returns false if no record is left.
    fn score_batch(&mut self) -> Result<bool> {
        // Set first and cleared on success, so that the predictions end after an error.
        self.has_ended = true;
        if !self.stream.advance()? {
            return Ok(false);
        }
        self.scorer.score(&self.stream.chunk().batch)?;
        (self.next_row, self.has_ended) = (0, false);
        Ok(true)
    }
}
