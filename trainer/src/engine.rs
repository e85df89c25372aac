//! Runs the model on batches, with the weights that the shards hold.

use std::mem;
use std::time::{Duration, Instant};

use outrigger_pserver::{Buf, BufMut, Client, Gradient, Keys, PendingPull, Pulled, Shape, Want};

use crate::backend::{Backend, BackendInputs, Mode};
use crate::batch_source::{Batches, PreparedBatch};
use crate::cpu::{self, dot};
use crate::cuda;
use crate::error::Result;
use crate::model::Graph;
use crate::options::Options;
use crate::platform::Platform;

/// A gradient of at least this many bytes is pushed as soon as it is complete, in a message of its
/// own to each shard.
const MIN_EARLY_PUSH_BYTES: usize = 256 << 10;

/// Pulls the weights that a batch needs, and runs the model on a back end.
pub(crate) struct Engine<'a> {
    pub graph: &'a Graph,
    pub platform: Platform,
    backend: Box<dyn Backend + 'a>,
}

/// A batch on its way to the model: its keys are routed, and its weights may be in flight.
#[derive(Default)]
pub(crate) struct RoutedBatch {
    pub prepared: PreparedBatch,
    /// The distinct keys of each of the graph's lookups.
    routed: Vec<Keys>,
    /// The pull that scoring the batch needs, with the tables that it names, once it has been started.
    pull: Option<(PendingPull, Vec<usize>)>,
}

impl RoutedBatch {
    /// Replaces this batch with the next one, and assigns the keys of each lookup to shards.
    pub fn take_next(&mut self, batches: &mut dyn Batches, client: &Client) -> Result<()> {
        batches.next_batch(&mut self.prepared)?;
        self.pull = None;
        self.routed.clear();
        for keys in &mut self.prepared.keys {
            let routed = client.route(&keys.keys)?;
            keys.slots.clear();
            keys.slots.extend_from_slice(routed.slots());
            self.routed.push(routed);
        }
        Ok(())
    }

    pub fn rows(&self) -> usize {
        self.prepared.batch.rows()
    }

    /// The keys that the batch looks up in a table, or `None` if the table is dense.
    fn keys_of(&self, graph: &Graph, table: usize) -> Option<&Keys> {
        graph.lookup_of[table].map(|lookup| &self.routed[lookup])
    }
}

/// The batches of a worker's ranks for one step, which share one pull.
pub(crate) struct StepBatches {
    pub batches: Vec<RoutedBatch>,
    /// For each lookup, the keys of all batches' rows together. It is empty if there is only one batch.
    merged: Vec<Keys>,
    pull: Option<PendingPull>,
    /// The result of `pull`, once it has been waited for.
    pulled: Option<Pulled>,
}

impl StepBatches {
    pub fn new(ranks: usize) -> Self {
        let batches = (0..ranks).map(|_| RoutedBatch::default()).collect();
        Self { batches, merged: Vec::new(), pull: None, pulled: None }
    }

    /// Replaces these batches with the next round.
    pub fn take_next(&mut self, batches: &mut dyn Batches, client: &Client) -> Result<()> {
        (self.pull, self.pulled) = (None, None);
        self.merged.clear();
        self.batches.iter_mut().try_for_each(|batch| batch.take_next(batches, client))?;
        if let [first, _, ..] = &self.batches[..] {
            for lookup in 0..first.routed.len() {
                let keys = Vec::from_iter(
                    self.batches.iter().map(|batch| batch.routed[lookup].distinct()),
                );
                self.merged.push(client.route(&keys.concat())?);
            }
        }
        Ok(())
    }

    pub fn rows(&self) -> usize {
        self.batches.iter().map(RoutedBatch::rows).sum()
    }

    pub fn is_pulling(&self) -> bool {
        self.pull.is_some()
    }

    /// The keys that are pulled from a table, or `None` if the table is dense.
    fn keys_of(&self, graph: &Graph, table: usize) -> Option<&Keys> {
        let lookup = graph.lookup_of[table]?;
        Some(self.merged.get(lookup).unwrap_or(&self.batches[0].routed[lookup]))
    }

    /// Waits for the pull, and returns the job's count of updates and the weights of one batch.
    fn weights_of(
        &mut self,
        index: usize,
        graph: &Graph,
        client: &mut Client,
    ) -> Result<(u64, Vec<Buf>)> {
        let pull = self.pull.as_ref().expect("the step's pull has been started");
        let mut pulled = match self.pulled.take() {
            Some(pulled) => pulled,
            None => client.wait(pull)?,
        };
        if self.batches.len() == 1 {
            return Ok((pulled.updates, mem::take(&mut pulled.values)));
        }
        let pulled = self.pulled.insert(pulled);
        let mut weights = pulled.values.clone();
        for (table, values) in weights.iter_mut().enumerate() {
            let Some(lookup) = graph.lookup_of[table] else { continue };
            let rows_of = |batch: &RoutedBatch| batch.routed[lookup].len();
            let first = self.batches[..index].iter().map(rows_of).sum();
            let slots = &self.merged[lookup].slots()[first..][..rows_of(&self.batches[index])];
            *values = gather_rows(values.as_slice(), graph.parameters[table].len(), slots, client)?;
        }
        Ok((pulled.updates, weights))
    }
}

