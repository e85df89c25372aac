//! Who has each rank, and what each has pushed for the present version.

use std::mem;
use std::time::Instant;

use outrigger_transport::ConnectionId;

use crate::store::RankPush;
use crate::wire::StepKind;

pub struct RankSlot {
    /// The trainer that has the rank. A restart forgets it.
    pub session_id: Option<u64>,
    /// The last connection that had the rank. Ids rise in the order of accepting.
    pub newest_connection: Option<ConnectionId>,
    pub presence: Presence,
    pub push: RankPush,
    /// Set by the push's closing message. Only then does it count.
    pub closed_as: Option<StepKind>,
    pub said_goodbye: bool,
    /// Those that the rank has not been told of.
    pub damaged_frames: u32,
}

#[derive(Clone, Copy)]
pub enum Presence {
    Connected(ConnectionId),
    AwaySince(Instant),
}

#[derive(Default)]
pub struct RankTable(Vec<RankSlot>);

impl RankSlot {
    pub fn drop_push(&mut self) -> RankPush {
        self.closed_as = None;
        mem::take(&mut self.push)
    }
}

impl RankTable {
    pub fn new(trainers: u32, now: Instant) -> Self {
        let empty = |_| RankSlot {
            session_id: None,
            newest_connection: None,
            presence: Presence::AwaySince(now),
            push: RankPush::default(),
            closed_as: None,
            said_goodbye: false,
            damaged_frames: 0,
        };
        Self((0..trainers).map(empty).collect())
    }

    pub fn get_mut(&mut self, rank: u32) -> Option<&mut RankSlot> {
        self.0.get_mut(rank as usize)
    }

    pub fn iter(&self) -> impl Iterator<Item = (u32, &RankSlot)> {
        (0..).zip(&self.0)
    }

    pub fn leave(&mut self, rank: u32, now: Instant) {
        if let Some(seat) = self.get_mut(rank) {
            seat.presence = Presence::AwaySince(now);
        }
    }

    /// Every rank's push, in rank order.
    pub fn take_pushes(&mut self) -> Vec<RankPush> {
        self.0.iter_mut().map(RankSlot::drop_push).collect()
    }
}
