//! The training loop: pull, differentiate, push. The next batch is built, and its rows are pulled,
//! while the shards apply the last push.
//!
//! What a rank pushes depends only on the weights and on its [`RankState`], which the shards keep with
//! each checkpoint. So a rank that is restarted pushes again exactly what it pushed before.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use outrigger_pserver::{Client, Resume, Stats, Step, Write};
use serde::{Deserialize, Serialize};

use crate::batch_source::BatchSource;
use crate::best_pass::BestPass;
use crate::data::{PinnedFile, Position};
use crate::engine::{Engine, StepBatches};
use crate::error::{Error, Result};
use crate::event::{Progress, Recovery, TrainingEvent};
use crate::json::to_json;
use crate::platform::Platform;

/// A rank's position in its data before a step. The shards store it in every checkpoint.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct RankState {
    position: Position,
    /// Whether the rank had no sample for the previous step.
    was_idle: bool,
    /// The files that this rank alone reads, so that they are checked even if its folder is lost.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub own_files: Option<Vec<PinnedFile>>,
    /// What computes this rank's layers. Jobs of format 1 did not store it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub platform: Option<Platform>,
    /// Rank 0's best pass so far, if the job keeps that.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub best: Option<BestPass>,
    /// How far the job is with the steps that choose among its passes.
    #[serde(default, skip_serializing_if = "Stage::is_training")]
    pub stage: Stage,
}

/// With `keep_best`, every pass but the last is followed by steps without samples. In each of them,
/// rank 0 tells all ranks something through [`Step::has_more`].
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Stage {
    #[default]
    Training,
    /// Each step carries a part of the pass's model, and says whether another part follows. A pass
    /// that is not the best has one empty part.
    StoringModel { parts_sent: u64 },
    /// The previous step has said whether the job goes on. Only a job with `patience` takes that step.
    Decided,
}

impl Stage {
    fn is_training(&self) -> bool {
        *self == Self::Training
    }

    /// Puts all of a worker's ranks at this stage.
    pub fn enter(self, states: &mut [RankState]) {
        states.iter_mut().for_each(|state| state.stage = self);
    }
}

impl RankState {
    pub fn decode(bytes: &[u8]) -> Result<Self> {
        match bytes {
            [] => Ok(Self::default()),
            _ => serde_json::from_slice(bytes)
                .map_err(|_| Error::Foreign { what: "trainer's state" }),
        }
    }

    /// Decodes the states of all of a worker's ranks.
    pub fn of_each_rank(resume: &Resume) -> Result<Vec<Self>> {
        let states = [&resume.state].into_iter().chain(&resume.further_states);
        states.map(|state| Self::decode(state)).collect()
    }

    pub fn encode(&self) -> Vec<u8> {
        to_json(self).into_bytes()
    }

    pub fn passes_done(&self) -> u64 {
        self.position.pass
    }

    /// The best pass, if later passes have changed the weights.
    pub fn earlier_best(&self) -> Option<&BestPass> {
        self.best.as_ref().filter(|best| best.pass < self.passes_done())
    }
}

/// Takes a worker's training steps: for each rank, take a batch, compute its gradients, push them.
pub(crate) struct TrainingLoop<'a> {
    pub source: BatchSource<'a>,
    pub seed: u64,
    pub clip_norm: Option<f32>,
    /// Whether each batch's rows are pulled a step ahead. The result is the same either way.
    pub looks_ahead: bool,
    /// Once this is set, the loop asks for a checkpoint, and ends when that is on every shard.
    pub stop_request: &'a AtomicBool,
    /// The client's counters at the time when recoveries were last reported.
    pub reported: Stats,
}

