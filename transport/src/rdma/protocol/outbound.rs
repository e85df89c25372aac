//! Cuts a queue of messages into packets, and keeps their bytes and their offered buffers until the
//! peer has consumed them.

use std::collections::VecDeque;
use std::ops::Range;

use super::packet::{LEAD_LEN, OFFER_LEN, Offer};
use super::{MIN_OFFERED_LEN, RING_LEN, Wire};
use crate::frame::{FrameKind, HEADER_LEN, Header};
use crate::rdma::RdmaError;
use crate::{Buf, Full, Message, QUEUE_BYTES};

/// The payload length of an offered frame. The receiver checks one frame while the next ones
/// arrive.
const OFFERED_FRAME_LEN: usize = 256 << 10;
/// A packet is sent once it offers this many bytes, so that the peer reads while this side computes
/// the next checksums.
const OFFERED_PER_PACKET: usize = 1 << 20;
/// A packet is begun only where this much of the ring is free, so that any head fits it.
const MIN_PACKET_ROOM: usize = LEAD_LEN + HEADER_LEN + Message::MAX_HEAD;
/// The most of the ring that one packet takes. The longest buffer that is copied fits one packet,
/// with a short head.
const MAX_PACKET_ROOM: usize = MIN_OFFERED_LEN + (1 << 10);
/// A body of up to this length shares one frame with its head, where there is room.
const MAX_WHOLE_BODY: u64 = 512;
const CACHE_LINE: usize = 64;
/// How many entries an idle queue may keep allocated.
const IDLE_ENTRIES: usize = 64;

/// The sending half of an RDMA session: queues messages, and turns them into frames and offers.
#[derive(Default)]
pub struct Outbound {
    queue: VecDeque<Message>,
    /// The sum of the footprints of the messages in `queue`.
    queued_bytes: u64,
    /// The part of the current message's body that is in no packet yet, without empty buffers.
    body: VecDeque<Buf>,
    /// The length of `body` in bytes.
    body_remaining: u64,
    /// The data packets that the peer has not consumed yet, oldest first.
    unconsumed: VecDeque<SentPacket>,
    /// The total length of the buffers that `unconsumed` offers.
    offered_bytes: u64,
    /// The last count of consumed packets that the peer reported.
    consumed: u32,
    /// The sequence number of the next frame.
    sequence: u16,
}

/// What a data packet holds on to until the peer has consumed it.
struct SentPacket {
    /// Its bytes in the staging area. The same range of the peer's ring is reserved for it.
    place: Range<usize>,
    offered: Vec<Buf>,
}

impl Outbound {
    pub fn has_room(&self) -> bool {
        self.queued_bytes + self.body_remaining + self.offered_bytes < QUEUE_BYTES
    }

    pub fn has_frames(&self) -> bool {
        self.body_remaining > 0 || !self.queue.is_empty()
    }

    pub fn is_empty(&self) -> bool {
        !self.has_frames() && self.offered_bytes == 0
    }

    pub fn push(&mut self, message: Message) -> Result<(), Full> {
        if !self.has_room() {
            return Err(Full(message));
        }
        self.queued_bytes += message.footprint();
        self.queue.push_back(message);
        Ok(())
    }

    /// Takes the peer's count of consumed packets, and lets go of what they held.
    pub fn acknowledge(&mut self, consumed: u32) -> Result<(), RdmaError> {
        let newly_consumed = consumed.wrapping_sub(self.consumed) as usize;
        if newly_consumed > self.unconsumed.len() {
            return Err(RdmaError::Protocol("a receipt for packets that were never sent"));
        }
        self.consumed = consumed;
        for buffer in self.unconsumed.drain(..newly_consumed).flat_map(|packet| packet.offered) {
            self.offered_bytes -= buffer.len() as u64;
        }
        Ok(())
    }

    /// The part of the staging area that the next packet may take. `None` if the ring is full, or
    /// if `window` packets are waiting for the peer.
    pub fn packet_room(&self, window: usize) -> Option<Range<usize>> {
        let free = match (self.unconsumed.front(), self.unconsumed.back()) {
            _ if self.unconsumed.len() >= window => return None,
            (Some(oldest), Some(newest)) => {
                let (used_from, used_to) = (oldest.place.start, newest.place.end);
                if used_to <= used_from {
                    used_to..used_from
                } else if RING_LEN - used_to >= MIN_PACKET_ROOM {
                    used_to..RING_LEN
                } else {
                    0..used_from
                }
            }
            _ => 0..RING_LEN,
        };
        let end = free.end.min(free.start + MAX_PACKET_ROOM);
        (free.len() >= MIN_PACKET_ROOM).then_some(free.start..end)
    }

    /// Builds a packet with a heartbeat in `room`, and returns the range of its contents.
    pub fn encode_heartbeat(&mut self, room: Range<usize>, wire: &mut impl Wire) -> Range<usize> {
        let header = self.header(FrameKind::Heartbeat, &[]);
        let end = append(&header, room.start + LEAD_LEN, wire);
        self.finish_packet(room.start..end, Vec::new())
    }

