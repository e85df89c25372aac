//! Turns a stream of bytes into heads and bodies.
//!
//! Headers, heads and small bodies pass through one fixed buffer, so that one read fetches many.
//! A large body is read straight into its destination. The decoder never allocates memory for a
//! length that the peer only claims.

use std::io::{self, IoSliceMut};
use std::mem;
use std::ops::Range;

use crc32fast::Hasher;

use super::MAX_SLICES;
use super::header::{FrameKind, HEADER_LEN, Header};
use super::scatter::Scatter;
use crate::{BufMut, Damage, Message, Received};

const STAGING_LEN: usize = 32 << 10;
const _: () = assert!(HEADER_LEN + Message::MAX_HEAD <= STAGING_LEN);

/// The receiving half of a stream: checks frames, and puts them together into heads and bodies.
pub struct Decoder {
    /// The fixed buffer that headers, heads and small bodies are read into.
    staging: Box<[u8]>,
    /// The part of `staging` that has been read and not yet decoded.
    staged: Range<usize>,
    /// The sequence number that the next frame must have.
    sequence: u16,
    state: DecoderState,
    /// The bytes of the current body that no header has announced yet.
    remaining: u64,
    body: Scatter,
    /// Whether the current body came with its head, and so is staged and checked already.
    is_body_staged: bool,
    /// The body frame whose payload is arriving.
    frame: Option<PartialFrame>,
}

/// What a [`Decoder`] is waiting for.
#[derive(Clone, Copy, PartialEq, Eq)]
enum DecoderState {
    Head,
    AwaitingBuffers,
    Body,
}

/// A body frame whose header has been checked, and whose payload is still arriving.
struct PartialFrame {
    /// How many bytes of the payload have yet to arrive.
    missing: usize,
    crc: Hasher,
    expected_crc: u32,
}

/// The outcome of one read.
pub struct ReadOutcome {
    pub bytes: usize,
    /// Whether the read filled all the buffers that it was offered, so that more may be waiting.
    pub is_full: bool,
}

impl Decoder {
    pub fn new() -> Self {
        Self {
            staging: vec![0; STAGING_LEN].into(),
            staged: 0..0,
            sequence: 0,
            state: DecoderState::Head,
            remaining: 0,
            body: Scatter::default(),
            is_body_staged: false,
            frame: None,
        }
    }

    pub fn is_awaiting_buffers(&self) -> bool {
        self.state == DecoderState::AwaitingBuffers
    }

    pub fn land(&mut self, buffers: Vec<BufMut>) {
        assert!(self.is_awaiting_buffers(), "no head is waiting for buffers");
        let offered: u64 = buffers.iter().map(|buffer| buffer.len() as u64).sum();
        assert_eq!(offered, self.remaining, "the buffers must be as long as the body");
        self.body = Scatter::new(buffers);
        self.state = DecoderState::Body;
    }

    /// The buffers given to `land`, if their body never finished.
    pub fn take_unfilled(&mut self) -> Vec<BufMut> {
        mem::take(&mut self.body).into_buffers()
    }

    /// The next head or body among the bytes read so far. Do not call it again after an error.
    #[inline(always)]
    pub fn poll(&mut self) -> Result<Option<Received>, Damage> {
        if self.is_body_staged && self.state == DecoderState::Body {
            let len = mem::take(&mut self.remaining) as usize;
            self.body.copy_in(&self.staging[self.staged.start..][..len]);
            self.staged.start += len;
            self.is_body_staged = false;
        }
        while !self.is_awaiting_buffers() && self.finish_frame()? {
            if self.state == DecoderState::Body && self.remaining == 0 {
                self.state = DecoderState::Head;
                return Ok(Some(Received::Body(mem::take(&mut self.body).into_buffers())));
            }
            let staged = &self.staging[self.staged.clone()];
            let Some((header, rest)) = staged.split_first_chunk() else { break };
            let header = Header::decode(header)?;
            if header.sequence != self.sequence {
                return Err(Damage::Sequence);
            }
            match (header.kind, self.state) {
                (FrameKind::Heartbeat, _) => self.consume_frame(0),
                (FrameKind::Head | FrameKind::Whole, DecoderState::Head) => {
                    let Some(payload) = rest.get(..header.payload_len) else { break };
                    if crc32fast::hash(payload) != header.payload_crc {
                        return Err(Damage::PayloadCrc);
                    }
                    self.is_body_staged = header.kind == FrameKind::Whole;
                    let body_len = if self.is_body_staged { header.remaining as usize } else { 0 };
                    let head = payload[..payload.len() - body_len].to_vec();
                    self.consume_frame(head.len());
                    self.state = DecoderState::AwaitingBuffers;
                    self.remaining = header.remaining;
                    return Ok(Some(Received::Head { head, body_len: header.remaining }));
                }
                (FrameKind::Body, DecoderState::Body) => self.start_body_frame(&header)?,
                _ => return Err(Damage::Misfit),
            }
        }
        Ok(None)
    }

