//! A shard's deadlines: it says whom a step waits for, and gives up on ranks that stay away and on
//! a disk that hangs.

use std::time::{Duration, Instant};

use outrigger_transport::ConnectionId;

use super::Shard;
use super::copies::FetchState;
use super::inbox::Inbox;
use super::ranks::RankConnection;
use super::state::{Activity, ShardState};
use crate::settings::RECONNECT_TIMEOUT;
use crate::wire::{self, Failure, Reply, Waiting};
use crate::{FailureKind, Severity};

/// How often the deadlines are checked.
const TICK: Duration = Duration::from_millis(250);
/// How long a step stalls before the first notice, and the time between two notices.
const NOTICE_PERIOD: Duration = Duration::from_secs(5);
/// A check that comes this late shows that the whole process was suspended.
const SUSPENSION: Duration = Duration::from_secs(5);
/// The most ranks that a message lists by number.
const MAX_NAMED_RANKS: usize = 8;

/// The times from which a shard's timeouts and stall notices are counted.
pub struct Deadlines {
    next_tick: Instant,
    /// When the shard last finished a step, a load or a checkpoint.
    pub last_progress: Instant,
    /// When the next stall notice is due, unless the shard makes progress first.
    next_notice: Instant,
    /// When a trainer's connection last ended, or else when the shard started.
    pub last_trainer_seen: Instant,
    /// When the disk's thread entered the file-system call that it is in now.
    disk_call_start: Option<Instant>,
    /// When the process last resumed after a suspension, or else when the shard started.
    pub running_since: Instant,
}

impl Deadlines {
    pub fn new(now: Instant) -> Self {
        Self {
            next_tick: now + TICK,
            last_progress: now,
            next_notice: now + NOTICE_PERIOD,
            last_trainer_seen: now,
            disk_call_start: None,
            running_since: now,
        }
    }

    pub fn note_progress(&mut self, now: Instant) {
        self.last_progress = now;
        self.next_notice = now + NOTICE_PERIOD;
    }
}

impl Shard {
    /// When `handle_timeout` is next due.
    pub fn wake_at(&self) -> Instant {
        self.deadlines.next_tick
    }

    /// Records when the disk's present file-system call began, or `None` if it is in no call.
    ///
    /// The timeout applies to one call, not to a whole task, so a large checkpoint may take any time.
    pub fn note_disk_call(&mut self, start: Option<Instant>) {
        self.deadlines.disk_call_start = start;
    }

    pub fn handle_timeout(&mut self, now: Instant) {
        if now < self.deadlines.next_tick {
            return;
        }
        self.now = now;
        if now - self.deadlines.next_tick >= SUSPENSION {
            self.deadlines.running_since = now;
        }
        self.deadlines.next_tick = now + TICK;
        // The disk's thread was suspended too, so the time before the process resumed does not count.
        let Deadlines { disk_call_start, running_since, .. } = self.deadlines;
        let is_disk_hung =
            disk_call_start.is_some_and(|start| self.is_overdue(start.max(running_since)));
        self.check_owner_probes();
        if self.write.is_none() && self.inboxes.values().all(|inbox| inbox.complete.is_none()) {
            // Nothing waits for the holder any more.
            self.copies.stall = None;
        }
        self.log_upload_lag();
        match &self.state {
            ShardState::Ended { .. } => {}
            _ if is_disk_hung => self.give_up_on_disk(),
            ShardState::Opening => self.report_disk_stall(0),
            ShardState::RollingBack { rollback, .. } => self.report_disk_stall(rollback.version),
            ShardState::Vacant if self.copies.stall.is_some() || self.awaited_store().is_some() => {
                self.report_disk_stall(0)
            }
            ShardState::Vacant => self.end_if_abandoned(),
            ShardState::Loaded(tables) => {
                if matches!(tables.activity, Activity::Serving) {
                    self.check_serving_deadlines(tables.store.version());
                }
            }
        }
    }

    /// Whether the shard's timeout has passed since `since`.
    pub(super) fn is_overdue(&self, since: Instant) -> bool {
        self.now.saturating_duration_since(since) >= self.config.timeout
    }

    /// Ends a serving shard whose trainers stay away, or reports what its step is waiting for.
    fn check_serving_deadlines(&mut self, step: u64) {
        // The uploader has the deadline of this wait.
        if self.unstored_last_version().is_some() {
            return self.report_disk_stall(step);
        }
        if self.is_finished() && self.write.is_none() {
            return self.end_if_abandoned();
        }
        let lost = self.lost_ranks();
        // The ranks of a finished job are free to go.
        if !lost.is_empty() && !self.is_finished() {
            self.abort(timed_out(format!(
                "{} stayed away for {:?} at step {step}; start the whole job again to resume, or raise {RECONNECT_TIMEOUT}",
                name_ranks(&lost),
                self.config.timeout
            )));
        } else if self.is_write_awaited() || self.copies.fetch == FetchState::Running {
            self.report_disk_stall(step);
        } else if !self.is_finished() {
            self.report_rank_stall(step);
        }
    }

