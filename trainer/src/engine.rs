//! Runs the model on one batch, with the weights that the shards hold.

use std::mem;
use std::time::{Duration, Instant};

use outrigger_pserver::{Buf, BufMut, Client, Gradient, Keys, Shape, Want};

use crate::backend::{Backend, BackendInputs, Mode};
use crate::batch_source::PreparedBatch;
use crate::cpu::{self, dot};
use crate::cuda;
use crate::error::Result;
use crate::model::{BatchKeys, Graph};
use crate::options::Options;

/// A gradient of at least this many bytes is pushed as soon as it is complete, in a message of its
/// own to each shard.
const MIN_EARLY_PUSH_BYTES: usize = 256 << 10;

/// Pulls the weights that a batch needs, and runs the model on a back end.
pub(crate) struct Engine<'a> {
    pub graph: &'a Graph,
    backend: Box<dyn Backend + 'a>,
}

/// The loss and the gradients that this rank computed for one step.
pub(crate) struct StepOutput {
    /// The step, from 1.
    pub step: u64,
    /// The sum of the samples' losses.
    pub loss: f64,
    /// The gradients that were not pushed early.
    pub gradients: Vec<Gradient>,
    /// The time spent waiting for the weights.
    pub pull_time: Duration,
    /// The time spent pushing gradients early.
    pub push_time: Duration,
}

impl<'a> Engine<'a> {
    pub fn new(graph: &'a Graph, options: &Options) -> Result<Self> {
        let backend: Box<dyn Backend> = match &options.gpus {
            Some(gpus) => Box::new(cuda::Network::new(graph, gpus)?),
            None => Box::new(cpu::Network::new(graph, options.threads)?),
        };
        Ok(Self { graph, backend })
    }

    /// Computes the gradients of the batch's summed loss. If the norm of the mean gradient is over
    /// `clip_norm`, all gradients are scaled down to that norm. Clipping needs every gradient, so
    /// with a `clip_norm` none is pushed early.
    pub fn differentiate(
        &mut self,
        client: &mut Client,
        prepared: &mut PreparedBatch,
        seed: u64,
        clip_norm: Option<f32>,
    ) -> Result<StepOutput> {
        let start = Instant::now();
        let routed = route(client, &mut prepared.keys)?;
        let keys_of = |table: usize| self.graph.lookup_of[table].map(|lookup| &routed[lookup]);
        let tables = 0..self.graph.parameters.len();
        // The gradients are written straight into pooled buffers, which the client sends and keeps
        // for replay. Sparse gradients are zeroed now, while the shards are busy with the last
        // push.
        let buffers = tables.clone().map(|table| {
            let bytes = self.graph.parameters[table].len() * size_of::<f32>();
            match keys_of(table) {
                Some(keys) => client.pool().take_zeroed(keys.len() * bytes),
                None => client.pool().take(bytes),
            }
        });
        let mut buffers =
            buffers.collect::<Result<Vec<_>, _>>().map_err(outrigger_pserver::Error::from)?;

        let want =
            |table| keys_of(table).map_or(Want::Dense(table), |keys| Want::Rows(table, keys));
        let pulled = client.pull(&tables.clone().map(want).collect::<Vec<_>>())?;
        let (step, pull_time) = (pulled.updates + 1, start.elapsed());
        let inputs = BackendInputs {
            batch: &prepared.batch,
            weights: &pulled.values,
            keys: &prepared.keys,
            mode: Mode::Training { seed, rank: client.rank(), step },
        };
        let to_gradient = |table, buffer: BufMut| match keys_of(table) {
            Some(keys) => Gradient::Rows(table, keys.clone(), buffer.freeze()),
            None => Gradient::Dense(table, buffer.freeze()),
        };
        let (mut pushed_early, mut push_time) = (Vec::new(), Duration::ZERO);
        let loss = self.backend.gradients(inputs, &mut buffers, &mut |table, buffer| {
            if clip_norm.is_none() && buffer.len() >= MIN_EARLY_PUSH_BYTES {
                let start = Instant::now();
                client.push_part(vec![to_gradient(table, mem::take(buffer))])?;
                pushed_early.push(table);
                push_time += start.elapsed();
            }
            Ok(())
        })?;
        if let Some(limit) = clip_norm {
            clip(&mut buffers, keys_of, f64::from(limit) * prepared.batch.rows() as f64);
        }

        let remaining = tables.zip(buffers).filter(|(table, _)| !pushed_early.contains(table));
        let gradients = remaining.map(|(table, buffer)| to_gradient(table, buffer)).collect();
        Ok(StepOutput { step, loss, gradients, pull_time, push_time })
    }

