//! Saying goodbye, and aborting the job.

use super::Session;
use super::peer::ExpectedReply;
use super::phase::{Phase, StepState};
use crate::wire::{Failure, Reply, Request};

impl Session {
    /// Starts to ask the shards whether the job is over. A trainer that has joined already knows,
    /// and asks nothing.
    pub fn ask_to_leave(&mut self) {
        if matches!(self.phase, Phase::Outside) {
            self.phase = Phase::SayingGoodbye;
            for shard in 0..self.peers.len() {
                let message = Request::MayLeave(Default::default()).with_body(Vec::new());
                self.request(shard, message, ExpectedReply::Farewell);
            }
        }
    }

    /// Starts to tell every shard that this rank is done.
    pub fn say_goodbye(&mut self) {
        self.leave(Phase::SayingGoodbye, Request::Goodbye(self.config.worker));
    }

    /// Starts to tell every shard to end the job. Only a trainer that holds its rank may do that,
    /// so any other trainer sends nothing.
    pub fn abort(&mut self, failure: Failure) {
        if self.phase.is_member() {
            return self.leave(Phase::Aborting, Request::Abort(failure));
        }
        self.phase = Phase::Aborting;
        for peer in &mut self.peers {
            peer.pending = None;
        }
    }

    /// Enters a leaving `phase`, and sends `request` to the shards.
    fn leave(&mut self, phase: Phase, request: Request) {
        let has_asked_before = self.is_leaving();
        // After a pull has been answered, the shards accept any other pull at once.
        let may_be_blocked = !matches!(self.phase.step_state(), Some(StepState::Pulled { .. }));
        self.phase = phase;
        self.give_up_pulls_before(u64::MAX);
        let message = request.with_body(Vec::new());
        for shard in 0..self.peers.len() {
            if may_be_blocked && self.peers[shard].pulls.in_flight() > 0 {
                // The request would wait behind a pull that may never be answered.
                self.reconnect(shard, "an unanswered pull was given up");
            }
            if has_asked_before && self.peers[shard].pending.is_some() {
                // This shard did not answer in time, and is not waited for a second time.
                self.peers[shard].pending = None;
            } else {
                self.request(shard, message.clone(), ExpectedReply::Farewell);
            }
        }
    }

    /// Whether a shard has answered that its job is not over.
    pub fn is_still_needed(&self) -> bool {
        self.peers.iter().any(|peer| match &peer.reply {
            Some((Reply::Farewell(farewell), _)) => farewell.is_still_needed,
            _ => false,
        })
    }

    /// Whether every shard has answered the request that this trainer sent on leaving.
    pub fn has_left(&self) -> bool {
        self.is_answered()
    }
}
