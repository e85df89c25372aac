//! What a trainer does about a lost connection: it replays its pushes, starts over, or gives up.

use std::time::Instant;

use outrigger_transport::{BufMut, Disconnect};

use super::Session;
use super::log::ReplayCursor;
use super::peer::{ConnectionState, FlapCounter, ShardPeer};
use super::phase::{JoinStage, Joining, Phase};
use crate::settings::REPLAY_MEMORY;
use crate::wire::Greeted;
use crate::{Error, FailureKind};

/// Fewer broken connections than this may be chance, during a long wait for another rank.
const MIN_FLAPS_TO_GIVE_UP: u64 = 8;

/// Measures the training time that a lost connection costs, for the client's statistics.
pub struct RecoveryTimer {
    since: Instant,
    /// The trainer's step when the connection was lost.
    step: u64,
}

impl Session {
    pub(super) fn handle_connected(&mut self, shard: usize, incarnation: u64) -> Result<(), Error> {
        let peer = &mut self.peers[shard];
        peer.connection = ConnectionState::Fresh;
        if let Some(earlier) = peer.incarnation.replace(incarnation) {
            self.stats.reconnects += 1;
            self.stats.shard_restarts += u64::from(earlier != incarnation);
        }
        match &self.phase {
            // Worker 0 may have come and gone meanwhile.
            Phase::Joining(joining) if joining.stage == JoinStage::AwaitingMove && shard == 0 => {
                self.survey_again(joining.clone())
            }
            _ => Ok(()),
        }
    }

    pub(super) fn handle_lost(
        &mut self,
        shard: usize,
        cause: &Disconnect,
        unfilled: Vec<BufMut>,
        now: Instant,
    ) -> Result<(), Error> {
        let peer = &mut self.peers[shard];
        if !self.phase.is_leaving() && !peer.is_down() {
            tracing::warn!("lost {}: {cause}; reconnecting", peer.name);
        }
        self.stats.damaged_frames += u64::from(matches!(cause, Disconnect::Damaged(_)));
        self.recovery.get_or_insert(RecoveryTimer { since: now, step: self.log.step() });
        peer.go_down(unfilled)?;
        self.count_flap(shard, cause, now)
    }

    /// A link gives up on a shard that it cannot reach. This gives up on a shard whose connections
    /// open and then break, as on a path that drops only large packets.
    fn count_flap(&mut self, shard: usize, cause: &Disconnect, now: Instant) -> Result<(), Error> {
        let peer = &mut self.peers[shard];
        let flaps = peer.flaps.get_or_insert_with(|| FlapCounter {
            since: now,
            first_cause: cause.to_string(),
            count: 0,
        });
        flaps.count += 1;
        let (count, waited) = (flaps.count, now - flaps.since);
        if count < MIN_FLAPS_TO_GIVE_UP || waited < self.config.timeout {
            return Ok(());
        }
        let cause = format!(
            "{count} connections in {waited:.1?} broke before it answered, the first with \"{}\"; test the path with `outrigger soak`",
            flaps.first_cause
        );
        Err(peer.give_up(FailureKind::Timeout, &cause))
    }

    /// Adds the recovery's duration to the statistics, once every shard is ready and the trainer is
    /// back at the step where it lost a connection. Call it when a pull has been answered.
    pub(super) fn stop_recovery_timer_if_caught_up(&mut self, now: Instant) {
        let is_ready = |peer: &ShardPeer| {
            peer.pending.is_none()
                && !peer.pulls.is_in_flight(self.log.step())
                && matches!(peer.connection, ConnectionState::Ready(_))
        };
        if let Some(timer) = &self.recovery
            && self.log.step() >= timer.step
            && self.peers.iter().all(is_ready)
        {
            self.stats.time_lost += now - timer.since;
            self.recovery = None;
        }
    }

