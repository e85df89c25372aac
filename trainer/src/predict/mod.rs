//! Scores records with a saved model, a batch at a time and without parameter servers.
//!
//! Two threads read ahead: one splits the files into rows, and one turns rows into batches. The
//! caller's thread looks up the rows of the tables and runs the layers.

mod output;
#[cfg(feature = "parquet")]
mod parquet_output;
mod unseen;
mod writer;

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub use self::output::TableOptions;
pub use self::unseen::Unseen;
use self::unseen::UnseenCounter;
use crate::backend::Mode;
use crate::cpu::{Inputs, Network};
use crate::data::{Batch, BatchStream, DataOptions, DataRequest, Files, OwnedValue, ScoringInput};
use crate::error::{Error, Result};
use crate::model::{BatchKeys, Loss};
use crate::weights::{FoundRows, SavedModel};

/// A batch has as many records as give about this many values in all layers together.
const BATCH_VALUES: usize = 1 << 24;
const MAX_RECORDS: usize = 256;
/// With a table on disk, a larger batch has more neighbouring rows to read in one call.
const MAX_RECORDS_FROM_DISK: usize = 8192;

/// A saved model, checked and ready to score. Its large tables stay on disk.
pub struct Predictor {
    path: PathBuf,
    model: SavedModel,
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
    /// Columns that may hold no value that training saw. `*` is a wildcard.
    pub allow_unseen: Vec<String>,
    /// The threads that compute the layers.
    pub threads: NonZeroUsize,
}

/// What a model says of one record.
#[derive(Debug, PartialEq)]
pub enum Prediction<'a> {
    /// The probability of the second of two classes, or that the first of a pair ranks higher; the
    /// number that a regression predicts; or the similarity of a record's two sides.
    Score(f32),
    /// From a model of more than two classes.
    Class {
        /// The most probable class, as an index into [`Predictor::classes`].
        best: usize,
        /// The probability of each class.
        probabilities: &'a [f32],
    },
}

/// Scores the records of some files in order, a batch at a time.
pub struct Predictions<'a> {
    predictor: &'a Predictor,
    input: Arc<ScoringInput>,
    keep: Vec<String>,
    stream: BatchStream,
    sparse_rows: BatchRows<'a>,
    network: Network<'a>,
    /// The network's outputs for the current batch, row after row.
    outputs: Vec<f32>,
    /// The score or the class probabilities of the current record.
    probabilities: Vec<f32>,
    /// The index in the current batch of the next record.
    next_row: usize,
    records: u64,
    has_ended: bool,
}

/// Looks up the rows of the sparse tables that one batch uses, and counts the keys that have none.
struct BatchRows<'a> {
    model: &'a SavedModel,
    /// The batch's keys for each of the graph's lookups.
    keys: Vec<BatchKeys>,
    /// For each sparse parameter, a row for each key of its lookup.
    found: Vec<FoundRows>,
    unseen: UnseenCounter,
}

impl Predictor {
    /// Opens a `model.safetensors`, or the folder that holds one.
    pub fn open(path: &Path) -> Result<Self> {
        let model = SavedModel::open(path)?;
        let mut dense = Vec::new();
        for (table, parameter) in model.graph().parameters.iter().enumerate() {
            dense.push(if parameter.is_sparse() { Vec::new() } else { model.dense(table)? });
        }
        Ok(Self { path: model.path().to_owned(), dense, model })
    }

    /// The label of each class. Empty if the model predicts a number, or was trained without
    /// labels.
    pub fn classes(&self) -> &[String] {
        &self.model.description().encoding.classes
    }

