//! Scores records with a saved model, a batch at a time and with no job.

use std::collections::HashMap;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use crate::backend::Mode;
use crate::cpu::{Inputs, Network};
use crate::data::{Batch, DataOptions, Request, Stream};
use crate::error::{Error, Result};
use crate::model::{BatchKeys, Loss};
use crate::weights::SavedModel;

/// A batch has as many records as give about this many values in all layers together.
const BATCH_VALUES: usize = 1 << 24;
const MOST_RECORDS: usize = 256;

/// A saved model, checked and ready to score. Its large tables stay on disk.
pub struct Predictor {
    model: SavedModel,
    /// Empty for a sparse parameter.
    dense: Vec<Vec<f32>>,
}

/// What a model says of one record.
#[derive(Debug, PartialEq)]
pub enum Prediction<'a> {
    /// The probability of the second of two classes, or that the first of a pair ranks higher; the
    /// number that a regression predicts; or the similarity of a record's two sides.
    Score(f32),
    /// From a model of more than two classes.
    Class {
        /// The most probable, as an index into [`Predictor::classes`].
        best: usize,
        /// Of each.
        probabilities: &'a [f32],
    },
}

/// The records of some files, scored in order.
pub struct Predictions<'a> {
    predictor: &'a Predictor,
    stream: Stream<'a>,
    network: Network<'a>,
    batch: Batch,
    batch_size: usize,
    keys: Vec<BatchKeys>,
    /// For each sparse parameter, the rows that the batch uses.
    rows: Vec<Vec<f32>>,
    outputs: Vec<f32>,
    probabilities: Vec<f32>,
    /// The next record of the batch, and of all.
    next: (usize, u64),
}

impl Predictor {
    /// Takes a `model.safetensors`, or its folder.
    pub fn open(path: &Path) -> Result<Self> {
        let model = SavedModel::open(path)?;
        let parameters = model.graph().parameters.iter().enumerate();
        let dense =
            parameters.map(
                |(table, parameter)| {
                    if parameter.is_sparse() { Ok(Vec::new()) } else { model.dense(table) }
                },
            );
        Ok(Self { dense: dense.collect::<Result<_>>()?, model })
    }

    /// The labels of the training data. None if they were numbers, or it had none.
    pub fn classes(&self) -> &[String] {
        &self.model.description().encoding.classes
    }

    /// The files are read as the training data was, and need no labels. Of `options`, only those
    /// count that say how a file is written.
    pub fn score(
        &self,
        data: &[PathBuf],
        options: &DataOptions,
        threads: NonZeroUsize,
    ) -> Result<Predictions<'_>> {
        let (graph, description) = (self.model.graph(), self.model.description());
        let request = Request {
            spec: description.data_spec(),
            options: options.clone(),
            ..Request::default()
        };
        let values: usize = graph.nodes.iter().map(|node| node.form.width()).sum();
        Ok(Predictions {
            predictor: self,
            stream: Stream::open(data, &description.encoding, &request)?,
            network: Network::new(graph, threads)?,
            batch: Batch::default(),
            batch_size: (BATCH_VALUES / values).clamp(1, MOST_RECORDS),
            keys: vec![BatchKeys::default(); graph.lookups.len()],
            rows: vec![Vec::new(); graph.parameters.len()],
            outputs: Vec::new(),
            probabilities: Vec::new(),
            next: (0, 1),
        })
    }
}

impl Predictions<'_> {
    /// `None` after the last record.
    pub fn next_record(&mut self) -> Result<Option<Prediction<'_>>> {
        if self.next.0 == self.batch.rows() && !self.score_batch()? {
            return Ok(None);
        }
        let (row, record) = self.next;
        self.next = (row + 1, record + 1);
        let (loss, width) =
            (self.predictor.model.graph().loss, self.outputs.len() / self.batch.rows());
        let outputs = match &self.outputs[row * width..][..width] {
            pairs if loss == Loss::InBatch => &pairs[row..=row],
            outputs => outputs,
        };
        if !outputs.iter().all(|output| output.is_finite()) {
            return Err(Error::NonFiniteScore { record });
        } else if matches!(loss, Loss::SquaredError | Loss::InBatch) {
            return Ok(Some(Prediction::Score(outputs[0])));
        }
        self.probabilities.clear();
        self.probabilities
            .extend(loss.probabilities(outputs).map(|probability| probability as f32));
        Ok(Some(match self.probabilities[..] {
            [positive] | [_, positive] => Prediction::Score(positive),
            _ => Prediction::Class {
                best: loss.best_class(outputs),
                probabilities: &self.probabilities,
            },
        }))
    }

    /// False if no record is left.
    fn score_batch(&mut self) -> Result<bool> {
        self.next.0 = 0;
        self.stream
            .fill(&mut self.batch, self.batch_size)
            .inspect_err(|_| self.batch = Batch::default())?;
        if self.batch.rows() == 0 {
            return Ok(false);
        }
        let Predictor { model, dense } = self.predictor;
        let graph = model.graph();
        let lookups = graph.lookups.iter().zip(&mut self.keys);
        let distinct: Vec<_> = lookups
            .map(|(lookup, keys)| {
                lookup.gather(&self.batch, keys);
                assign_slots(keys)
            })
            .collect();
        let mut parameters = Vec::new();
        for (table, rows) in self.rows.iter_mut().enumerate() {
            parameters.push(match graph.lookup_of[table] {
                Some(lookup) => {
                    model.rows(table, &distinct[lookup], rows).map(|()| rows.as_slice())?
                }
                None => dense[table].as_slice(),
            });
        }
        let inputs = Inputs {
            batch: &self.batch,
            parameters: &parameters,
            keys: &self.keys,
            mode: Mode::Testing,
        };
        self.network.forward(inputs)?.clone_into(&mut self.outputs);
        Ok(true)
    }
}

/// Gives the key of each slot.
fn assign_slots(keys: &mut BatchKeys) -> Vec<u64> {
    let (mut slots, mut distinct) = (HashMap::with_capacity(keys.keys.len()), Vec::new());
    keys.slots.clear();
    keys.slots.extend(keys.keys.iter().map(|&key| {
        *slots.entry(key).or_insert_with(|| {
            distinct.push(key);
            distinct.len() as u32 - 1
        })
    }));
    distinct
}