    /// Takes a shard's reply to Hello, and starts the replay at the shard's version.
    pub(super) fn handle_greeting(&mut self, shard: usize, greeted: Greeted) -> Result<(), Error> {
        let Greeted { version, checkpoints, has_replay_gap, damaged_frames } = greeted;
        self.stats.damaged_frames += u64::from(damaged_frames);
        let peer = &mut self.peers[shard];
        peer.replay_target = checkpoints.iter().copied().max().filter(|&newest| newest > version);
        peer.checkpoints = checkpoints;
        // The shard has moved on since its last greeting, so the broken connections were of some use.
        if version > peer.greeted_version {
            peer.flaps = None;
        }
        peer.greeted_version = version;
        if self.phase.is_member() {
            // Stale lists are no reason to start over, if the shard has rolled back into the log.
            let is_replayable = (self.log.first()..=self.log.step()).contains(&version);
            let is_unclear = is_replayable && self.last_common_checkpoint().is_none();
            self.start_over_if_needed(has_replay_gap && !is_unclear)?;
        }
        let peer = &mut self.peers[shard];
        if !matches!(peer.connection, ConnectionState::Greeting) {
            // The trainer has dropped this connection, for example to start over.
            return Ok(());
        }
        if !(self.log.first()..=self.log.step()).contains(&version) {
            self.reconnect(shard, "a push that it needs has left memory");
            return Ok(());
        }
        peer.connection = ConnectionState::Ready(ReplayCursor::at(version));
        let replayed = peer.first_unsent_step.saturating_sub(version);
        self.stats.replayed_steps += replayed;
        if replayed > 0 || !self.phase.must_resume() {
            tracing::info!("{} is back at step {version}; replaying {replayed} steps", peer.name);
        }
        Ok(())
    }

    /// Claims the rank anew if the last common checkpoint is ahead of this trainer, or if a shard
    /// has a replay gap that the held pushes cannot fill from that checkpoint.
    pub(super) fn start_over_if_needed(&mut self, has_replay_gap: bool) -> Result<(), Error> {
        let (common, step) = (self.last_common_checkpoint(), self.log.step());
        if let Some(common) = common.filter(|&common| common > step) {
            tracing::warn!(
                "the job has reached step {common}, past this trainer's {step}; starting over from there"
            );
        } else if has_replay_gap && common.is_none_or(|common| common < self.log.first()) {
            let target = common.map_or("a checkpoint".into(), |common| common.to_string());
            let remedy = if self.log.has_overflowed() {
                format!(" (a larger {REPLAY_MEMORY} avoids this)")
            } else {
                String::new()
            };
            tracing::warn!(
                "a shard needs pushes that this trainer no longer holds; going back from step {step} to {target}{remedy}"
            );
        } else {
            return Ok(());
        }
        self.stats.restarts += 1;
        self.give_up_pulls_before(u64::MAX);
        // The first id was random, so the next one is still no other trainer's.
        self.config.session_id = self.config.session_id.wrapping_add(1);
        for shard in 0..self.peers.len() {
            self.reconnect(shard, "starting over");
        }
        let member = self.phase.expect_member();
        let (job, run) = (member.job.clone(), Some(member.run));
        self.begin_join_stage(Joining {
            job,
            run,
            stage: JoinStage::Claiming,
            is_starting_over: true,
        })
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use outrigger_transport::{Event, Pool};

    use super::super::SessionConfig;
    use super::*;
    use crate::placement::Layout;

    #[test]
    fn a_shard_whose_connections_always_break_is_given_up_at_the_deadline() {
        let config = SessionConfig {
            worker: Default::default(),
            layout: Layout { dense: 1, sparse: 0 },
            replay_memory: 0,
            timeout: Duration::from_secs(60),
            session_id: 0,
        };
        let mut session = Session::new(config, vec!["shard 0".into()], Pool::new());
        let start = Instant::now();
        let mut flap = |second| {
            let now = start + Duration::from_secs(second);
            let cause = if second == 0 { Disconnect::Closed } else { Disconnect::Dropped("again") };
            session.handle_event(0, Event::Connected { incarnation: 1 }, now)?;
            session.handle_event(0, Event::Lost { cause, unfilled: Vec::new() }, now)
        };
        for second in 0..60 {
            flap(second).unwrap();
        }
        let error = flap(60).unwrap_err();
        assert_eq!((error.kind(), error.origin()), (FailureKind::Timeout, None));
        let error = error.to_string();
        assert!(
            error.contains("61 connections in 60.0s") && error.contains("closed by the peer"),
            "{error}"
        );
    }
}
