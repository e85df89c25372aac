//! A shard's deadlines: it says whom a step waits for, and gives up on peers that stay away.

use std::time::{Duration, Instant};

use super::inbox::Inbox;
use super::ranks::Presence;
use super::{Activity, Shard, ShardAction};
use crate::wire::{self, Failure, Reply, Waiting};
use crate::{FailureKind, Severity};

const TICK: Duration = Duration::from_millis(250);
/// How long a step stalls before the first notice, and between two.
const NOTICE_PERIOD: Duration = Duration::from_secs(5);
const NAMED_RANKS: usize = 8;

pub struct Deadlines {
    next_tick: Instant,
    pub last_progress: Instant,
    next_notice: Instant,
    /// When a trainer's connection last ended, or the shard started.
    pub last_company: Instant,
}

impl Deadlines {
    pub fn new(now: Instant) -> Self {
        Self {
            next_tick: now + TICK,
            last_progress: now,
            next_notice: now + NOTICE_PERIOD,
            last_company: now,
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

    pub fn handle_timeout(&mut self, now: Instant) {
        if now < self.deadlines.next_tick {
            return;
        }
        self.now = now;
        self.deadlines.next_tick = now + TICK;
        if self.writing.is_some() || matches!(self.activity, Activity::Loading { .. }) {
            return self.watch_disk();
        }
        if !matches!(self.activity, Activity::Serving) {
            return;
        }
        if self.identity.is_some() && !self.is_finished() {
            return self.watch_ranks();
        }
        let is_alone = self.inboxes.values().all(Inbox::is_onlooker);
        if is_alone && now - self.deadlines.last_company >= self.limits.timeout {
            let cause = format!(
                "no trainer came for {:?}; start the job, or raise --reconnect_timeout",
                self.limits.timeout
            );
            self.end((!self.is_finished()).then(|| timed_out(cause)));
        }
    }

    /// A large checkpoint may take any time, so the disk gets no deadline. It is named instead.
    fn watch_disk(&mut self) {
        if self.now < self.deadlines.next_notice {
            return;
        }
        self.deadlines.next_notice = self.now + NOTICE_PERIOD;
        let step = match (&self.store, &self.activity) {
            (Some(store), _) => store.version(),
            (None, Activity::Loading { rollback: Some(rollback) }) => rollback.version,
            _ => 0,
        };
        let for_whom = wire::one_line(&format!("the disk under {:?}", self.folder));
        let notice = Waiting {
            step,
            for_whom,
            seconds: (self.now - self.deadlines.last_progress).as_secs(),
        };
        tracing::warn!("{notice}");
        let message = Reply::Waiting(notice).with_body(Vec::new());
        let waiting = self.inboxes.iter().filter(|(_, inbox)| inbox.whole.is_some());
        self.actions.extend(waiting.map(|(&id, _)| ShardAction::Send(id, message.clone())));
    }

    fn watch_ranks(&mut self) {
        let Some(step) = self.store.as_ref().map(|store| store.version()) else { return };
        let is_lost = |presence| matches!(presence, Presence::AwaySince(since) if self.now - since >= self.limits.timeout);
        let lost: Vec<_> = self
            .ranks
            .iter()
            .filter(|(_, seat)| is_lost(seat.presence))
            .map(|(rank, _)| rank)
            .collect();
        if !lost.is_empty() {
            let cause = format!(
                "{} stayed away for {:?} at step {step}; start the whole job again to resume, or raise --reconnect_timeout",
                name_ranks(&lost),
                self.limits.timeout
            );
            return self.abort(timed_out(cause));
        }
        if self.now >= self.deadlines.next_notice {
            self.deadlines.next_notice = self.now + NOTICE_PERIOD;
            self.give_notice(step);
        }
    }

    fn give_notice(&mut self, step: u64) {
        let (mut waiting, mut busy, mut absent) = (Vec::new(), Vec::new(), Vec::new());
        for (rank, seat) in self.ranks.iter() {
            match (seat.presence, seat.closed_as) {
                (Presence::Connected(id), Some(_)) => waiting.push(id),
                (Presence::Connected(_), None) => busy.push(rank),
                (Presence::AwaySince(_), _) => absent.push(rank),
            }
        }
        let groups = [(&absent, "not connected"), (&busy, "connected")];
        let groups = groups.iter().filter(|(ranks, _)| !ranks.is_empty());
        let for_whom: Vec<_> =
            groups.map(|(ranks, how)| format!("{} ({how})", name_ranks(ranks))).collect();
        let seconds = (self.now - self.deadlines.last_progress).as_secs();
        let notice = Waiting { step, for_whom: for_whom.join(" and "), seconds };
        if !absent.is_empty() {
            tracing::warn!("{notice}");
        }
        let message = Reply::Waiting(notice).with_body(Vec::new());
        self.actions.extend(waiting.into_iter().map(|id| ShardAction::Send(id, message.clone())));
    }
}

fn timed_out(cause: String) -> Failure {
    Failure::new(Severity::Transient, cause).with_kind(FailureKind::Timeout)
}

fn name_ranks(ranks: &[u32]) -> String {
    let named: Vec<_> = ranks.iter().take(NAMED_RANKS).map(u32::to_string).collect();
    match ranks.len() {
        1 => format!("rank {}", named[0]),
        ..=NAMED_RANKS => format!("ranks {}", named.join(", ")),
        all => format!("ranks {} and {} more", named.join(", "), all - NAMED_RANKS),
    }
}

#[cfg(test)]
mod tests {
    use outrigger_transport::{ConnectionId, Event};

    use super::super::Limits;
    use super::*;
    use crate::wire::Request;

    #[test]
    fn a_request_that_waits_for_the_disk_is_told_so() {
        let (start, id) = (Instant::now(), ConnectionId(1));
        let mut shard = Shard::new(
            "slow".into(),
            Limits { timeout: Duration::MAX, memory: 0 },
            Default::default(),
            start,
        );
        let head = Request::Describe(Default::default()).with_body(Vec::new()).into_parts().0;
        for event in [
            Event::Connected { incarnation: 0 },
            Event::Head { head, body_len: 0 },
            Event::Body(Vec::new()),
        ] {
            shard.handle_event(id, event, start);
        }
        (1..=12).for_each(|second| shard.handle_timeout(start + Duration::from_secs(second)));
        let notice = |action| match action {
            ShardAction::Send(_, message) => match Reply::from_head(message.head()) {
                Some(Reply::Waiting(notice)) => Some(notice.to_string()),
                _ => None,
            },
            _ => None,
        };
        let notices: Vec<_> =
            std::iter::from_fn(|| shard.poll_action()).filter_map(notice).collect();
        assert_eq!(
            notices,
            [5, 10]
                .map(|seconds| format!("step 0 has waited {seconds}s for the disk under \"slow\""))
        );
    }
}
