//! Runs a saved model on one batch at a time, wherever the batches come from.

use std::num::NonZeroUsize;

use super::Predictor;
use super::unseen::{Unseen, UnseenCounter};
use crate::backend::Mode;
use crate::cpu::{Inputs, Network};
use crate::data::{Batch, Encoding};
use crate::error::Result;
use crate::model::{BatchKeys, Loss};
use crate::weights::{FoundRows, ScoringModel};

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

/// Scores batches with a saved model, and holds the outputs of the latest one.
pub(crate) struct Scorer<'a> {
    predictor: &'a Predictor,
    sparse_rows: BatchRows<'a>,
    network: Network<'a>,
    /// The network's outputs for the latest batch, row after row.
    outputs: Vec<f32>,
    /// The number of rows in the latest batch.
    rows: usize,
    /// The score or the class probabilities of the latest prediction.
    probabilities: Vec<f32>,
}

/// Looks up the rows of the sparse tables that one batch uses, and counts the keys that have none.
pub(super) struct BatchRows<'a> {
    model: &'a ScoringModel,
    /// The batch's keys for each of the graph's lookups.
    keys: Vec<BatchKeys>,
    /// For each sparse parameter, a row for each key of its lookup.
    found: Vec<FoundRows>,
    pub unseen: UnseenCounter,
}

impl<'a> Scorer<'a> {
    /// Makes a scorer whose layers are computed by `threads` threads, the caller's included.
    pub fn new(predictor: &'a Predictor, threads: NonZeroUsize) -> Result<Self> {
        Ok(Self {
            predictor,
            sparse_rows: BatchRows::new(&predictor.model),
            network: Network::new(predictor.model.graph(), threads)?,
            outputs: Vec::new(),
            rows: 0,
            probabilities: Vec::new(),
        })
    }

    /// Looks up the batch's rows and runs the layers. Returns the network's raw outputs, row after
    /// row, as the loss reads them.
    pub fn score(&mut self, batch: &Batch) -> Result<&[f32]> {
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
        self.rows = batch.rows();
        Ok(&self.outputs)
    }

    /// The prediction for a row of the latest batch, or `None` if the row's outputs are not finite.
    pub fn prediction(&mut self, row: usize) -> Option<Prediction<'_>> {
        let (loss, width) = (self.predictor.model.graph().loss, self.outputs.len() / self.rows);
        let mut outputs = &self.outputs[row * width..][..width];
        if loss == Loss::InBatch {
            // The row was scored against every row of the batch. Only its own pair is wanted.
            outputs = &outputs[row..=row];
        }
        if !outputs.iter().all(|output| output.is_finite()) {
            return None;
        }
        self.probabilities.clear();
        match loss {
            Loss::SquaredError | Loss::InBatch => self.probabilities.push(outputs[0]),
            _ => self
                .probabilities
                .extend(loss.probabilities(outputs).map(|probability| probability as f32)),
        }
        Some(match self.probabilities[..] {
            [score] | [_, score] => Prediction::Score(score),
            _ => Prediction::Class {
                best: loss.best_class(outputs),
                probabilities: &self.probabilities,
            },
        })
    }

    /// Counts no unseen values in the columns that `encoding` does not read.
    pub fn leave_out_unread(&mut self, encoding: &Encoding) {
        self.sparse_rows.unseen.leave_out_unread(encoding);
    }

    /// What a node of the graph gave for the latest batch, row after row.
    pub fn node_output(&self, node: usize) -> &[f32] {
        self.network.node_output(node)
    }

    /// For each column that a hashed table reads, how many of its values so far training never saw.
    pub fn unseen(&self) -> Vec<Unseen> {
        self.sparse_rows.unseen.report()
    }
}

impl<'a> BatchRows<'a> {
    pub fn new(model: &'a ScoringModel) -> Self {
        let graph = model.graph();
        Self {
            model,
            keys: vec![BatchKeys::default(); graph.lookups.len()],
            found: vec![FoundRows::default(); graph.parameters.len()],
            unseen: UnseenCounter::new(model),
        }
    }

    pub fn look_up(&mut self, batch: &Batch) -> Result<()> {
        let graph = self.model.graph();
        for (index, (lookup, keys)) in graph.lookups.iter().zip(&mut self.keys).enumerate() {
            lookup.gather(batch, keys);
            // Each key has a row of its own, so its slot is its index.
            keys.slots.extend(keys.slots.len() as u32..keys.keys.len() as u32);
            let mut tables =
                (0..graph.parameters.len()).filter(|&table| graph.lookup_of[table] == Some(index));
            self.model.tables().look_up(&mut tables, &keys.keys, &mut self.found)?;
        }
        self.unseen.add(graph, batch.rows(), &self.keys, &self.found);
        Ok(())
    }
}
