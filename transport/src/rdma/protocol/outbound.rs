//! Cuts a queue of messages into packets, and keeps offered buffers until the peer has read them.

use std::collections::VecDeque;

use super::packet::Draft;
use super::{LARGE, Wire};
use crate::frame::{HEADER_LEN, Header, Kind};
use crate::rdma::Failure;
use crate::{Buf, Full, Message, QUEUE_BYTES};

/// The payload of an offered frame. The receiver checks one while the next ones arrive.
const OFFERED_FRAME_LEN: usize = 256 << 10;
/// A packet leaves once it offers this much, so that the peer reads while we checksum.
const OFFERED_PER_PACKET: usize = 1 << 20;
/// What an idle queue may keep allocated.
const IDLE_ENTRIES: usize = 64;

#[derive(Default)]
pub struct Outbound {
    queue: VecDeque<Message>,
    queued_bytes: u64,
    /// The head that is being cut, and how much of it has left.
    head: Vec<u8>,
    head_sent: usize,
    /// The body that is being cut, without empty buffers.
    body: VecDeque<Buf>,
    body_remaining: u64,
    /// What each packet offered that the peer has not consumed yet, oldest first.
    unconsumed: VecDeque<Vec<Buf>>,
    offered_bytes: u64,
    consumed: u32,
    sequence: u16,
    /// Until then, large buffers are copied too.
    pub may_offer: bool,
}

impl Outbound {
    pub fn has_room(&self) -> bool {
        self.queued_bytes + self.body_remaining + self.offered_bytes < QUEUE_BYTES
    }

    pub fn has_frames(&self) -> bool {
        self.head_sent < self.head.len() || self.body_remaining > 0 || !self.queue.is_empty()
    }

    pub fn is_empty(&self) -> bool {
        !self.has_frames() && self.offered_bytes == 0
    }

    pub fn unconsumed_packets(&self) -> usize {
        self.unconsumed.len()
    }

    pub fn push(&mut self, message: Message) -> Result<(), Full> {
        if !self.has_room() {
            return Err(Full(message));
        }
        self.queued_bytes += message.footprint();
        self.queue.push_back(message);
        Ok(())
    }

    /// Takes the peer's count of consumed packets, and lets go of what they offered.
    pub fn acknowledge(&mut self, consumed: u32) -> Result<(), Failure> {
        let newly = consumed.wrapping_sub(self.consumed) as usize;
        if newly > self.unconsumed.len() {
            return Err(Failure::Protocol("a receipt for packets that were never sent"));
        }
        self.consumed = consumed;
        for buffer in self.unconsumed.drain(..newly).flatten() {
            self.offered_bytes -= buffer.len() as u64;
        }
        Ok(())
    }

    /// Fills a packet with a heartbeat.
    pub fn cut_heartbeat(&mut self, draft: &mut Draft) {
        let header = self.header(Kind::Heartbeat, &[]);
        draft.extend(HEADER_LEN).copy_from_slice(&header.encode());
        self.unconsumed.push_back(Vec::new());
    }

    /// Fills a packet with as many frames as fit.
    pub fn cut_frames(&mut self, draft: &mut Draft, wire: &mut impl Wire) -> Result<(), Failure> {
        let (mut offered, offered_before) = (Vec::new(), self.offered_bytes);
        loop {
            let room = draft.frame_room();
            if self.head_sent < self.head.len() && room > 0 {
                let part = &self.head[self.head_sent..self.head.len().min(self.head_sent + room)];
                draft.extend(part.len()).copy_from_slice(part);
                self.head_sent += part.len();
            } else if self.body.front().is_some_and(|buffer| self.is_offered(buffer)) {
                let in_this_packet = (self.offered_bytes - offered_before) as usize;
                if !draft.has_offer_room() || in_this_packet >= OFFERED_PER_PACKET {
                    break;
                }
                offered.push(self.offer_body_frame(draft, wire)?);
            } else if room <= HEADER_LEN {
                break;
            } else if self.body_remaining > 0 {
                self.copy_body_frame(draft);
            } else if let Some(message) = self.queue.pop_front() {
                self.start_message(message, draft);
            } else {
                break;
            }
        }
        self.unconsumed.push_back(offered);
        if !self.has_frames() {
            self.queue.shrink_to(IDLE_ENTRIES);
            self.body.shrink_to(IDLE_ENTRIES);
        }
        Ok(())
    }

    fn is_offered(&self, buffer: &Buf) -> bool {
        self.may_offer && buffer.len() >= LARGE
    }

    fn start_message(&mut self, message: Message, draft: &mut Draft) {
        self.queued_bytes -= message.footprint();
        self.body_remaining = message.body_len();
        let (head, mut body) = message.into_parts();
        body.retain(|buffer| !buffer.is_empty());
        let header = self.header(Kind::Head, &head);
        draft.extend(HEADER_LEN).copy_from_slice(&header.encode());
        (self.head, self.head_sent, self.body) = (head, 0, body.into());
    }

    fn copy_body_frame(&mut self, draft: &mut Draft) {
        let room = draft.frame_room() - HEADER_LEN;
        let mut len = 0;
        for buffer in self.body.iter().take_while(|buffer| !self.is_offered(buffer)) {
            len = room.min(len + buffer.len());
            if len == room {
                break;
            }
        }
        let (header, payload) = draft.extend(HEADER_LEN + len).split_at_mut(HEADER_LEN);
        let mut copied = 0;
        while copied < len {
            let part = self.take_body(len - copied);
            payload[copied..][..part.len()].copy_from_slice(&part);
            copied += part.len();
        }
        header.copy_from_slice(&self.header(Kind::Body, payload).encode());
    }

    fn offer_body_frame(
        &mut self,
        draft: &mut Draft,
        wire: &mut impl Wire,
    ) -> Result<Buf, Failure> {
        let buffer = &self.body[0];
        let remote = wire.expose(buffer)?;
        // A short tail goes with the last frame. Alone, it would be copied.
        let is_last = buffer.len() < OFFERED_FRAME_LEN + LARGE;
        let payload = self.take_body(if is_last { usize::MAX } else { OFFERED_FRAME_LEN });
        draft.offer(&self.header(Kind::Body, &payload), remote);
        self.offered_bytes += payload.len() as u64;
        Ok(payload)
    }

    /// At most `limit` bytes off the body's first buffer.
    fn take_body(&mut self, limit: usize) -> Buf {
        let mut part = self.body.pop_front().expect("some of the body remains");
        if part.len() > limit {
            self.body.push_front(part.slice(limit..part.len()));
            part = part.slice(0..limit);
        }
        self.body_remaining -= part.len() as u64;
        part
    }

    fn header(&mut self, kind: Kind, payload: &[u8]) -> Header {
        let (sequence, remaining) = (self.sequence, self.body_remaining);
        self.sequence = sequence.wrapping_add(1);
        let payload_crc = crc32fast::hash(payload);
        Header { kind, sequence, payload_len: payload.len(), remaining, payload_crc }
    }
}
