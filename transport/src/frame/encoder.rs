//! Turns a queue of messages into slices to write.
//!
//! Frames are made one batch at a time, just before they are written, so the kernel copies bytes
//! that the checksum has brought into cache. Large buffers are written from where they lie, and a
//! small message is copied at once.

use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::ops::Range;

use crc32fast::Hasher;

use super::MAX_SLICES;
use super::header::{FrameKind, HEADER_LEN, Header, MAX_PAYLOAD};
use crate::{Buf, Full, Message, QUEUE_BYTES};

/// The payload length of a full frame, and about the size of one write. That much stays in a core's
/// own cache from the checksum to the kernel's copy. Half as much makes too many system calls.
const FRAME_LEN: usize = MAX_PAYLOAD / 2;
/// Buffers up to this long are copied: the kernel spends longer on an extra slice than the copy
/// takes.
const MAX_COPIED_LEN: usize = 512;
/// Small messages are written without waiting for a flush once they add up to this many bytes.
const WORTHWHILE_WRITE_LEN: usize = 128 << 10;
/// How many bytes of `scratch` an idle encoder may keep allocated.
const IDLE_SCRATCH_BYTES: usize = 8 << 10;
/// How many entries of each queue an idle encoder may keep allocated.
const IDLE_ENTRIES: usize = 64;

/// The sending half of a stream: queues messages, and splits them into checksummed frames.
#[derive(Default)]
pub struct Encoder {
    queue: VecDeque<Message>,
    /// The sum of the footprints of the messages in `queue`.
    queued_bytes: u64,
    /// The part of the current message's body that is in no frame yet.
    body: VecDeque<Buf>,
    /// The length of `body` in bytes.
    body_remaining: u64,
    /// The frames being written, as pieces in order.
    batch: VecDeque<Piece>,
    /// Headers, heads and small buffers, side by side so that they make few slices.
    scratch: Vec<u8>,
    /// The sequence number of the next frame.
    sequence: u16,
}

/// A run of bytes to write: a range of the encoder's `scratch`, or a part of a message's buffer.
enum Piece {
    Scratch(Range<usize>),
    Shared(Buf),
}

impl Encoder {
    pub fn has_room(&self) -> bool {
        self.queued_bytes + self.body_remaining + (self.scratch.len() as u64) < QUEUE_BYTES
    }

    /// Whether waiting for more small messages would gain nothing.
    pub fn is_worth_writing(&self) -> bool {
        self.scratch.len() >= WORTHWHILE_WRITE_LEN
    }

    pub fn is_empty(&self) -> bool {
        self.batch.is_empty() && self.body_remaining == 0 && self.queue.is_empty()
    }

    pub fn send(&mut self, message: Message) -> Result<(), Full> {
        if !self.has_room() {
            return Err(Full(message));
        }
        let is_next = self.queue.is_empty() && self.body_remaining == 0;
        let body_len = message.body_len();
        let fits_one_frame = message.head().len() + MAX_COPIED_LEN <= Message::MAX_HEAD;
        if is_next && body_len <= MAX_COPIED_LEN as u64 && fits_one_frame {
            self.copy_message(&message, body_len);
        } else {
            self.queued_bytes += message.footprint();
            self.queue.push_back(message);
        }
        Ok(())
    }

    pub fn heartbeat(&mut self) {
        if self.is_empty() {
            let header_offset = self.reserve_header();
            self.write_header(header_offset, FrameKind::Heartbeat, 0, 0, 0);
        }
    }

