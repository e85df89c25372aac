//! Who has each rank, and what each rank has pushed for the present version.

use std::collections::BTreeMap;
use std::mem;
use std::ops::{Index, IndexMut, Range};
use std::time::Instant;

use outrigger_transport::ConnectionId;

use crate::StepKind;
use crate::store::{RankPush, RowHints};
use crate::wire::{Close, Worker};

/// What a shard knows of one rank of its job.
pub struct RankSlot {
    /// The session id of the trainer that has the rank. A restarted shard has forgotten it.
    pub session_id: Option<u64>,
    /// The last connection that had the rank. Connection ids rise in the order of accepting.
    pub newest_connection: Option<ConnectionId>,
    pub connection: RankConnection,
    /// What has arrived of the rank's push for the present version.
    pub push: RankPush,
    /// The kind of step, from the push's closing message. The push counts only once this is set.
    pub closed_as: Option<StepKind>,
    /// By table, where the rank's latest pull found its rows. A push of the same keys reuses that.
    pub hints: BTreeMap<usize, RowHints>,
    pub said_goodbye: bool,
    /// The closing message of the rank's latest push, for what it says about checkpoints.
    pub close: Close,
    /// The rank's connections that a damaged frame ended, since its trainer was last told of them.
    pub unreported_damaged_frames: u32,
}

/// Whether some connection holds a rank.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RankConnection {
    Connected(ConnectionId),
    AwaySince(Instant),
}

/// One slot for each rank of the job. Indexing panics for a rank outside the job, so what a peer
/// has sent goes through `of_worker`.
#[derive(Default)]
pub struct RankTable(Vec<RankSlot>);

impl RankSlot {
    pub fn take_push(&mut self) -> RankPush {
        self.closed_as = None;
        mem::take(&mut self.push)
    }

    pub fn disconnect(&mut self, id: ConnectionId, now: Instant) {
        assert_eq!(self.connection, RankConnection::Connected(id), "one connection holds a rank");
        self.connection = RankConnection::AwaySince(now);
    }
}

impl RankTable {
    pub fn new(trainers: u32, now: Instant) -> Self {
        let empty = |_| RankSlot {
            session_id: None,
            newest_connection: None,
            connection: RankConnection::AwaySince(now),
            push: RankPush::default(),
            closed_as: None,
            hints: BTreeMap::new(),
            said_goodbye: false,
            close: Close::default(),
            unreported_damaged_frames: 0,
        };
        Self((0..trainers).map(empty).collect())
    }

    /// The ranks of a worker. There are none if the job has no such worker.
    pub fn of_worker(&self, worker: Worker) -> Range<u32> {
        worker.ranks(self.0.len() as u32)
    }

    pub fn iter(&self) -> impl Iterator<Item = (u32, &RankSlot)> {
        (0..).zip(&self.0)
    }

    pub fn have_all_pushed(&self) -> bool {
        self.0.iter().all(|slot| slot.closed_as.is_some())
    }

    pub fn pushes_mut(&mut self) -> impl Iterator<Item = &mut RankPush> {
        self.0.iter_mut().map(|slot| &mut slot.push)
    }

    /// Takes every rank's push, in rank order.
    pub fn take_pushes(&mut self) -> Vec<RankPush> {
        self.0.iter_mut().map(RankSlot::take_push).collect()
    }
}

impl Index<u32> for RankTable {
    type Output = RankSlot;

    fn index(&self, rank: u32) -> &RankSlot {
        &self.0[rank as usize]
    }
}

impl IndexMut<u32> for RankTable {
    fn index_mut(&mut self, rank: u32) -> &mut RankSlot {
        &mut self.0[rank as usize]
    }
}
