//! What a trainer does about the shards' checkpoints: it skips some, waits for others, and forgets
//! the pushes that they make needless.

use std::collections::BTreeSet;

use super::Session;
use super::log::PushLog;
use super::peer::{ExpectedReply, ShardPeer};
use super::phase::Phase;
use crate::settings::SAVE_DIR;
use crate::wire::{List, Pulled, Request, VERSION_LIMIT};
use crate::{Error, FailureKind, Period, Step, StepKind};

impl Session {
    /// The fewest steps from one periodic checkpoint to the next.
    pub fn period(&self) -> u64 {
        self.phase.run().map_or(1, |run| run.period.max(1))
    }

    /// Whether closing the present step as `kind` may make a checkpoint, and so needs the state.
    pub fn may_make_checkpoint(&self, kind: StepKind) -> bool {
        kind.may_make_checkpoint(self.step(), self.period()) || self.is_extra_checkpoint_due()
    }

    /// Whether some rank has requested a checkpoint after the present step.
    ///
    /// A restarted rank has not heard of an earlier request. It agrees to any checkpoint that some
    /// shard has already, so that all shards write the same series.
    pub fn is_extra_checkpoint_due(&self) -> bool {
        let (Phase::Member(member), step) = (&self.phase, self.step()) else { return false };
        self.allows_extra_checkpoints
            && (member.checkpoint_request == Some(step)
                || self.peers.iter().any(|peer| peer.checkpoints.contains(&(step + 1))))
    }

    /// Whether `step` ends a period, and this rank can do without its checkpoint.
    ///
    /// This depends on timing, so a restarted rank may decide otherwise. It never skips a checkpoint
    /// that some shard has already. All shards thus write the same series of checkpoints, and the
    /// newest three of each always have one in common.
    pub(super) fn may_skip_checkpoint(&self, step: &Step) -> bool {
        let next = self.step() + 1;
        let period = self.job().map(|job| job.checkpoint_period);
        matches!(period, Ok(Period::AtLeast(_)))
            && next.is_multiple_of(self.period())
            && !step.kind.always_makes_checkpoint()
            && !step.insists_on_checkpoint
            && !self.is_extra_checkpoint_due()
            && self.peers.iter().any(|peer| peer.wants_pause)
            && !self.peers.iter().any(|peer| peer.checkpoints.contains(&next))
            && self.log.can_wait_a_period()
    }

    /// Whether the present step must wait for the checkpoint that is being written.
    pub fn must_wait_for_disk(&self, step: &Step) -> bool {
        let needs_checkpoint =
            self.may_make_checkpoint(step.kind) && !self.may_skip_checkpoint(step);
        needs_checkpoint || self.log.is_full_from_skipping()
    }

    /// Waits until every checkpoint that the steps so far have made is on every shard's disk.
    pub fn poll_saved(&mut self) -> Result<Option<()>, Error> {
        self.job()?;
        let version = self.phase.expect_member().latest_possible_checkpoint;
        let is_saved = self.list_until(version, |peer| {
            peer.idle_disk_version >= version || peer.checkpoints.contains(&version)
        });
        // The next request would have to drop a connection on which a List is still pending.
        Ok((is_saved && self.is_answered()).then_some(()))
    }

    /// Waits until the last step, which has been pushed, is on every shard's disk.
    pub fn poll_finished(&mut self) -> Result<Option<()>, Error> {
        self.job()?;
        let last = self.step();
        let lacks_it =
            |peer: &&ShardPeer| peer.idle_disk_version >= last && !peer.checkpoints.contains(&last);
        if let Some(peer) = self.peers.iter().find(lacks_it) {
            return Err(peer.give_up(FailureKind::Other, "it wrote no checkpoint of the last step"));
        }
        // A List may still be pending: it waits behind a replay, after a shard's greeting has already
        // brought the list.
        if !self.list_until(last, |peer| peer.checkpoints.contains(&last)) {
            return Ok(None);
        }
        // Other ranks may exit now, so a replay might never complete. Empty the log, so that a
        // shard that has rolled back loads the last checkpoint instead.
        self.log = PushLog::new(last, 0, 0);
        for shard in 0..self.peers.len() {
            if self.peers[shard].replay_target == Some(last) {
                self.reconnect(shard, "it went back after the job had finished");
            }
        }
        self.redial_shards_left_behind();
        Ok(Some(()))
    }

    /// Says whether `is_saved` holds for all shards, and sends a List of `version` to the others.
    fn list_until(&mut self, version: u64, is_saved: impl Fn(&ShardPeer) -> bool) -> bool {
        for shard in 0..self.peers.len() {
            if !is_saved(&self.peers[shard]) && self.peers[shard].pending.is_none() {
                let message = Request::List(List { version }).with_body(Vec::new());
                self.request(shard, message, ExpectedReply::Listed { version });
            }
        }
        self.peers.iter().all(is_saved)
    }

    /// Records what the last reply to a pull says about its shard's checkpoints.
    pub(super) fn learn_from_pull(&mut self, shard: usize, pulled: &Pulled) -> Result<(), Error> {
        let peer = &mut self.peers[shard];
        (peer.wants_pause, peer.is_uploading) = (pulled.wants_pause, pulled.is_uploading);
        if !pulled.is_writing {
            peer.idle_disk_version = pulled.progress.unwrap_or_default().version;
        }
        if pulled.is_checkpoint_requested
            && let Phase::Member(member) = &mut self.phase
        {
            member.checkpoint_request = Some(pulled.progress.unwrap_or_default().version);
        }
        if pulled.checkpoints.is_empty() || !self.phase.is_member() {
            return Ok(());
        }
        peer.checkpoints.clone_from(&pulled.checkpoints);
        self.handle_new_list()
    }

    /// Acts on a new list of some shard's checkpoints.
    pub(super) fn handle_new_list(&mut self) -> Result<(), Error> {
        self.start_over_if_needed(false)?;
        if self.phase.is_member()
            && let Some(common) = self.last_common_checkpoint()
        {
            self.log.note_common_checkpoint(common);
        }
        Ok(())
    }

    /// The newest checkpoint that is in every shard's latest list. During a replay, one list may be
    /// so much older than another that they have none in common.
    pub(super) fn last_common_checkpoint(&self) -> Option<u64> {
        let is_common = |version: &u64| {
            *version < VERSION_LIMIT
                && self.peers.iter().all(|peer| peer.checkpoints.contains(version))
        };
        self.peers[0].checkpoints.iter().copied().filter(is_common).max()
    }

    /// Names the shard that is furthest behind, and the one that is furthest ahead.
    pub(super) fn no_common_checkpoint(&self) -> Error {
        let newest = |peer: &&ShardPeer| peer.checkpoints.iter().max().copied();
        let describe = |peer: Option<&ShardPeer>| {
            let ShardPeer { name, checkpoints, folder, .. } = peer.expect("a job has a shard");
            format!("{name} has steps {:?} in {folder:?}", BTreeSet::from_iter(checkpoints))
        };
        Error::Inconsistent(format!(
            "no checkpoint is on every shard: {}, but {}; restore the first one's folder, or start afresh in a new {SAVE_DIR}",
            describe(self.peers.iter().min_by_key(newest)),
            describe(self.peers.iter().max_by_key(newest)),
        ))
    }
}
