//! Both directions of one connection, and the credits that tie them together.
//!
//! Credits and receipts are handled as packets complete, ahead of the frames that wait. So a head
//! that is left unanswered stops one direction only.

use std::mem;

use super::inbound::Inbound;
use super::outbound::Outbound;
use super::packet::{PREFIX_LEN, Packet, PacketBuilder};
use super::{Completion, Ring, WINDOW, Wire};
use crate::rdma::RdmaError;
use crate::{BufMut, Full, Message, Received};

/// Credits are normally returned in data packets. Once this many are owed, they go in a receipt of
/// their own.
const RECEIPT_AFTER: u32 = WINDOW as u32 / 4;
/// Heartbeats may use only this many credits, so that a peer that is not reading leaves the others
/// for messages.
const HEARTBEAT_WINDOW: usize = WINDOW / 2;
const _: () = assert!(RECEIPT_AFTER < HEARTBEAT_WINDOW as u32);

/// The protocol state of one RDMA connection: its two directions, its credits and its free slots.
#[derive(Default)]
pub struct RdmaSession {
    outbound: Outbound,
    inbound: Inbound,
    free_packets: Vec<BufMut>,
    free_receipts: Vec<BufMut>,
    /// How many data packets have been posted and have not completed.
    packets_in_flight: usize,
    /// The count of consumed packets that the peer was last told.
    reported_consumed: u32,
    state: SessionState,
    /// Whether a heartbeat should be sent. It stays set while credit is short, because the peer may
    /// have read everything, with its receipt still on the way.
    heartbeat_due: bool,
    /// Whether a packet has arrived since `receive` last returned.
    has_activity: bool,
}

/// How far the two sides are in their first exchange of packets.
///
/// iWARP lets only the dialler send first, and siw may leave that first packet unread. So the
/// dialler greets with heartbeats, the listener answers with one, and messages wait until then.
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
    /// Posts the receives. Call it before the queue pair connects.
    pub fn start(&mut self, ring: Ring, wire: &mut impl Wire) {
        for slot in ring.receives {
            wire.receive(slot);
        }
        self.free_packets = ring.packets;
        self.free_receipts = ring.receipts;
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

    /// Allows one-sided transfers in both directions.
    pub fn trust_peer(&mut self) {
        self.outbound.may_offer = true;
        self.inbound.may_read = true;
    }

    pub fn has_room(&self) -> bool {
        self.outbound.has_room()
    }

    /// Whether the device and the peer have finished with all that was queued.
    pub fn is_flushed(&self) -> bool {
        let owes_heartbeat = self.heartbeat_due && self.has_credit(HEARTBEAT_WINDOW);
        self.outbound.is_empty() && self.packets_in_flight == 0 && !owes_heartbeat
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
            Completion::Sent(slot) if slot.len() == PREFIX_LEN => self.free_receipts.push(slot),
            Completion::Sent(slot) => {
                self.packets_in_flight -= 1;
                self.free_packets.push(slot);
            }
            Completion::Read(target) => self.inbound.push_completed_read(target),
            Completion::Received { slot, len } => {
                let packet = Packet::parse(slot, len)?;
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
            && let Some(mut builder) = self.start_packet(WINDOW)
        {
            self.outbound.encode_frames(&mut builder, wire)?;
            self.send_packet(builder, wire);
        }
        self.send_receipt(wire);
        Ok(())
    }

    /// Whether fewer than `window` data packets are waiting for the peer to consume them.
    fn has_credit(&self, window: usize) -> bool {
        self.outbound.unconsumed_packets() < window
    }

    /// Starts a data packet, if there is a credit within `window` and a free slot.
    fn start_packet(&mut self, window: usize) -> Option<PacketBuilder> {
        if !self.has_credit(window) {
            return None;
        }
        self.free_packets.pop().map(PacketBuilder::new)
    }

    fn send_heartbeat(&mut self, wire: &mut impl Wire) {
        if let Some(mut builder) = self.start_packet(HEARTBEAT_WINDOW) {
            self.heartbeat_due = false;
            self.outbound.encode_heartbeat(&mut builder);
            self.send_packet(builder, wire);
        }
    }

    fn send_packet(&mut self, builder: PacketBuilder, wire: &mut impl Wire) {
        self.packets_in_flight += 1;
        self.post(builder, wire);
    }

    /// Returns credits in a packet of their own, if the peer is waiting for them or enough are
    /// owed.
    fn send_receipt(&mut self, wire: &mut impl Wire) {
        let owed = self.inbound.consumed.wrapping_sub(self.reported_consumed);
        let is_due = self.inbound.peer_awaits_receipt || owed >= RECEIPT_AFTER;
        if is_due && let Some(slot) = self.free_receipts.pop() {
            self.post(PacketBuilder::new(slot), wire);
        }
    }

    /// Sends a packet, with the current count of consumed packets in its prefix.
    fn post(&mut self, builder: PacketBuilder, wire: &mut impl Wire) {
        self.reported_consumed = self.inbound.consumed;
        self.inbound.peer_awaits_receipt = false;
        let (slot, len) = builder.seal(self.reported_consumed);
        wire.send(slot, len);
    }
}