    /// Builds a packet with as many frames as fit `room`, and returns the range of its contents.
    pub fn encode_frames(
        &mut self,
        room: Range<usize>,
        wire: &mut impl Wire,
    ) -> Result<Range<usize>, RdmaError> {
        let (mut offered, offered_before) = (Vec::new(), self.offered_bytes);
        let mut end = room.start + LEAD_LEN;
        while room.end - end >= OFFER_LEN + HEADER_LEN
            && ((self.offered_bytes - offered_before) as usize) < OFFERED_PER_PACKET
        {
            let payload_room = room.end - end - HEADER_LEN;
            end = if self.body.front().is_some_and(is_offered) {
                let offer = Offer::new(wire.expose(&self.body[0])?);
                let payload = self.take_offered_payload();
                let header = self.header(FrameKind::Body, &payload);
                offered.push(payload);
                append(&header, append(bytemuck::bytes_of(&offer), end, wire), wire)
            } else if self.body_remaining > 0 {
                self.copy_body_frame(end, payload_room, wire)
            // A packet with offers ends with its message. Otherwise the offered buffers would be
            // held until the peer is ready for the next message too.
            } else if offered.is_empty()
                && let Some(message) =
                    self.queue.pop_front_if(|next| next.head().len() <= payload_room)
            {
                self.start_message(message, end, payload_room, wire)
            } else {
                break;
            };
        }
        if !self.has_frames() {
            self.queue.shrink_to(IDLE_ENTRIES);
            self.body.shrink_to(IDLE_ENTRIES);
        }
        Ok(self.finish_packet(room.start..end, offered))
    }

    /// Reserves the bytes `used` until the peer has consumed them, and returns the contents' range.
    fn finish_packet(&mut self, used: Range<usize>, offered: Vec<Buf>) -> Range<usize> {
        let place = used.start..used.end.next_multiple_of(CACHE_LINE);
        self.unconsumed.push_back(SentPacket { place, offered });
        used.start + LEAD_LEN..used.end
    }

    /// Puts a message's first frame at `start`, and returns where the frame ends. Its head must fit
    /// `max_len`. A small message is whole in that frame.
    fn start_message(
        &mut self,
        message: Message,
        start: usize,
        max_len: usize,
        wire: &mut impl Wire,
    ) -> usize {
        self.queued_bytes -= message.footprint();
        self.body_remaining = message.body_len();
        let (head, mut body) = message.into_parts();
        let mut payload = start + HEADER_LEN..append(&head, start + HEADER_LEN, wire);
        let is_whole = (1..=MAX_WHOLE_BODY).contains(&self.body_remaining)
            && head.len() + self.body_remaining as usize <= max_len.min(Message::MAX_HEAD);
        if is_whole {
            body.iter().for_each(|buffer| payload.end = append(buffer, payload.end, wire));
        }
        let kind = if is_whole { FrameKind::Whole } else { FrameKind::Head };
        let header = self.header(kind, &wire.staging()[payload.clone()]);
        append(&header, start, wire);
        if is_whole {
            self.body_remaining = 0;
        } else {
            body.retain(|buffer| !buffer.is_empty());
            self.body = body.into();
        }
        payload.end
    }

    /// Puts a frame at `start` with the body's next bytes, up to `max_len` or to the next offered
    /// buffer. Returns where the frame ends.
    fn copy_body_frame(&mut self, start: usize, max_len: usize, wire: &mut impl Wire) -> usize {
        let mut payload = start + HEADER_LEN..start + HEADER_LEN;
        while payload.len() < max_len && self.body.front().is_some_and(|next| !is_offered(next)) {
            payload.end = append(&self.take_body(max_len - payload.len()), payload.end, wire);
        }
        let header = self.header(FrameKind::Body, &wire.staging()[payload.clone()]);
        append(&header, start, wire);
        payload.end
    }

    /// Takes the payload of the next offered frame off the body's first buffer.
    fn take_offered_payload(&mut self) -> Buf {
        // A short tail goes with the last frame. Alone, it would be copied.
        let is_last = self.body[0].len() < OFFERED_FRAME_LEN + MIN_OFFERED_LEN;
        let payload = self.take_body(if is_last { usize::MAX } else { OFFERED_FRAME_LEN });
        self.offered_bytes += payload.len() as u64;
        payload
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
    fn header(&mut self, kind: FrameKind, payload: &[u8]) -> [u8; HEADER_LEN] {
        let (sequence, remaining) = (self.sequence, self.body_remaining);
        self.sequence = sequence.wrapping_add(1);
        let payload_crc = crc32fast::hash(payload);
        Header { kind, sequence, payload_len: payload.len(), remaining, payload_crc }.encode()
    }
}

/// Whether the peer will READ this buffer, so that it is not copied into packets.
fn is_offered(buffer: &Buf) -> bool {
    buffer.len() >= MIN_OFFERED_LEN
}

/// Copies `bytes` to `start` in the staging area, and returns where they end.
fn append(bytes: &[u8], start: usize, wire: &mut impl Wire) -> usize {
    wire.staging()[start..start + bytes.len()].copy_from_slice(bytes);
    start + bytes.len()
}
