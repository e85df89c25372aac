//! A shard's account of itself, which it gives whatever it is doing.

use std::time::{Duration, Instant};

use outrigger_transport::ConnectionId;
use prost::Message as _;

use super::metrics::RankMetrics;
use super::ranks::{Presence, RankSlot};
use super::{Activity, Served, Shard};
use crate::store::KeyedRows;
use crate::wire::status::{self, Rank, SparseTable, Stage};
use crate::wire::{self, Reply, Request, Status};

impl Shard {
    pub(super) fn report(&mut self, id: ConnectionId) -> Served {
        let status = self.allocator.pool.copy(&self.status(self.now).encode_to_vec())?;
        self.answer(id, Reply::Status(Default::default()), vec![status])
    }

    pub fn status(&self, now: Instant) -> Status {
        let (metrics, identity) = (&self.metrics, self.identity.as_deref());
        let sparse = || {
            let store = self.store.iter();
            store.flat_map(|store| {
                let tables = store.identity.job.tables.iter().enumerate();
                tables.filter_map(|(index, table)| Some((index, table, store.sparse(index)?)))
            })
        };
        let index_bytes: usize =
            sparse().flat_map(|(.., table)| table.sets()).map(KeyedRows::index_bytes).sum();
        let tables = sparse().map(|(index, table, rows)| SparseTable {
            name: printable(index, &table.name),
            rows: rows.len() as u64,
        });
        let ranks = self.ranks.iter().zip(&metrics.ranks).map(|((_, seat), it)| rank(seat, it));
        Status {
            stage: self.stage().into(),
            cause: match &self.activity {
                Activity::Ended(Some(failure)) => wire::one_line(&failure.cause),
                _ => String::new(),
            },
            folder: wire::one_line(&self.folder),
            position: identity.map(|identity| identity.position),
            run: identity.map_or(0, |identity| identity.run),
            progress: self.store.as_ref().map(|store| store.progress),
            checkpoint: self.checkpoints.last().copied(),
            waited: micros(now - self.deadlines.last_progress),
            step_time: (metrics.step_seconds * 1e6) as u64,
            checkpoint_time: micros(metrics.checkpoint_time),
            memory: (self.allocator.pool.allocated_bytes() + index_bytes) as u64,
            tables: tables.collect(),
            ranks: ranks.collect(),
            steps: metrics.steps,
            time_waiting: micros(metrics.time_waiting),
            received_bytes: metrics.received_bytes,
            sent_bytes: metrics.sent_bytes,
            checkpoints_written: metrics.checkpoints_written,
            rollbacks: metrics.rollbacks,
            reconnects: metrics.reconnects,
            damaged_frames: metrics.damaged_frames,
            refused_connections: metrics.refused_connections,
        }
    }

    fn stage(&self) -> Stage {
        match self.activity {
            Activity::Ended(Some(_)) => Stage::Aborted,
            Activity::Loading { .. } => Stage::Loading,
            _ if self.identity.is_none() => Stage::Vacant,
            _ if self.is_finished() => Stage::Finished,
            Activity::Applying(_) | Activity::Sorting(_) => Stage::Applying,
            _ if self.writing.is_some() && self.is_write_awaited() => Stage::Saving,
            _ => Stage::Serving,
        }
    }

    fn is_write_awaited(&self) -> bool {
        self.ranks.iter().all(|(_, seat)| seat.closed_as.is_some())
            || self.inboxes.values().any(|inbox| matches!(inbox.whole, Some((Request::List(_), _))))
    }
}

fn rank(seat: &RankSlot, metrics: &RankMetrics) -> Rank {
    let presence = match (seat.presence, seat.session_id) {
        (Presence::Connected(_), _) => status::Presence::Connected,
        (Presence::AwaySince(_), Some(_)) => status::Presence::Gone,
        (Presence::AwaySince(_), None) => status::Presence::NeverCame,
    };
    Rank {
        presence: presence.into(),
        host: metrics.host.map(|host| host.to_canonical().to_string()).unwrap_or_default(),
        has_pushed: seat.closed_as.is_some(),
        lateness: (metrics.seconds_late * 1e6) as u64,
        last_share: metrics.last_share as f32,
    }
}

/// A name that had to be changed gets its table's number, so that two stay apart.
fn printable(index: usize, name: &str) -> String {
    let line = wire::one_line(name);
    if line == name { line } else { wire::one_line(&format!("#{index} {line}")) }
}

fn micros(time: Duration) -> u64 {
    time.as_micros() as u64
}

#[cfg(test)]
mod tests {
    use outrigger_transport::{Disconnect, Event};

    use super::super::{Limits, ShardAction};
    use super::*;
    use crate::checkpoint::DiskDone;
    use crate::fixtures::initial_store;

    /// Connects, asks, and gives the stage in the answer.
    fn ask(shard: &mut Shard, id: usize, now: Instant) -> Stage {
        let head = Request::Status(Default::default()).with_body(Vec::new()).into_parts().0;
        let connected = Event::Connected { incarnation: 0 };
        for event in [connected, Event::Head { head, body_len: 0 }, Event::Body(Vec::new())] {
            shard.handle_event(ConnectionId(id), event, now);
        }
        let Some(ShardAction::Send(_, message)) = shard.actions.drain(..).next_back() else {
            panic!("no answer")
        };
        Status::decode(&message.body()[0][..]).unwrap().stage()
    }

    #[test]
    fn onlookers_are_answered_during_a_load_and_keep_no_finished_shard_alive() {
        let start = Instant::now();
        let at = |seconds| start + Duration::from_secs(seconds);
        let limits = Limits { timeout: Duration::from_secs(10), memory: 0 };
        let mut shard = Shard::new(String::new(), limits, Default::default(), start);
        assert_eq!(ask(&mut shard, 1, start), Stage::Loading);

        let mut store = initial_store();
        store.progress.is_last = true;
        shard.handle_disk(DiskDone::Loaded { store, checkpoints: [0].into() }, start);
        // The first stays, and the second leaves just before the deadline.
        assert_eq!(ask(&mut shard, 2, at(9)), Stage::Finished);
        let lost = Event::Lost { cause: Disconnect::Closed, unfilled: Vec::new() };
        shard.handle_event(ConnectionId(2), lost, at(9));
        shard.handle_timeout(at(9));
        assert!(shard.actions.is_empty());
        shard.handle_timeout(at(10));
        assert!(matches!(
            shard.actions.make_contiguous(),
            [
                ShardAction::Send(ConnectionId(1), _),
                ShardAction::CloseGently(_),
                ShardAction::Exit(Ok(()))
            ]
        ));
    }

    #[test]
    fn an_echo_is_answered_during_a_load() {
        let (now, id) = (Instant::now(), ConnectionId(1));
        let limits = Limits { timeout: Duration::MAX, memory: 0 };
        let mut shard = Shard::new(String::new(), limits, Default::default(), now);
        let head = Request::Echo(Default::default()).with_body(Vec::new()).into_parts().0;
        let connected = Event::Connected { incarnation: 0 };
        for event in [connected, Event::Head { head, body_len: 0 }, Event::Body(Vec::new())] {
            shard.handle_event(id, event, now);
        }
        // A request that still waited would now be told of the disk, which `echo` does not expect.
        shard.handle_timeout(now + Duration::from_secs(6));
        let answers = shard.actions.iter().filter_map(|action| match action {
            ShardAction::Send(_, message) => Reply::from_head(message.head()),
            _ => None,
        });
        assert_eq!(Vec::from_iter(answers), [Reply::Echoed(Default::default())]);
    }
}