    /// Starts to score the data. Before any record is scored, this refuses data in which a column
    /// matches no trained key.
    pub fn score(&self, options: &ScoringOptions) -> Result<Predictions<'_>> {
        let (graph, description) = (self.model.graph(), self.model.description());
        let request = DataRequest {
            spec: description.data_spec(),
            options: options.dialect.clone(),
            ..DataRequest::default()
        };
        let files = Files::open(&options.data, None)?;
        let input =
            Arc::new(ScoringInput::new(files, &description.encoding, &request, &options.keep));
        let values_per_record: usize = graph.nodes.iter().map(|node| node.form.width()).sum();
        // An in_batch model scores every pair of a batch, so its batches must stay small.
        let uses_large_batches = self.model.has_table_on_disk() && graph.loss != Loss::InBatch;
        let batch_size = (BATCH_VALUES / values_per_record)
            .clamp(1, if uses_large_batches { MAX_RECORDS_FROM_DISK } else { MAX_RECORDS });
        self.check_keys_match(&input, batch_size, &options.allow_unseen)?;
        Ok(Predictions {
            predictor: self,
            stream: BatchStream::open(&input, batch_size)?,
            input,
            keep: options.keep.clone(),
            sparse_rows: BatchRows::new(&self.model),
            network: Network::new(graph, options.threads)?,
            outputs: Vec::new(),
            probabilities: Vec::new(),
            next_row: 0,
            records: 0,
            has_ended: false,
        })
    }

    /// Reads on until every column has shown a trained key, which is usually in the first batch.
    fn check_keys_match(
        &self,
        input: &Arc<ScoringInput>,
        batch_size: usize,
        allowed: &[String],
    ) -> Result<()> {
        let mut rows = BatchRows::new(&self.model);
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

impl<'a> BatchRows<'a> {
    fn new(model: &'a SavedModel) -> Self {
        let graph = model.graph();
        Self {
            model,
            keys: vec![BatchKeys::default(); graph.lookups.len()],
            found: vec![FoundRows::default(); graph.parameters.len()],
            unseen: UnseenCounter::new(model),
        }
    }

    fn look_up(&mut self, batch: &Batch) -> Result<()> {
        let graph = self.model.graph();
        for (index, (lookup, keys)) in graph.lookups.iter().zip(&mut self.keys).enumerate() {
            lookup.gather(batch, keys);
            // Each key has a row of its own, so its slot is its index.
            keys.slots.extend(keys.slots.len() as u32..keys.keys.len() as u32);
            let tables =
                (0..graph.parameters.len()).filter(|&table| graph.lookup_of[table] == Some(index));
            self.model.tables().look_up(tables, &keys.keys, &mut self.found)?;
        }
        self.unseen.add(graph, batch.rows(), &self.keys, &self.found);
        Ok(())
    }
}

impl Predictions<'_> {
    /// Scores the next record, or returns `None` after the last.
    pub fn next_record(&mut self) -> Result<Option<Prediction<'_>>> {
        Ok(self.next_with_kept()?.map(|(prediction, _)| prediction))
    }

    /// How many records have been scored.
    pub fn records(&self) -> u64 {
        self.records
    }

    /// For each column that a hashed table reads, how many of its values so far training never saw.
    pub fn unseen(&self) -> Vec<Unseen> {
        self.sparse_rows.unseen.report()
    }

    /// Like `next_record`, but also returns the record's values in the kept columns.
    fn next_with_kept(&mut self) -> Result<Option<(Prediction<'_>, &[OwnedValue])>> {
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
        let (loss, width) =
            (self.predictor.model.graph().loss, self.outputs.len() / chunk.batch.rows());
        let mut outputs = &self.outputs[row * width..][..width];
        if loss == Loss::InBatch {
            // The row was scored against every row of the batch. Only its own pair is wanted.
            outputs = &outputs[row..=row];
        }
        if !outputs.iter().all(|output| output.is_finite()) {
            return Err(Error::NonFiniteScore { record: self.records });
        }
        self.probabilities.clear();
        match loss {
            Loss::SquaredError | Loss::InBatch => self.probabilities.push(outputs[0]),
            _ => self
                .probabilities
                .extend(loss.probabilities(outputs).map(|probability| probability as f32)),
        }
        let prediction = match self.probabilities[..] {
            [score] | [_, score] => Prediction::Score(score),
            _ => Prediction::Class {
                best: loss.best_class(outputs),
                probabilities: &self.probabilities,
            },
        };
        Ok(Some((prediction, &chunk.kept[row * self.keep.len()..][..self.keep.len()])))
    }

    /// Reads and scores the next batch. Returns false if no record is left.
    fn score_batch(&mut self) -> Result<bool> {
        // Set first and cleared on success, so that the predictions end after an error.
        self.has_ended = true;
        if !self.stream.advance()? {
            return Ok(false);
        }
        let batch = &self.stream.chunk().batch;
        self.sparse_rows.look_up(batch)?;
        let graph = self.predictor.model.graph();
        let parameter = |table: usize| match graph.lookup_of[table] {
            Some(_) => self.sparse_rows.found[table].values.as_slice(),
            None => self.predictor.dense[table].as_slice(),
        };
        let parameters: Vec<&[f32]> = (0..graph.parameters.len()).map(parameter).collect();
        let inputs = Inputs {
            batch,
            parameters: &parameters,
            keys: &self.sparse_rows.keys,
            mode: Mode::Testing,
        };
        self.network.forward(inputs)?.clone_into(&mut self.outputs);
        (self.next_row, self.has_ended) = (0, false);
        Ok(true)
    }
}