    /// Passes over the staged header and `payload_len` more bytes, and expects the next sequence
    /// number.
    fn consume_frame(&mut self, payload_len: usize) {
        self.staged.start += HEADER_LEN + payload_len;
        self.sequence = self.sequence.wrapping_add(1);
    }

    /// Checks a body frame's header against the announced body, and prepares to receive its
    /// payload.
    fn start_body_frame(&mut self, header: &Header) -> Result<(), Damage> {
        if self.remaining.checked_sub(header.payload_len as u64) != Some(header.remaining) {
            return Err(Damage::Misfit);
        }
        self.consume_frame(0);
        self.remaining = header.remaining;
        self.frame = Some(PartialFrame {
            missing: header.payload_len,
            crc: Hasher::new(),
            expected_crc: header.payload_crc,
        });
        Ok(())
    }

    /// Moves staged bytes into the partial frame, and returns whether no frame is partial any more.
    #[inline(always)]
    fn finish_frame(&mut self) -> Result<bool, Damage> {
        let Some(frame) = &mut self.frame else { return Ok(true) };
        let payload = &self.staging[self.staged.clone()][..frame.missing.min(self.staged.len())];
        frame.crc.update(payload);
        self.body.copy_in(payload);
        frame.missing -= payload.len();
        self.staged.start += payload.len();
        let Some(complete) = self.frame.take_if(|frame| frame.missing == 0) else {
            return Ok(false);
        };
        if complete.crc.finalize() != complete.expected_crc {
            return Err(Damage::PayloadCrc);
        }
        Ok(true)
    }

    /// Lets `read` supply bytes. Call it only after `poll` gave `None`, with no head waiting.
    pub fn fill(
        &mut self,
        read: impl FnOnce(&mut [IoSliceMut<'_>]) -> io::Result<usize>,
    ) -> io::Result<ReadOutcome> {
        debug_assert!(!self.is_awaiting_buffers());
        if self.staged.start > 0 {
            self.staging.copy_within(self.staged.clone(), 0);
            self.staged = 0..self.staged.len();
        }
        // In the middle of a large body, stage only the next header, so that the payload after it
        // can be read straight into its destination.
        let staging_limit =
            if self.remaining > STAGING_LEN as u64 { HEADER_LEN } else { STAGING_LEN };
        let spare = &mut self.staging[self.staged.end..staging_limit];

        let Some(frame) = &mut self.frame else {
            let offered = spare.len();
            let bytes = read(&mut [IoSliceMut::new(spare)])?;
            self.staged.end += bytes;
            return Ok(ReadOutcome { bytes, is_full: bytes == offered });
        };
        let mut slices: Vec<_> = self.body.upcoming(frame.missing).take(MAX_SLICES - 1).collect();
        let direct_len: usize = slices.iter().map(|slice| slice.len()).sum();
        let mut offered = direct_len;
        if direct_len == frame.missing {
            offered += spare.len();
            slices.push(IoSliceMut::new(spare));
        }
        let bytes = read(&mut slices)?;
        let direct_bytes_read = bytes.min(direct_len);
        self.body.advance(direct_bytes_read, |payload| frame.crc.update(payload));
        frame.missing -= direct_bytes_read;
        self.staged.end += bytes - direct_bytes_read;
        Ok(ReadOutcome { bytes, is_full: bytes == offered })
    }
}
