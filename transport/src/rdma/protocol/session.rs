//! Both directions of one connection, and the credits that tie them together.
//!
//! Credits and receipts are handled as packets complete, ahead of the frames that wait. So a head
//! that is left unanswered stops one direction only.

use std::mem;
use std::ops::Range;

use super::inbound::{Inbound, Unreported};
use super::outbound::Outbound;
use super::packet::{self, PREFIX_LEN, Packet};
use super::{Completion, MAX_SENDS, RING_LEN, WINDOW, Wire};
use crate::rdma::RdmaError;
use crate::{BitFlipper, BufMut, Full, Message, Received};

/// Credits are normally returned in data packets. Once this many are owed, or this many bytes of
/// the ring, they go in a receipt of their own.
const RECEIPT_AFTER_PACKETS: usize = WINDOW / 4;
const RECEIPT_AFTER_BYTES: usize = RING_LEN / 4;
/// Heartbeats may use only this many credits, so that a peer that is not reading leaves the others
/// for messages.
const HEARTBEAT_WINDOW: usize = WINDOW / 2;
const _: () = assert!(RECEIPT_AFTER_PACKETS < HEARTBEAT_WINDOW);

/// The protocol state of one RDMA connection: its two directions and its credits.
#[derive(Default)]
pub struct RdmaSession {
    outbound: Outbound,
    inbound: Inbound,
    /// The slot of the staging area that the last receipt used. The wire holds at most `MAX_SENDS`
    /// requests, so a slot is free again when its turn comes round.
    receipt_slot: usize,
    state: SessionState,
    /// Whether a heartbeat should be sent. It stays set while credit is short, because the peer may
    /// have read everything, with its receipt still on the way.
    heartbeat_due: bool,
    /// Whether a packet has arrived since `receive` last returned.
    has_activity: bool,
    bit_flipper: Option<BitFlipper>,
}

/// How far the two sides are in their first exchange of packets.
///
/// The listener's queue pair is ready before the dialler's, and iWARP lets only the dialler send
/// first. So the dialler greets with a heartbeat, the listener answers with one, and messages wait
/// until then.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum SessionState {
    /// Nothing has been sent or received.
    #[default]
    Idle,
    /// This side is the dialler, and waits for the listener's answer.
    Greeting,
    /// A packet has arrived, so messages may be sent.
    Open,
}

impl RdmaSession {
    pub fn new(bit_flipper: Option<BitFlipper>) -> Self {
        Self { bit_flipper, ..Self::default() }
    }

    /// Sends the dialler's first packet, or repeats it, unless the listener has answered.
    pub fn greet(&mut self, wire: &mut impl Wire) {
        if !self.is_open() {
            self.state = SessionState::Greeting;
            self.send_heartbeat(wire);
        }
    }

    pub fn is_open(&self) -> bool {
        self.state == SessionState::Open
    }

    pub fn has_room(&self) -> bool {
        self.outbound.has_room()
    }

    /// Whether all that was queued has been posted, and the peer has read every offer.
    pub fn is_flushed(&self) -> bool {
        self.outbound.is_empty() && (self.is_open() || !self.heartbeat_due)
    }

    pub fn is_awaiting_buffers(&self) -> bool {
        self.inbound.is_awaiting_buffers()
    }

    pub fn send(&mut self, message: Message) -> Result<(), Full> {
        self.outbound.push(message)
    }

    pub fn heartbeat(&mut self) {
        self.heartbeat_due = true;
    }

    pub fn land(&mut self, buffers: Vec<BufMut>) {
        self.inbound.land(buffers);
    }

    /// The buffers given to `land`, once the wire has given up the targets of unfinished READs.
    pub fn into_unfilled(self, unfinished: impl IntoIterator<Item = BufMut>) -> Vec<BufMut> {
        self.inbound.into_unfilled(unfinished)
    }

    /// Handles a finished work request.
    pub fn complete(&mut self, done: Completion, wire: &mut impl Wire) -> Result<(), RdmaError> {
        match done {
            Completion::Read(mut target) => {
                self.flip_on_request(&mut target);
                self.inbound.push_completed_read(target);
            }
            Completion::Received { mut slot, len } => {
                self.flip_on_request(slot.get_mut(..len).unwrap_or_default());
                let packet = Packet::parse(slot, len)?;
                if let Some(contents) = packet.ring_range() {
                    self.flip_on_request(&mut wire.ring()[contents]);
                }
                self.outbound.acknowledge(packet.consumed)?;
                self.has_activity = true;
                let is_first_greeting = self.state == SessionState::Idle;
                self.state = SessionState::Open;
                if is_first_greeting {
                    self.send_heartbeat(wire);
                }
                if packet.is_empty() {
                    wire.receive(packet.into_slot());
                } else {
                    self.inbound.push_packet(packet)?;
                }
            }
        }
        Ok(())
    }

    fn flip_on_request(&self, arrived: &mut [u8]) {
        if let Some(flipper) = &self.bit_flipper {
            flipper.apply(arrived);
        }
    }

    /// The next head, body or sign of activity. Do not call this again after an error.
    pub fn receive(&mut self, wire: &mut impl Wire) -> Result<Option<Received>, RdmaError> {
        if self.is_awaiting_buffers() {
            return Ok(None);
        }
        let received = self.inbound.poll(wire)?;
        // The receipt cannot wait for `flush`: the caller may go away with the body, while the
        // sender still waits to hear that it was read.
        self.send_receipt(wire);
        let has_activity = mem::take(&mut self.has_activity);
        if received.is_none() && has_activity {
            return Ok(Some(Received::Activity));
        }
        Ok(received)
    }

    /// Posts all that the credits allow.
    pub fn flush(&mut self, wire: &mut impl Wire) -> Result<(), RdmaError> {
        if !self.is_open() {
            return Ok(());
        }
        // Any frame shows the peer that this side is alive.
        if self.outbound.has_frames() {
            self.heartbeat_due = false;
        }
        if self.heartbeat_due {
            self.send_heartbeat(wire);
        }
        while self.outbound.has_frames()
            && wire.can_send()
            && let Some(room) = self.outbound.packet_room(WINDOW)
        {
            let contents = self.outbound.encode_frames(room, wire)?;
            self.post(contents, wire);
        }
        self.send_receipt(wire);
        Ok(())
    }

    fn send_heartbeat(&mut self, wire: &mut impl Wire) {
        if wire.can_send()
            && let Some(room) = self.outbound.packet_room(HEARTBEAT_WINDOW)
        {
            self.heartbeat_due = false;
            let contents = self.outbound.encode_heartbeat(room, wire);
            self.post(contents, wire);
        }
    }

    /// Returns credits in a packet of their own, if the peer is waiting for them or enough are
    /// owed.
    fn send_receipt(&mut self, wire: &mut impl Wire) {
        let Unreported { packets, bytes, has_offers } = self.inbound.unreported;
        let is_due = has_offers || packets >= RECEIPT_AFTER_PACKETS || bytes >= RECEIPT_AFTER_BYTES;
        if is_due && wire.can_send() {
            self.receipt_slot = (self.receipt_slot + 1) % MAX_SENDS;
            let end = RING_LEN + (self.receipt_slot + 1) * PREFIX_LEN;
            self.post(end..end, wire);
        }
    }

    /// Sends a packet, with the current count of consumed packets in its prefix.
    fn post(&mut self, contents: Range<usize>, wire: &mut impl Wire) {
        self.inbound.unreported = Unreported::default();
        packet::send(contents, self.inbound.consumed, wire);
    }
}
