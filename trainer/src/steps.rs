//! The training loop: pull, differentiate, push.
//!
//! What a rank pushes depends only on the weights and on its [`State`], which the shards keep with
//! each checkpoint. So a rank that is restarted pushes again exactly what it pushed before.

use std::time::Instant;

use outrigger_pserver::{Client, Stats};
use serde::{Deserialize, Serialize};

use crate::data::{PinnedFile, Position, Sampler};
use crate::engine::{Engine, Lesson};
use crate::error::{Error, Result};
use crate::event::{Event, Progress, Recovery};
use crate::json::to_json;

/// Where a rank stands before a step.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct State {
    position: Position,
    /// Whether the rank had no sample for the previous step.
    was_idle: bool,
    /// The files that this rank alone reads, so that they are checked even if its folder is lost.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub own_files: Option<Vec<PinnedFile>>,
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

    pub fn passes_done(&self) -> u64 {
        self.position.pass
    }
}

pub(crate) struct Steps<'a> {
    pub sampler: Sampler<'a>,
    pub batch_size: usize,
    pub seed: u64,
    pub clip_norm: Option<f32>,
    /// What the client had been through when recoveries were last reported.
    pub reported: Stats,
}

impl Steps<'_> {
    /// Trains from `state` until every rank has come to the end of the pass.
    pub fn finish_pass(
        &mut self,
        client: &mut Client,
        engine: &mut Engine<'_>,
        state: &mut State,
        observe: &mut dyn FnMut(Event),
    ) -> Result<()> {
        let pass = state.passes_done() + 1;
        while state.passes_done() < pass {
            let began = Instant::now();
            self.sampler.fill(&mut engine.batch, self.batch_size, &mut state.position)?;
            let samples = engine.batch.rows() as u64;
            if samples == 0 {
                wait_for_others(client, state)?;
                continue;
            }
            let filled = Instant::now();
            let Lesson { step, loss, gradients, pulling, pushing } =
                engine.differentiate(client, self.seed, self.clip_norm)?;
            let computed = Instant::now();
            client.push(gradients, samples, || state.encode())?;
            tracing::trace!(
                step,
                batch_us = (filled - began).as_micros() as u64,
                pull_us = pulling.as_micros() as u64,
                layers_us =
                    (computed - filled).saturating_sub(pulling + pushing).as_micros() as u64,
                push_us = (pushing + computed.elapsed()).as_micros() as u64,
                "step times"
            );
            observe(Event::Step(Progress { pass, step, samples, loss }));
            self.report_recovery(client, step, observe);
        }
        Ok(())
    }

    pub fn report_recovery(&mut self, client: &Client, step: u64, observe: &mut dyn FnMut(Event)) {
        let before = std::mem::replace(&mut self.reported, client.stats());
        if self.reported.shard_restarts > before.shard_restarts {
            observe(Event::Recovered { step, cause: Recovery::PserverRestarted });
        } else if self.reported.reconnects > before.reconnects {
            observe(Event::Recovered { step, cause: Recovery::Reconnected });
        }
    }
}

/// Takes a step with no samples, or begins the next pass if no rank had any for the previous step.
fn wait_for_others(client: &mut Client, state: &mut State) -> Result<()> {
    let previous_samples = client.pull(&[])?.step_weight;
    if state.was_idle && previous_samples == 0 {
        (state.position, state.was_idle) = (state.position.next_pass(), false);
    } else {
        state.was_idle = true;
        client.push(Vec::new(), 0, || state.encode())?;
    }
    Ok(())
}