/// Copies the rows with the numbers in `slots` into a new buffer.
fn gather_rows(rows: &[f32], width: usize, slots: &[u32], client: &Client) -> Result<Buf> {
    let bytes = slots.len() * width * size_of::<f32>();
    let mut buffer = client.pool().take(bytes).map_err(outrigger_pserver::Error::from)?;
    let targets = buffer.as_mut_slice::<f32>();
    if width == 1 {
        // A call to `memcpy` would take several times as long as the copy.
        targets.iter_mut().zip(slots).for_each(|(target, &slot)| *target = rows[slot as usize]);
    } else {
        for (target, &slot) in targets.chunks_exact_mut(width).zip(slots) {
            target.copy_from_slice(&rows[slot as usize * width..][..width]);
        }
    }
    Ok(buffer.freeze())
}

/// The loss and the gradients that one rank computed for one step.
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
        let (platform, backend): (_, Box<dyn Backend>) = match &options.gpus {
            Some(gpus) => {
                let network = cuda::Network::new(graph, gpus)?;
                (network.platform.clone(), Box::new(network))
            }
            None => (Platform::default(), Box::new(cpu::Network::new(graph, options.threads)?)),
        };
        Ok(Self { graph, platform, backend })
    }

    /// Starts to pull the batches' weights for the present step or, with `is_ahead`, for the next.
    pub fn start_training_pull(
        &self,
        client: &mut Client,
        batches: &mut StepBatches,
        is_ahead: bool,
    ) -> Result<()> {
        let want = |table: usize| match batches.keys_of(self.graph, table) {
            Some(keys) => Want::Rows(table, keys),
            None => Want::Dense(table),
        };
        let wants: Vec<_> = (0..self.graph.parameters.len()).map(want).collect();
        let pull =
            if is_ahead { client.start_pull_ahead(&wants)? } else { client.start_pull(&wants)? };
        batches.pull = Some(pull);
        Ok(())
    }

    /// Computes the gradients of one batch's summed loss, once the pull has been answered. If the
    /// norm of the mean gradient is over `clip_norm`, all gradients are scaled down to that norm.
    /// Clipping needs every gradient, so with a `clip_norm` none is pushed early.
    pub fn differentiate(
        &mut self,
        client: &mut Client,
        batches: &mut StepBatches,
        index: usize,
        seed: u64,
        clip_norm: Option<f32>,
    ) -> Result<StepOutput> {
        let (start, graph) = (Instant::now(), self.graph);
        let tables = 0..self.graph.parameters.len();
        // The gradients are written straight into pooled buffers, which the client sends and keeps
        // for replay. Sparse gradients are zeroed now, while the shards are busy with the last
        // push.
        let buffers = tables.clone().map(|table| {
            let bytes = self.graph.parameters[table].len() * size_of::<f32>();
            match batches.batches[index].keys_of(graph, table) {
                Some(keys) => client.pool().take_zeroed(keys.len() * bytes),
                None => client.pool().take(bytes),
            }
        });
        let mut buffers =
            buffers.collect::<Result<Vec<_>, _>>().map_err(outrigger_pserver::Error::from)?;

        let (updates, weights) = batches.weights_of(index, graph, client)?;
        let (step, pull_time) = (updates + 1, start.elapsed());
        let (batch, prepared) = (&batches.batches[index], &batches.batches[index].prepared);
        let keys_of = |table: usize| batch.keys_of(graph, table);
        let inputs = BackendInputs {
            batch: &prepared.batch,
            pooled_numbers: &prepared.pooled_numbers,
            weights: &weights,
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

    /// Starts to pull what [`score`](Self::score) needs for a batch. Only the first batch of a test
    /// needs the dense parameters.
    pub fn start_scoring_pull(
        &self,
        client: &mut Client,
        batch: &mut RoutedBatch,
        is_first: bool,
    ) -> Result<()> {
        let shape_of = |table: usize| self.graph.parameters[table].table.shape;
        let want = |table: usize| match (batch.keys_of(self.graph, table), shape_of(table)) {
            (None, _) => is_first.then_some(Want::Dense(table)),
            // Test as the saved model would score: a hashed table is saved without rows for keys
            // that training never saw. A table of a declared size is saved with all its rows.
            (Some(keys), Shape::Sparse { rows: None, .. }) => Some(Want::StoredRows(table, keys)),
            (Some(keys), _) => Some(Want::Rows(table, keys)),
        };
        let (tables, wants): (Vec<_>, Vec<_>) = (0..self.graph.parameters.len())
            .filter_map(|table| Some((table, want(table)?)))
            .unzip();
        if !wants.is_empty() {
            batch.pull = Some((client.start_pull(&wants)?, tables));
        }
        Ok(())
    }

    /// Returns the model's outputs for the batch. `weights` starts empty, and keeps the dense
    /// parameters for the further batches of a test.
    pub fn score(
        &mut self,
        client: &mut Client,
        batch: &RoutedBatch,
        weights: &mut Vec<Buf>,
    ) -> Result<&[f32]> {
        weights.resize(self.graph.parameters.len(), Buf::default());
        if let Some((pull, tables)) = &batch.pull {
            for (&table, values) in tables.iter().zip(client.wait(pull)?.values) {
                weights[table] = values;
            }
        }
        let PreparedBatch { batch, pooled_numbers, keys, .. } = &batch.prepared;
        self.backend.outputs(BackendInputs {
            batch,
            pooled_numbers,
            weights,
            keys,
            mode: Mode::Testing,
        })
    }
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
