//! Runs the model on one batch, with the weights that the shards hold.

use std::mem;
use std::time::{Duration, Instant};

use outrigger_pserver::{Buf, BufMut, Client, Gradient, Keys, Shape, Want};

use crate::backend::{Backend, Mode, Work};
use crate::cpu::{self, dot};
use crate::cuda;
use crate::data::Batch;
use crate::error::Result;
use crate::model::{BatchKeys, Graph};
use crate::options::Options;

/// A gradient of so many bytes is worth a message of its own to each shard.
const WORTH_SENDING_AHEAD: usize = 256 << 10;

pub(crate) struct Engine<'a> {
    pub graph: &'a Graph,
    pub batch: Batch,
    backend: Box<dyn Backend + 'a>,
    /// One for each of the graph's lookups.
    keys: Vec<BatchKeys>,
}

/// What this rank has to say about a step.
pub(crate) struct Lesson {
    /// The step, from 1.
    pub step: u64,
    pub loss: f64,
    /// Those that have not been sent ahead.
    pub gradients: Vec<Gradient>,
    /// The time that went into waiting for the weights, and into sending ahead.
    pub pulling: Duration,
    pub pushing: Duration,
}

impl<'a> Engine<'a> {
    pub fn new(graph: &'a Graph, options: &Options) -> Result<Self> {
        let backend: Box<dyn Backend> = match &options.gpus {
            Some(gpus) => Box::new(cuda::Network::new(graph, gpus)?),
            None => Box::new(cpu::Network::new(graph, options.threads)?),
        };
        let keys = vec![BatchKeys::default(); graph.lookups.len()];
        Ok(Self { graph, batch: Batch::default(), backend, keys })
    }

    /// The gradients of the batch's summed loss. If their mean's norm is over `clip_norm`, they are
    /// scaled down to it, and so none can be sent ahead.
    pub fn differentiate(
        &mut self,
        client: &mut Client,
        seed: u64,
        clip_norm: Option<f32>,
    ) -> Result<Lesson> {
        let start = Instant::now();
        let routed = self.route(client)?;
        let keys_of = |table: usize| self.graph.lookup_of[table].map(|lookup| &routed[lookup]);
        let tables = 0..self.graph.parameters.len();
        // The gradients are written where the client sends them from, and keeps them for replay.
        // Sparse ones are cleared now, while the shards are busy with the last push.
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
        let (step, pulling) = (pulled.updates + 1, start.elapsed());
        let work = Work {
            batch: &self.batch,
            weights: &pulled.values,
            keys: &self.keys,
            mode: Mode::Training { seed, rank: client.rank(), step },
        };
        let gradient = |table, buffer: BufMut| match keys_of(table) {
            Some(keys) => Gradient::Rows(table, keys.clone(), buffer.freeze()),
            None => Gradient::Dense(table, buffer.freeze()),
        };
        let (mut sent, mut pushing) = (Vec::new(), Duration::ZERO);
        let loss = self.backend.gradients(work, &mut buffers, &mut |table, buffer| {
            if clip_norm.is_none() && buffer.len() >= WORTH_SENDING_AHEAD {
                let start = Instant::now();
                client.push_part(vec![gradient(table, mem::take(buffer))])?;
                sent.push(table);
                pushing += start.elapsed();
            }
            Ok(())
        })?;
        if let Some(limit) = clip_norm {
            clip(&mut buffers, keys_of, f64::from(limit) * self.batch.rows() as f64);
        }

        let left = tables.zip(buffers).filter(|(table, _)| !sent.contains(table));
        let gradients = left.map(|(table, buffer)| gradient(table, buffer)).collect();
        Ok(Lesson { step, loss, gradients, pulling, pushing })
    }

    /// The model's outputs for the batch. `weights` is empty at first, and keeps the dense
    /// parameters for further batches of the same step. Pulling changes nothing in the shards.
    pub fn score(
        &mut self,
        client: &mut Client,
        weights: &mut Vec<Buf>,
    ) -> Result<(&[f32], &Batch)> {
        let routed = self.route(client)?;
        let want = |table: usize| match (
            self.graph.lookup_of[table],
            self.graph.parameters[table].table.shape,
        ) {
            (None, _) => weights.is_empty().then_some(Want::Dense(table)),
            // A saved model has no row for a key that training never saw, unless it has them all.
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
        let work = Work { batch: &self.batch, weights, keys: &self.keys, mode: Mode::Testing };
        Ok((self.backend.outputs(work)?, &self.batch))
    }

    fn route(&mut self, client: &Client) -> Result<Vec<Keys>> {
        let lookups = self.graph.lookups.iter().zip(&mut self.keys);
        let routed = lookups.map(|(lookup, keys)| {
            lookup.gather(&self.batch, keys);
            let routed = client.route(&keys.keys)?;
            keys.slots.clear();
            keys.slots.extend_from_slice(routed.slots());
            Ok(routed)
        });
        routed.collect()
    }
}

fn clip<'k>(gradients: &mut [BufMut], keys_of: impl Fn(usize) -> Option<&'k Keys>, limit: f64) {
    let squares = gradients.iter_mut().enumerate().map(|(table, gradient)| {
        let values = &*gradient.as_mut_slice::<f32>();
        let Some(keys) = keys_of(table) else { return dot(values, values) };
        // In the order of the batch, since that of the rows depends on the sharding.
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