    /// The ranks that have been away for the whole timeout. A rank whose Claim or Hello waits for
    /// the disk is not away.
    fn lost_ranks(&self) -> Vec<u32> {
        let mut lost = Vec::new();
        let awaited = || self.inboxes.values().filter_map(Inbox::awaited_worker);
        for (rank, slot) in self.ranks.iter() {
            if let RankConnection::AwaySince(since) = slot.connection
                && self.is_overdue(since)
                && !awaited().any(|worker| self.ranks.of_worker(worker).contains(&rank))
            {
                lost.push(rank);
            }
        }
        lost
    }

    /// Ends a shard that has no job, or a finished one, once it has had no trainer for the timeout.
    fn end_if_abandoned(&mut self) {
        let has_trainer = self.inboxes.values().any(|it| !it.is_observer() && !it.awaits_rank());
        if has_trainer || !self.is_overdue(self.deadlines.last_trainer_seen) {
            return;
        }
        if self.is_finished() {
            self.end(None);
        } else if let Some(damage) = self.copies.damage.take() {
            self.fail(&damage);
        } else {
            self.abort(timed_out(format!(
                "no trainer came for {:?}; start the job, or raise {RECONNECT_TIMEOUT}",
                self.config.timeout
            )));
        }
    }

    fn give_up_on_disk(&mut self) {
        let cause = format!(
            "its disk has not answered for {:?}; check that disk or its mount and start the job again, or raise {RECONNECT_TIMEOUT}",
            self.config.timeout
        );
        self.abort(self.own_failure(Severity::Transient, &cause).with_kind(FailureKind::Timeout));
    }

    /// If a notice is due, logs that `step` waits for the disk, and tells every connection that has
    /// a request waiting.
    fn report_disk_stall(&mut self, step: u64) {
        if self.now < self.deadlines.next_notice {
            return;
        }
        let disk = format!("the disk under {:?}", self.config.folder);
        let storage = match (&self.copies.stall, self.copies.holder()) {
            (None, _) if self.generations.requester.is_some() => {
                format!("{:?} to be built from the earlier shards", self.config.folder)
            }
            (Some(stall), _) => {
                format!("the second copy of {:?} ({})", self.config.folder, stall.cause)
            }
            (None, Some(holder)) => format!("{disk}, or its second copy on {}", holder.address),
            (None, None) => disk,
        };
        let for_whom = wire::one_line(&self.awaited_store().unwrap_or(storage));
        let waiting =
            self.connections_where(|inbox| inbox.complete.is_some() || !inbox.pulls.is_empty());
        let notice = self.send_notice(step, for_whom, waiting);
        tracing::warn!("{notice}");
    }

    /// If a notice is due, tells the ranks that have pushed `step` which ranks have not.
    fn report_rank_stall(&mut self, step: u64) {
        if self.now < self.deadlines.next_notice {
            return;
        }
        let (mut waiting, mut busy, mut absent) = (Vec::new(), Vec::new(), Vec::new());
        for (rank, slot) in self.ranks.iter() {
            match (slot.connection, slot.closed_as) {
                (RankConnection::Connected(id), Some(_)) => waiting.push(id),
                (RankConnection::Connected(_), None) => busy.push(rank),
                (RankConnection::AwaySince(_), _) => absent.push(rank),
            }
        }
        let mut groups = Vec::new();
        for (ranks, how) in [(&absent, "not connected"), (&busy, "connected")] {
            if !ranks.is_empty() {
                groups.push(format!("{} ({how})", name_ranks(ranks)));
            }
        }
        let notice = self.send_notice(step, groups.join(" and "), waiting);
        if !absent.is_empty() {
            tracing::warn!("{notice}");
        }
    }

    /// Tells the connections in `to` that `step` is waiting for `for_whom`, and returns the notice.
    fn send_notice(&mut self, step: u64, for_whom: String, to: Vec<ConnectionId>) -> Waiting {
        self.deadlines.next_notice = self.now + NOTICE_PERIOD;
        let seconds = (self.now - self.deadlines.last_progress).as_secs();
        let notice = Waiting { step, for_whom, seconds };
        for id in to {
            self.send(id, Reply::Waiting(notice.clone()), Vec::new());
        }
        notice
    }
}

fn timed_out(cause: String) -> Failure {
    Failure::new(Severity::Transient, cause).with_kind(FailureKind::Timeout)
}

/// Lists ranks for a message, such as `ranks 1, 4`.
pub(super) fn name_ranks(ranks: &[u32]) -> String {
    let named: Vec<_> = ranks.iter().take(MAX_NAMED_RANKS).map(u32::to_string).collect();
    match ranks.len() {
        1 => format!("rank {}", named[0]),
        ..=MAX_NAMED_RANKS => format!("ranks {}", named.join(", ")),
        all => format!("ranks {} and {} more", named.join(", "), all - MAX_NAMED_RANKS),
    }
}