impl TrainingLoop<'_> {
    /// Trains from the `states` of this worker's ranks until every rank of the job has come to the
    /// end of the pass.
    pub fn finish_pass(
        &mut self,
        client: &mut Client,
        engine: &mut Engine<'_>,
        states: &mut [RankState],
        observe: &mut dyn FnMut(TrainingEvent),
    ) -> Result<()> {
        let pass = states[0].passes_done() + 1;
        let positions = states.iter().map(|state| state.position).collect();
        self.source.with_batches(positions, |source| {
            let (mut batches, mut next) =
                (StepBatches::new(states.len()), StepBatches::new(states.len()));
            batches.take_next(source, client)?;
            loop {
                for (state, batch) in states.iter_mut().zip(&batches.batches) {
                    state.position = batch.prepared.position_after;
                }
                let samples = batches.rows() as u64;
                if samples == 0 {
                    return Ok(());
                }
                let started_at = Instant::now();
                if !batches.is_pulling() {
                    engine.start_training_pull(client, &mut batches, false)?;
                }
                next.take_next(source, client)?;
                if self.looks_ahead && next.rows() > 0 {
                    engine.start_training_pull(client, &mut next, true)?;
                }
                let batch_ready_at = Instant::now();
                let mut pusher = Pusher::new(self.stop_request);
                let (mut step, mut loss) = (0, 0.0);
                let (mut pull_time, mut push_time) = (Duration::ZERO, Duration::ZERO);
                for (index, state) in states.iter_mut().enumerate() {
                    let samples = batches.batches[index].rows() as u64;
                    if samples == 0 {
                        // A push must follow its step's pull. The first rank has the largest share,
                        // so it has already waited for that.
                        pusher.push_nothing(client, state)?;
                        continue;
                    }
                    let output = engine.differentiate(
                        client,
                        &mut batches,
                        index,
                        self.seed,
                        self.clip_norm,
                    )?;
                    let computed_at = Instant::now();
                    pusher.push(client, Step::update(output.gradients, samples), state)?;
                    (step, loss) = (output.step, loss + output.loss);
                    pull_time += output.pull_time;
                    push_time += output.push_time + computed_at.elapsed();
                }
                tracing::trace!(
                    step,
                    batch_us = (batch_ready_at - started_at).as_micros() as u64,
                    pull_us = pull_time.as_micros() as u64,
                    layers_us =
                        batch_ready_at.elapsed().saturating_sub(pull_time + push_time).as_micros()
                            as u64,
                    push_us = push_time.as_micros() as u64,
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
                pusher.stop_if_saved(client)?;
                std::mem::swap(&mut batches, &mut next);
            }
        })?;
        while states[0].passes_done() < pass {
            self.wait_for_others(client, states)?;
        }
        Ok(())
    }

    /// Takes a step with no samples, which leads to `stage`. The worker's first rank pushes `write`
    /// and `has_more`.
    pub fn step_between_passes(
        &self,
        client: &mut Client,
        states: &mut [RankState],
        stage: Stage,
        write: Option<Write>,
        has_more: bool,
    ) -> Result<()> {
        let (mut pusher, mut step) = (Pusher::new(self.stop_request), Step::default());
        (step.writes, step.has_more) = (Vec::from_iter(write), has_more);
        stage.enter(states);
        for state in states {
            pusher.push(client, std::mem::take(&mut step), state)?;
        }
        pusher.stop_if_saved(client)
    }

    /// Takes a step with no samples, or begins the next pass if no rank had any for the previous step.
    fn wait_for_others(&self, client: &mut Client, states: &mut [RankState]) -> Result<()> {
        let previous_samples = client.pull(&[])?.step_weight;
        if previous_samples == 0 && states.iter().all(|state| state.was_idle) {
            for state in states {
                (state.position, state.was_idle) = (state.position.next_pass(), false);
            }
            return Ok(());
        }
        let mut pusher = Pusher::new(self.stop_request);
        states.iter_mut().try_for_each(|state| pusher.push_nothing(client, state))?;
        pusher.stop_if_saved(client)
    }
}

/// Sends one step's pushes. If the trainer is to stop, they ask for a checkpoint.
struct Pusher {
    is_stopping: bool,
    /// Whether the latest push had its rank's state, so that the step may make a checkpoint.
    has_sent_state: bool,
    /// Whether some rank of the job has requested a checkpoint of this step.
    is_requested: bool,
}

impl Pusher {
    fn new(stop_request: &AtomicBool) -> Self {
        let is_stopping = stop_request.load(Ordering::Relaxed);
        Self { is_stopping, has_sent_state: false, is_requested: false }
    }

    fn push(&mut self, client: &mut Client, mut step: Step, state: &RankState) -> Result<()> {
        step.insists_on_checkpoint = self.is_stopping;
        step.requests_checkpoint = self.is_stopping && !client.needs_state();
        self.is_requested = client.is_extra_checkpoint_due();
        self.has_sent_state = false;
        Ok(client.push_step(&step, || {
            self.has_sent_state = true;
            state.encode()
        })?)
    }

    fn push_nothing(&mut self, client: &mut Client, state: &mut RankState) -> Result<()> {
        state.was_idle = true;
        self.push(client, Step::default(), state)
    }

    /// Fails with [`Error::Stopped`] if the trainer is to stop, and the step has made a checkpoint.
    fn stop_if_saved(self, client: &mut Client) -> Result<()> {
        // A trainer that is not stopping waits too. Its own signal may follow, and it then knows
        // that it has nothing to lose.
        if (self.is_stopping || self.is_requested) && self.has_sent_state {
            client.wait_until_saved()?;
            if self.is_stopping && client.checkpoint() == Some(client.step()) {
                return Err(Error::Stopped);
            }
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