    /// Lets `write` take bytes, and says whether it took all that it was offered.
    /// Call it only while the encoder is not empty.
    pub fn drain(
        &mut self,
        write: impl FnOnce(&[IoSlice<'_>]) -> io::Result<usize>,
    ) -> io::Result<bool> {
        if self.batch.is_empty() {
            self.encode_batch();
        }
        let mut pieces = self.batch.iter().take(MAX_SLICES).map(|piece| match piece {
            Piece::Scratch(range) => IoSlice::new(&self.scratch[range.clone()]),
            Piece::Shared(buffer) => IoSlice::new(buffer),
        });
        // Small messages make a single piece, which is written without allocating a list.
        let (single_slice, slice_list): (_, Vec<_>);
        let slices: &[_] = if pieces.len() == 1 {
            single_slice = pieces.next();
            single_slice.as_slice()
        } else {
            slice_list = pieces.collect();
            &slice_list
        };
        let offered: usize = slices.iter().map(|slice| slice.len()).sum();
        let written = write(slices)?;
        self.advance(written);
        Ok(written == offered)
    }

    /// Removes the bytes that were written from the front of the batch.
    fn advance(&mut self, mut written: usize) {
        while let Some(piece) = self.batch.front_mut() {
            match piece {
                Piece::Scratch(range) if written < range.len() => {
                    range.start += written;
                    return;
                }
                Piece::Shared(buffer) if written < buffer.len() => {
                    *buffer = buffer.slice(written..buffer.len());
                    return;
                }
                Piece::Scratch(range) => written -= range.len(),
                Piece::Shared(buffer) => written -= buffer.len(),
            }
            self.batch.pop_front();
        }
        self.scratch.clear();
    }

    /// Frees the memory that a burst of messages took, if the encoder is empty.
    pub fn trim(&mut self) {
        if self.is_empty() {
            self.scratch.shrink_to(IDLE_SCRATCH_BYTES);
            self.batch.shrink_to(IDLE_ENTRIES);
            self.queue.shrink_to(IDLE_ENTRIES);
        }
    }

    /// Fills the batch with about `FRAME_LEN` bytes of frames.
    fn encode_batch(&mut self) {
        let mut len = 0;
        while len < FRAME_LEN {
            len += HEADER_LEN;
            if self.body_remaining > 0 {
                len += self.encode_body_frame();
            } else if let Some(message) = self.queue.pop_front() {
                len += self.encode_head_frame(message);
            } else {
                break;
            }
        }
    }

    /// Copies a whole small message into the batch.
    fn copy_message(&mut self, message: &Message, body_len: u64) {
        let header_offset = self.reserve_header();
        self.scratch.extend_from_slice(message.head());
        message.body().iter().for_each(|buffer| self.scratch.extend_from_slice(buffer));
        self.extend_batch_from(header_offset);
        let payload = &self.scratch[header_offset + HEADER_LEN..];
        // A peer of any release can read a head frame, and so refuse a greeting by its version.
        let kind = if body_len == 0 { FrameKind::Head } else { FrameKind::Whole };
        self.write_header(header_offset, kind, payload.len(), body_len, crc32fast::hash(payload));
    }

    /// Starts a message, and returns the length of its head.
    fn encode_head_frame(&mut self, message: Message) -> usize {
        self.queued_bytes -= message.footprint();
        self.body_remaining = message.body_len();
        let ((head, mut body), header_offset) = (message.into_parts(), self.reserve_header());
        self.copy(&head);
        self.write_header(
            header_offset,
            FrameKind::Head,
            head.len(),
            self.body_remaining,
            crc32fast::hash(&head),
        );
        body.retain(|buffer| !buffer.is_empty());
        self.body = body.into();
        head.len()
    }

    /// Adds the next frame of the current body, and returns the length of its payload.
    fn encode_body_frame(&mut self) -> usize {
        let header_offset = self.reserve_header();
        let mut crc = Hasher::new();
        let mut len = 0;
        while len < FRAME_LEN
            && let Some(mut buffer) = self.body.pop_front()
        {
            let bytes_left_in_frame = FRAME_LEN - len;
            if buffer.len() > bytes_left_in_frame {
                self.body.push_front(buffer.slice(bytes_left_in_frame..buffer.len()));
                buffer = buffer.slice(0..bytes_left_in_frame);
            }
            crc.update(&buffer);
            len += buffer.len();
            if buffer.len() <= MAX_COPIED_LEN {
                self.copy(&buffer);
            } else {
                self.batch.push_back(Piece::Shared(buffer));
            }
        }
        self.body_remaining -= len as u64;
        if self.body_remaining == 0 {
            self.body = VecDeque::new();
        }
        self.write_header(header_offset, FrameKind::Body, len, self.body_remaining, crc.finalize());
        len
    }

    /// Appends bytes to `scratch`, and adds them to the batch.
    #[inline]
    fn copy(&mut self, bytes: &[u8]) {
        let start = self.scratch.len();
        self.scratch.extend_from_slice(bytes);
        self.extend_batch_from(start);
    }

    /// Makes the batch reach to the end of `scratch`, of which it covers at least up to `start`.
    #[inline]
    fn extend_batch_from(&mut self, start: usize) {
        match self.batch.back_mut() {
            Some(Piece::Scratch(range)) => range.end = self.scratch.len(),
            _ => self.batch.push_back(Piece::Scratch(start..self.scratch.len())),
        }
    }

    /// Leaves room for a header, and returns its offset in `scratch` for `write_header`.
    fn reserve_header(&mut self) -> usize {
        self.copy(&[0; HEADER_LEN]);
        self.scratch.len() - HEADER_LEN
    }

    /// Fills in a header that `reserve_header` left blank.
    #[inline]
    fn write_header(
        &mut self,
        header_offset: usize,
        kind: FrameKind,
        payload_len: usize,
        remaining: u64,
        payload_crc: u32,
    ) {
        let sequence = self.sequence;
        let header = Header { kind, sequence, payload_len, remaining, payload_crc };
        self.scratch[header_offset..][..HEADER_LEN].copy_from_slice(&header.encode());
        self.sequence = sequence.wrapping_add(1);
    }
}
