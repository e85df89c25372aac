//! The training loop: pull, differentiate, push.
//!
//! What a rank pushes depends only on the weights and on its [`State`], which the shards keep with
//! each checkpoint. So a rank that is restarted pushes again exactly what it pushed before.

use outrigger_pserver::{Client, Gradient, Keys, Pulled, Want};
use serde::{Deserialize, Serialize};

use crate::cpu::{Inputs, Network};
use crate::data::{Batch, Position, Sampler};
use crate::error::{Error, Result};
use crate::folder::to_json;
use crate::model::Graph;
use crate::settings::Settings;

/// A step that this rank has just pushed.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Progress {
    /// The pass, from 1.
    pub pass: u64,
    /// The step, from 1 and across passes. After a restart it goes back to a checkpoint.
    pub step: u64,
    /// This rank's samples in the step.
    pub samples: u64,
    /// The sum of their losses.
    pub loss: f64,
}

/// Where a rank stands before a step.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct State {
    position: Position,
    /// Whether the rank had no sample for the previous step.
    was_idle: bool,
}

impl State {
    pub fn decode(bytes: &[u8]) -> Result<Self> {
        match bytes {
            [] => Ok(Self::default()),
            _ => serde_json::from_slice(bytes)
                .map_err(|_| Error::Foreign { what: "trainer's state" }),
        }
    }

    pub fn encode(&self) -> Vec<u8> {
        to_json(self).into_bytes()
    }
}

pub(crate) struct Steps<'a> {
    graph: &'a Graph,
    settings: &'a Settings,
    sampler: Sampler<'a>,
    network: Network<'a>,
    batch: Batch,
}

impl<'a> Steps<'a> {
    pub fn new(graph: &'a Graph, settings: &'a Settings, sampler: Sampler<'a>) -> Self {
        Self { graph, settings, sampler, network: Network::new(graph), batch: Batch::default() }
    }

    /// Trains from `state` to the end of the last pass.
    pub fn run(
        &mut self,
        client: &mut Client,
        state: &mut State,
        observe: &mut dyn FnMut(Progress),
    ) -> Result<()> {
        while state.position.pass < self.settings.passes {
            self.sampler.fill(&mut self.batch, self.settings.batch_size, &mut state.position)?;
            if self.batch.rows() > 0 {
                observe(self.learn(client, state)?);
            } else {
                wait_for_others(client, state)?;
            }
        }
        Ok(())
    }

    fn learn(&mut self, client: &mut Client, state: &State) -> Result<Progress> {
        let keys = client.route(&self.batch.keys)?;
        // The gradients are written where the client sends them from, and keeps them for replay.
        // They are cleared now, while the shards are busy with the last push.
        let buffers = self.graph.parameters.iter().map(|parameter| {
            let rows = if parameter.is_sparse() { keys.len() } else { 1 };
            client.pool().take_zeroed(rows * parameter.len() * size_of::<f32>())
        });
        let mut buffers =
            buffers.collect::<Result<Vec<_>, _>>().map_err(outrigger_pserver::Error::from)?;

        let pulled = pull(client, self.graph, &keys, 0..self.graph.parameters.len())?;
        let parameters: Vec<&[f32]> =
            pulled.values.iter().map(|values| values.as_slice()).collect();
        let mut gradients: Vec<&mut [f32]> =
            buffers.iter_mut().map(|buffer| buffer.as_mut_slice()).collect();
        let inputs = Inputs { batch: &self.batch, parameters: &parameters, slots: keys.slots() };
        let loss = self.network.differentiate(inputs, &mut gradients);

        let gradients = buffers.into_iter().enumerate().map(|(table, buffer)| {
            match self.graph.parameters[table].is_sparse() {
                true => Gradient::Rows(table, keys.clone(), buffer.freeze()),
                false => Gradient::Dense(table, buffer.freeze()),
            }
        });
        let samples = self.batch.rows() as u64;
        client.push(gradients.collect(), samples, || state.encode())?;
        Ok(Progress { pass: state.position.pass + 1, step: pulled.updates + 1, samples, loss })
    }
}

/// Takes a step with no samples, or begins the next pass if no rank had any for the previous step.
fn wait_for_others(client: &mut Client, state: &mut State) -> Result<()> {
    let previous_samples = client.pull(&[])?.step_weight;
    if state.was_idle && previous_samples == 0 {
        *state = State { position: state.position.next_pass(), was_idle: false };
    } else {
        state.was_idle = true;
        client.push(Vec::new(), 0, || state.encode())?;
    }
    Ok(())
}

/// Pulls the given parameters: dense ones whole, and of sparse ones the rows of `keys`.
pub(crate) fn pull(
    client: &mut Client,
    graph: &Graph,
    keys: &Keys,
    parameters: impl Iterator<Item = usize>,
) -> Result<Pulled> {
    let want = |table: usize| match graph.parameters[table].is_sparse() {
        true => Want::Rows(table, keys),
        false => Want::Dense(table),
    };
    Ok(client.pull(&parameters.map(want).collect::<Vec<_>>())?)
}
