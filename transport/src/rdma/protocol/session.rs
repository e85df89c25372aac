//! Both directions of one connection, and the credits that tie them together.
//!
//! Credits and receipts are handled as packets complete, ahead of the frames that wait. So a head
//! that is left unanswered stops one direction only.

use std::mem;

use super::inbound::Inbound;
use super::outbound::Outbound;
use super::packet::{Draft, PREFIX_LEN, Packet};
use super::{Completion, Ring, WINDOW, Wire};
use crate::rdma::Failure;
use crate::{BufMut, Full, Message, Received};

/// Credits ride on data packets. With this many owed, they go in a receipt of their own.
const RECEIPT_AFTER: u32 = WINDOW as u32 / 4;
/// Heartbeats to a peer that is not reading stop here, and leave the other credits for messages.
const HEARTBEAT_WINDOW: usize = WINDOW / 2;
const _: () = assert!(RECEIPT_AFTER < HEARTBEAT_WINDOW as u32);

#[derive(Default)]
pub struct Session {
    outbound: Outbound,
    inbound: Inbound,
    free_packets: Vec<BufMut>,
    free_receipts: Vec<BufMut>,
    packets_in_flight: usize,
    /// The count of consumed packets that the peer was last told.
    reported: u32,
    stage: Stage,
    /// Stays set while credit is short: the peer may have read everything, its receipt on the way.
    heartbeat_due: bool,
    /// The peer has shown life since `receive` last said so.
    heard: bool,
}

/// iWARP lets only the dialler send first, and siw may sit on that first packet. So the dialler
/// greets with heartbeats, the listener answers with one, and messages wait until then.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Stage {
    #[default]
    Silent,
    Greeting,
    Open,
}

impl Session {
    /// Posts the receives. Call it before the queue pair connects.
    pub fn start(&mut self, ring: Ring, wire: &mut impl Wire) {
        ring.receives.into_iter().for_each(|slot| wire.receive(slot));
        (self.free_packets, self.free_receipts) = (ring.packets, ring.receipts);
    }

    /// Sends the dialler's first packet, or repeats it, unless the listener has answered.
    pub fn greet(&mut self, wire: &mut impl Wire) {
        if !self.is_open() {
            self.stage = Stage::Greeting;
            self.send_heartbeat(wire);
        }
    }

    pub fn is_open(&self) -> bool {
        self.stage == Stage::Open
    }

    /// Allows one-sided transfers in both directions.
    pub fn trust_peer(&mut self) {
        (self.outbound.may_offer, self.inbound.may_read) = (true, true);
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

    pub fn complete(&mut self, done: Completion, wire: &mut impl Wire) -> Result<(), Failure> {
        match done {
            Completion::Sent(slot) if slot.len() == PREFIX_LEN => self.free_receipts.push(slot),
            Completion::Sent(slot) => {
                self.packets_in_flight -= 1;
                self.free_packets.push(slot);
            }
            Completion::Read(target) => self.inbound.push_filled(target),
            Completion::Received { slot, len } => {
                let packet = Packet::parse(slot, len)?;
                self.outbound.acknowledge(packet.consumed)?;
                self.heard = true;
                if mem::replace(&mut self.stage, Stage::Open) == Stage::Silent {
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

    /// Do not call it again after an error.
    pub fn receive(&mut self, wire: &mut impl Wire) -> Result<Option<Received>, Failure> {
        if self.is_awaiting_buffers() {
            return Ok(None);
        }
        let received = self.inbound.poll(wire)?;
        // Not left to `flush`: the caller may go away with the body while its sender waits.
        self.send_receipt(wire);
        Ok(received.or(mem::take(&mut self.heard).then_some(Received::Activity)))
    }

    /// Posts all that the credits allow.
    pub fn flush(&mut self, wire: &mut impl Wire) -> Result<(), Failure> {
        if !self.is_open() {
            return Ok(());
        }
        self.heartbeat_due &= !self.outbound.has_frames();
        if self.heartbeat_due {
            self.send_heartbeat(wire);
        }
        while self.outbound.has_frames()
            && let Some(mut draft) = self.draft(WINDOW)
        {
            self.outbound.cut_frames(&mut draft, wire)?;
            self.send_packet(draft, wire);
        }
        self.send_receipt(wire);
        Ok(())
    }

    fn has_credit(&self, window: usize) -> bool {
        self.outbound.unconsumed_packets() < window
    }

    fn draft(&mut self, window: usize) -> Option<Draft> {
        let has_credit = self.has_credit(window);
        self.free_packets.pop_if(|_| has_credit).map(Draft::new)
    }

    fn send_heartbeat(&mut self, wire: &mut impl Wire) {
        if let Some(mut draft) = self.draft(HEARTBEAT_WINDOW) {
            self.heartbeat_due = false;
            self.outbound.cut_heartbeat(&mut draft);
            self.send_packet(draft, wire);
        }
    }

    fn send_packet(&mut self, draft: Draft, wire: &mut impl Wire) {
        self.packets_in_flight += 1;
        self.post(draft, wire);
    }

    fn send_receipt(&mut self, wire: &mut impl Wire) {
        let owed = self.inbound.consumed.wrapping_sub(self.reported);
        let is_due = self.inbound.sender_waits || owed >= RECEIPT_AFTER;
        if let Some(slot) = self.free_receipts.pop_if(|_| is_due) {
            self.post(Draft::new(slot), wire);
        }
    }

    fn post(&mut self, draft: Draft, wire: &mut impl Wire) {
        self.reported = self.inbound.consumed;
        self.inbound.sender_waits = false;
        let (slot, len) = draft.seal(self.reported);
        wire.send(slot, len);
    }
}