    /// Returns the model's outputs for the batch. `weights` starts empty, and caches the dense
    /// parameters for further batches of the same step. Pulling changes nothing in the shards.
    pub fn score(
        &mut self,
        client: &mut Client,
        prepared: &mut PreparedBatch,
        weights: &mut Vec<Buf>,
    ) -> Result<&[f32]> {
        let routed = route(client, &mut prepared.keys)?;
        let want = |table: usize| match (
            self.graph.lookup_of[table],
            self.graph.parameters[table].table.shape,
        ) {
            (None, _) => weights.is_empty().then_some(Want::Dense(table)),
            // Test as the saved model would score: a hashed table is saved without rows for keys
            // that training never saw. A table of a declared size is saved with all its rows.
            (Some(lookup), Shape::Sparse { rows: None, .. }) => {
                Some(Want::StoredRows(table, &routed[lookup]))
            }
            (Some(lookup), _) => Some(Want::Rows(table, &routed[lookup])),
        };
        let (tables, wants): (Vec<_>, Vec<_>) = (0..self.graph.parameters.len())
            .filter_map(|table| Some((table, want(table)?)))
            .unzip();
        weights.resize(self.graph.parameters.len(), Buf::default());
        if !wants.is_empty() {
            for (table, values) in tables.into_iter().zip(client.pull(&wants)?.values) {
                weights[table] = values;
            }
        }
        let PreparedBatch { batch, keys, .. } = prepared;
        self.backend.outputs(BackendInputs { batch, weights, keys, mode: Mode::Testing })
    }
}

/// Assigns the keys of each lookup to shards, and fills in their slots.
fn route(client: &Client, lookups: &mut [BatchKeys]) -> Result<Vec<Keys>> {
    let mut all_routed = Vec::with_capacity(lookups.len());
    for keys in lookups {
        let routed = client.route(&keys.keys)?;
        keys.slots.clear();
        keys.slots.extend_from_slice(routed.slots());
        all_routed.push(routed);
    }
    Ok(all_routed)
}

/// Scales all gradients down so that their joint L2 norm is at most `limit`.
fn clip<'k>(gradients: &mut [BufMut], keys_of: impl Fn(usize) -> Option<&'k Keys>, limit: f64) {
    let squares = gradients.iter_mut().enumerate().map(|(table, gradient)| {
        let values = &*gradient.as_mut_slice::<f32>();
        let Some(keys) = keys_of(table) else { return dot(values, values) };
        // Sum in the order of the batch, since the order of the rows depends on the sharding.
        let (width, mut is_counted) = (values.len() / keys.len().max(1), vec![false; keys.len()]);
        let slots = keys.slots().iter().map(|&slot| slot as usize);
        let rows = slots.filter(|&slot| !mem::replace(&mut is_counted[slot], true));
        rows.map(|slot| &values[slot * width..][..width]).map(|row| dot(row, row)).sum()
    });
    let norm = squares.sum::<f64>().sqrt();
    if norm > limit {
        let factor = (limit / norm) as f32;
        for gradient in gradients {
            gradient.as_mut_slice::<f32>().iter_mut().for_each(|value| *value *= factor);
        }
    }
}
