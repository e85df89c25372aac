//! Scores records that come one by one as JSON objects, for `serve`.

use std::num::NonZeroUsize;
use std::path::Path;
use std::sync::Arc;

use outrigger_pserver::LoadedCheckpoint;
use serde::Deserializer;

use super::{BATCH_VALUES, MAX_RECORDS, Prediction, Predictor, Scorer, Unseen};
use crate::data::{BadRecord, Batch, JsonReader};
use crate::error::{Location, Result};
use crate::weights::{JobModel, ScoringModel};

/// A batch is full with this many keys, so that long lists do not add up to much memory.
const FULL_BATCH_KEYS: usize = 1 << 16;

/// Collects records into a batch, and scores the batch on the caller's thread.
pub struct RecordScorer<'a> {
    reader: JsonReader<'a>,
    scorer: Scorer<'a>,
    batch: Batch,
    batch_size: usize,
}

impl Predictor {
    /// The model in a checkpoint of the job at `location`. It scores as an export of that step does.
    /// If `previous` is from the same run, the two share their description and graph.
    pub fn of_checkpoint(
        checkpoint: Arc<LoadedCheckpoint>,
        location: &Path,
        previous: Option<&Self>,
    ) -> Result<Self> {
        let previous = previous.and_then(|previous| match &previous.model {
            ScoringModel::Job(model) => Some(model),
            ScoringModel::Saved(_) => None,
        });
        let model = JobModel::new(checkpoint, location, previous)?;
        let tables = 0..model.graph.parameters.len();
        let dense = tables.map(|table| model.checkpoint.dense(table).to_vec()).collect();
        Ok(Self { path: location.to_owned(), model: ScoringModel::Job(model), dense })
    }

    /// The model's file, if scoring goes on reading rows from it.
    pub fn file_in_use(&self) -> Option<&Path> {
        self.model.has_table_on_disk().then_some(&self.path)
    }
}

impl<'a> RecordScorer<'a> {
    /// Refuses a model whose input cannot be written as JSON objects.
    pub fn new(predictor: &'a Predictor) -> Result<Self> {
        let model = &predictor.model;
        let spec = model.description().data_spec();
        let reader = JsonReader::new(&model.description().encoding, &spec).map_err(|reason| {
            Location::file(&predictor.path).refuse(format!(
                "this model cannot score JSON records, since {reason}; score files with outrigger \
                 predict"
            ))
        })?;
        let values: usize = model.graph().nodes.iter().map(|node| node.form.width()).sum();
        Ok(Self {
            reader,
            scorer: Scorer::new(predictor, NonZeroUsize::MIN)?,
            batch: Batch::default(),
            batch_size: (BATCH_VALUES / values).clamp(1, MAX_RECORDS),
        })
    }

    /// Adds a record to the batch. After an error, `record` may be only partly read.
    pub fn add<'de>(&mut self, record: impl Deserializer<'de>) -> Result<(), BadRecord> {
        self.reader.read(record, &mut self.batch)
    }

    /// Whether the batch should be scored before another record is added.
    pub fn is_full(&self) -> bool {
        self.batch.rows() >= self.batch_size || self.batch.keys.len() >= FULL_BATCH_KEYS
    }

    /// Drops the records that have not been scored.
    pub fn clear(&mut self) {
        self.batch.clear();
    }

    /// Scores the batch and empties it. Returns how many predictions there are.
    pub fn score(&mut self) -> Result<usize> {
        let rows = self.batch.rows();
        if rows > 0 {
            self.scorer.score(&self.batch)?;
            self.batch.clear();
        }
        Ok(rows)
    }

    /// The prediction for a record of the batch that was scored last, or `None` if the model's
    /// output for that record is not finite.
    pub fn prediction(&mut self, row: usize) -> Option<Prediction<'_>> {
        self.scorer.prediction(row)
    }

    /// For each column that a hashed table reads, how many of its values so far training never saw.
    pub fn unseen(&self) -> Vec<Unseen> {
        self.scorer.unseen()
    }
}
