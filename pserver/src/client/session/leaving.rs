//! Saying goodbye, and aborting the job.

use super::peer::{ExpectedReply, ShardPeer};
use super::{Phase, Session};
use crate::wire::{Failure, Reply, Request};

impl Session {
    /// Starts to ask whether the job is over, unless this trainer has been part of it and knows.
    pub fn ask_to_leave(&mut self) {
        if self.phase == Phase::Outside {
            self.phase = Phase::Leaving { greets: false };
            for shard in 0..self.peers.len() {
                self.ask(
                    shard,
                    Request::MayLeave(Default::default()).with_body(Vec::new()),
                    ExpectedReply::Parting,
                );
            }
        }
    }

    /// Starts to tell every shard to end the job, or, with no failure, that this rank is done.
    pub fn leave(&mut self, failure: Option<Failure>) {
        let (greets, has_asked) = (failure.is_some(), self.is_leaving());
        // Only the holder of a rank may end a job.
        let is_heard = !greets || self.phase == Phase::Member;
        self.phase = Phase::Leaving { greets };
        let message = failure
            .map_or(Request::GoodbyeFromRank(self.rank), Request::Abort)
            .with_body(Vec::new());
        for shard in 0..self.peers.len() {
            let is_absent = has_asked && self.peers[shard].pending.is_some();
            if is_heard && !is_absent {
                self.ask(shard, message.clone(), ExpectedReply::Parting);
            } else {
                self.peers[shard].pending = None;
            }
        }
    }

    /// Whether a shard has answered that its job is not over.
    pub fn is_still_needed(&self) -> bool {
        let is_needed = |peer: &ShardPeer| matches!(&peer.reply, Some((Reply::Farewell(farewell), _)) if farewell.is_still_needed);
        self.peers.iter().any(is_needed)
    }

    pub fn has_left(&self) -> bool {
        self.is_answered()
    }
}
