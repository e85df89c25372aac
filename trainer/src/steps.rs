//! The training loop: pull, differentiate, push. The next batch is built, and its rows are pulled,
//! while the shards apply the last push.
//!
//! What a rank pushes depends only on the weights and on its [`RankState`], which the shards keep with
//! each checkpoint. So a rank that is restarted pushes again exactly what it pushed before.

use std::time::Instant;

use outrigger_pserver::{Client, Stats};
use serde::{Deserialize, Serialize};

use crate::batch_source::BatchSource;
use crate::data::{PinnedFile, Position};
use crate::engine::{Engine, RoutedBatch, StepOutput};
use crate::error::{Error, Result};
use crate::event::{Progress, Recovery, TrainingEvent};
use crate::json::to_json;

/// A rank's position in its data before a step. The shards store it in every checkpoint.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct RankState {
    position: Position,
    /// Whether the rank had no sample for the previous step.
    was_idle: bool,
    /// The files that this rank alone reads, so that they are checked even if its folder is lost.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub own_files: Option<Vec<PinnedFile>>,
}

impl RankState {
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

/// Takes a rank's training steps: take a batch, compute its gradients, push them.
pub(crate) struct TrainingLoop<'a> {
    pub source: BatchSource<'a>,
    pub seed: u64,
    pub clip_norm: Option<f32>,
    /// Whether each batch's rows are pulled a step ahead. The result is the same either way.
    pub looks_ahead: bool,
    /// The client's counters at the time when recoveries were last reported.
    pub reported: Stats,
}

impl TrainingLoop<'_> {
    /// Trains from `state` until every rank has come to the end of the pass.
    pub fn finish_pass(
        &mut self,
        client: &mut Client,
        engine: &mut Engine<'_>,
        state: &mut RankState,
        observe: &mut dyn FnMut(TrainingEvent),
    ) -> Result<()> {
        let pass = state.passes_done() + 1;
        self.source.with_batches(state.position, |batches| {
            let (mut batch, mut next) = (RoutedBatch::default(), RoutedBatch::default());
            batch.take_next(batches, client)?;
            loop {
                state.position = batch.prepared.position_after;
                let samples = batch.rows() as u64;
                if samples == 0 {
                    return Ok(());
                }
                let started_at = Instant::now();
                if !batch.is_pulling() {
                    engine.start_training_pull(client, &mut batch, false)?;
                }
                next.take_next(batches, client)?;
                if self.looks_ahead && next.rows() > 0 {
                    engine.start_training_pull(client, &mut next, true)?;
                }
                let batch_ready_at = Instant::now();
                let StepOutput { step, loss, gradients, pull_time, push_time } =
                    engine.differentiate(client, &batch, self.seed, self.clip_norm)?;
                let computed_at = Instant::now();
                client.push(gradients, samples, || state.encode())?;
                tracing::trace!(
                    step,
                    batch_us = (batch_ready_at - started_at).as_micros() as u64,
                    pull_us = pull_time.as_micros() as u64,
                    layers_us = (computed_at - batch_ready_at)
                        .saturating_sub(pull_time + push_time)
                        .as_micros() as u64,
                    push_us = (push_time + computed_at.elapsed()).as_micros() as u64,
                    "step times"
                );
                let damaged_frames = client.stats().damaged_frames;
                observe(TrainingEvent::Step(Progress {
                    pass,
                    step,
                    samples,
                    loss,
                    damaged_frames,
                }));
                report_recovery(&mut self.reported, client, step, observe);
                std::mem::swap(&mut batch, &mut next);
            }
        })?;
        while state.passes_done() < pass {
            wait_for_others(client, state)?;
        }
        Ok(())
    }
}

/// Reports a recovery if the client has reconnected since its counters were `reported`, and brings
/// `reported` up to date.
pub(crate) fn report_recovery(
    reported: &mut Stats,
    client: &Client,
    step: u64,
    observe: &mut dyn FnMut(TrainingEvent),
) {
    let before = std::mem::replace(reported, client.stats());
    if reported.shard_restarts > before.shard_restarts {
        observe(TrainingEvent::Recovered { step, cause: Recovery::PserverRestarted });
    } else if reported.reconnects > before.reconnects {
        observe(TrainingEvent::Recovered { step, cause: Recovery::Reconnected });
    }
}

/// Takes a step with no samples, or begins the next pass if no rank had any for the previous step.
fn wait_for_others(client: &mut Client, state: &mut RankState) -> Result<()> {
    let previous_samples = client.pull(&[])?.step_weight;
    if state.was_idle && previous_samples == 0 {
        state.position = state.position.next_pass();
        state.was_idle = false;
    } else {
        state.was_idle = true;
        client.push(Vec::new(), 0, || state.encode())?;
    }
    Ok(())
}
