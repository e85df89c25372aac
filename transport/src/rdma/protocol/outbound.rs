//! Cuts a queue of messages into packets, and keeps offered buffers until the peer has read them.

use std::collections::VecDeque;

use super::packet::PacketBuilder;
use super::{MIN_REGISTERED_LEN, Wire};
use crate::frame::{FrameKind, HEADER_LEN, Header};
use crate::rdma::RdmaError;
use crate::{Buf, Full, Message, QUEUE_BYTES};

/// The payload length of an offered frame. The receiver checks one frame while the next ones
/// arrive.
const OFFERED_FRAME_LEN: usize = 256 << 10;
/// A packet is sent once it offers this many bytes, so that the peer reads while this side computes
/// the next checksums.
const OFFERED_PER_PACKET: usize = 1 << 20;
/// How many entries an idle queue may keep allocated.
const IDLE_ENTRIES: usize = 64;

/// The sending half of an RDMA session: queues messages, and turns them into frames and offers.
#[derive(Default)]
pub struct Outbound {
    queue: VecDeque<Message>,
    /// The sum of the footprints of the messages in `queue`.
    queued_bytes: u64,
    /// The current message's head.
    head: Vec<u8>,
    /// How many bytes of `head` are in packets already.
    head_sent: usize,
    /// The part of the current message's body that is in no packet yet, without empty buffers.
    body: VecDeque<Buf>,
    /// The length of `body` in bytes.
    body_remaining: u64,
    /// For each data packet that the peer has not consumed yet, oldest first, the buffers that it
    /// offered.
    unconsumed: VecDeque<Vec<Buf>>,
    /// The total length of the buffers in `unconsumed`.
    offered_bytes: u64,
    /// The last count of consumed packets that the peer reported.
    consumed: u32,
    /// The sequence number of the next frame.
    sequence: u16,
    /// Whether the peer has passed the handshake. Until then, large buffers are copied too.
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
    pub fn acknowledge(&mut self, consumed: u32) -> Result<(), RdmaError> {
        let newly_consumed = consumed.wrapping_sub(self.consumed) as usize;
        if newly_consumed > self.unconsumed.len() {
            return Err(RdmaError::Protocol("a receipt for packets that were never sent"));
        }
        self.consumed = consumed;
        for buffer in self.unconsumed.drain(..newly_consumed).flatten() {
            self.offered_bytes -= buffer.len() as u64;
        }
        Ok(())
    }

    /// Fills a packet with a heartbeat.
    pub fn encode_heartbeat(&mut self, builder: &mut PacketBuilder) {
        let header = self.header(FrameKind::Heartbeat, &[]);
        builder.extend(HEADER_LEN).copy_from_slice(&header.encode());
        self.unconsumed.push_back(Vec::new());
    }

    /// Fills a packet with as many frames as fit.
    pub fn encode_frames(
        &mut self,
        builder: &mut PacketBuilder,
        wire: &mut impl Wire,
    ) -> Result<(), RdmaError> {
        let (mut offered, offered_before) = (Vec::new(), self.offered_bytes);
        loop {
            let frame_bytes_left = builder.frame_room();
            if self.head_sent < self.head.len() && frame_bytes_left > 0 {
                let part = &self.head
                    [self.head_sent..self.head.len().min(self.head_sent + frame_bytes_left)];
                builder.extend(part.len()).copy_from_slice(part);
                self.head_sent += part.len();
            } else if self.body.front().is_some_and(|buffer| self.is_offered(buffer)) {
                let in_this_packet = (self.offered_bytes - offered_before) as usize;
                if !builder.has_offer_room() || in_this_packet >= OFFERED_PER_PACKET {
                    break;
                }
                offered.push(self.offer_body_frame(builder, wire)?);
            } else if frame_bytes_left <= HEADER_LEN {
                break;
            } else if self.body_remaining > 0 {
                self.copy_body_frame(builder);
            } else if let Some(message) = self.queue.pop_front() {
                self.start_message(message, builder);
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

    /// Whether the peer will READ this buffer, so that it is not copied into packets.
    fn is_offered(&self, buffer: &Buf) -> bool {
        self.may_offer && buffer.len() >= MIN_REGISTERED_LEN
    }

    fn start_message(&mut self, message: Message, builder: &mut PacketBuilder) {
        self.queued_bytes -= message.footprint();
        self.body_remaining = message.body_len();
        let (head, mut body) = message.into_parts();
        body.retain(|buffer| !buffer.is_empty());
        let header = self.header(FrameKind::Head, &head);
        builder.extend(HEADER_LEN).copy_from_slice(&header.encode());
        self.head = head;
        self.head_sent = 0;
        self.body = body.into();
    }

    /// Copies the body's next bytes into one frame, up to the packet's end or the next offered
    /// buffer.
    fn copy_body_frame(&mut self, builder: &mut PacketBuilder) {
        let frame_bytes_left = builder.frame_room() - HEADER_LEN;
        let mut len = 0;
        for buffer in self.body.iter().take_while(|buffer| !self.is_offered(buffer)) {
            len = frame_bytes_left.min(len + buffer.len());
            if len == frame_bytes_left {
                break;
            }
        }
        let (header, payload) = builder.extend(HEADER_LEN + len).split_at_mut(HEADER_LEN);
        let mut copied = 0;
        while copied < len {
            let part = self.take_body(len - copied);
            payload[copied..][..part.len()].copy_from_slice(&part);
            copied += part.len();
        }
        header.copy_from_slice(&self.header(FrameKind::Body, payload).encode());
    }

    /// Offers the next frame of the body's first buffer. Returns the payload, which must be kept
    /// until the peer has read it.
    fn offer_body_frame(
        &mut self,
        builder: &mut PacketBuilder,
        wire: &mut impl Wire,
    ) -> Result<Buf, RdmaError> {
        let buffer = &self.body[0];
        let remote = wire.expose(buffer)?;
        // A short tail goes with the last frame. Alone, it would be copied.
        let is_last = buffer.len() < OFFERED_FRAME_LEN + MIN_REGISTERED_LEN;
        let payload = self.take_body(if is_last { usize::MAX } else { OFFERED_FRAME_LEN });
        builder.offer(&self.header(FrameKind::Body, &payload), remote);
        self.offered_bytes += payload.len() as u64;
        Ok(payload)
    }

    /// Takes at most `limit` bytes off the body's first buffer.
    fn take_body(&mut self, limit: usize) -> Buf {
        let mut part = self.body.pop_front().expect("some of the body remains");
        if part.len() > limit {
            self.body.push_front(part.slice(limit..part.len()));
            part = part.slice(0..limit);
        }
        self.body_remaining -= part.len() as u64;
        part
    }

    /// The header of the next frame. Each call uses up a sequence number.
    fn header(&mut self, kind: FrameKind, payload: &[u8]) -> Header {
        let (sequence, remaining) = (self.sequence, self.body_remaining);
        self.sequence = sequence.wrapping_add(1);
        let payload_crc = crc32fast::hash(payload);
        Header { kind, sequence, payload_len: payload.len(), remaining, payload_crc }
    }
}
