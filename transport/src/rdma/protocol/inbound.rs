//! Turns packets into heads and bodies, and reads offered frames into their destination.
//!
//! A packet is consumed, and its credit owed, once all that it holds or offers has been checked.

use std::collections::VecDeque;
use std::mem;

use crc32fast::Hasher;

use super::body_buffers::{BodyBuffers, BufferIndex};
use super::packet::Packet;
use super::{MAX_READS, RemoteAddress, WINDOW, Wire};
use crate::frame::{FrameKind, HEADER_LEN, Header};
use crate::rdma::RdmaError;
use crate::{BufMut, Damage, Received};

/// The most that one READ fetches for small buffers. Every bounce buffer has this size.
const BOUNCE_LEN: usize = 64 << 10;

/// The receiving half of an RDMA session: checks the peer's frames, and posts READs for its offers.
#[derive(Default)]
pub struct Inbound {
    /// The data packets that have arrived and are not used up yet, oldest first.
    packets: VecDeque<Packet>,
    /// The sequence number that the next frame must have.
    sequence: u16,
    state: InboundState,
    /// The bytes of the current body that no header has announced yet.
    remaining: u64,
    body: BodyBuffers,
    /// The part of an offered frame that no READ has asked for yet.
    unread: Option<UnreadOffer>,
    /// The READs that have been posted and not yet checked, oldest first.
    reads: VecDeque<PostedRead>,
    /// The targets of the first `reads`, filled but not yet checked.
    completed_reads: VecDeque<BufMut>,
    /// The running checksum of the offered frame that is being checked.
    crc: Hasher,
    /// Counts consumed packets, and wraps.
    pub consumed: u32,
    /// Whether a packet with offers was consumed since the last packet was sent. The peer is
    /// waiting to hear of that, to release its buffers.
    pub peer_awaits_receipt: bool,
    /// Whether the peer has passed the handshake, so that its offers may be read.
    pub may_read: bool,
}

/// Where [`Inbound`] is within the current message.
#[derive(Default)]
enum InboundState {
    #[default]
    BetweenMessages,
    /// A head is arriving. Only a head frame's payload may continue in the next packets.
    Head {
        header: Header,
        head: Vec<u8>,
    },
    AwaitingBuffers,
    Body,
}

/// The part of an offered frame for which no READ has been posted yet.
struct UnreadOffer {
    from: RemoteAddress,
    len: usize,
    frame_crc: u32,
}

/// What to do when a posted READ completes.
struct PostedRead {
    target: ReadTarget,
    /// The checksum that the frame must have, if this is the frame's last READ.
    frame_crc: Option<u32>,
    /// The packet to consume, if this is the packet's last READ.
    packet: Option<Packet>,
}

/// Where the bytes of a READ go.
enum ReadTarget {
    /// The device writes straight into a piece of this buffer.
    Direct(BufferIndex),
    /// The device writes into a bounce buffer, from which the bytes are copied into these pieces.
    Bounced(Vec<(BufferIndex, BufMut)>),
}

impl Inbound {
    pub fn is_awaiting_buffers(&self) -> bool {
        matches!(self.state, InboundState::AwaitingBuffers)
    }

    pub fn push_packet(&mut self, packet: Packet) -> Result<(), RdmaError> {
        if self.packets.len() >= WINDOW {
            return Err(RdmaError::Protocol("more packets than the window allows"));
        }
        self.packets.push_back(packet);
        Ok(())
    }

    pub fn push_completed_read(&mut self, target: BufMut) {
        self.completed_reads.push_back(target);
    }

    pub fn land(&mut self, buffers: Vec<BufMut>) {
        assert!(self.is_awaiting_buffers(), "no head is waiting for buffers");
        let offered: u64 = buffers.iter().map(|buffer| buffer.len() as u64).sum();
        assert_eq!(offered, self.remaining, "the buffers must be as long as the body");
        self.body = BodyBuffers::new(buffers);
        self.state = InboundState::Body;
    }

    /// The buffers given to `land`, once the wire has given up the targets of unfinished READs.
    pub fn into_unfilled(mut self, unfinished: impl IntoIterator<Item = BufMut>) -> Vec<BufMut> {
        let targets = self.completed_reads.into_iter().chain(unfinished);
        for (read, target) in self.reads.into_iter().zip(targets) {
            let pieces = match read.target {
                ReadTarget::Direct(index) => vec![(index, target)],
                ReadTarget::Bounced(pieces) => pieces,
            };
            for (index, piece) in pieces {
                self.body.restore(index, piece);
            }
        }
        self.body.into_buffers()
    }

    /// Goes on to the next head or body, or as far as it can. The window bounds the work.
    pub fn poll(&mut self, wire: &mut impl Wire) -> Result<Option<Received>, RdmaError> {
        let mut progress = None;
        while !self.is_awaiting_buffers() {
            let is_reading = self.unread.is_some() || !self.reads.is_empty();
            if matches!(self.state, InboundState::Body) && self.remaining == 0 && !is_reading {
                self.state = InboundState::BetweenMessages;
                return Ok(Some(Received::Body(mem::take(&mut self.body).into_buffers())));
            }
            let next_is_frame = self.packets.front().is_some_and(Packet::has_frames);
            let next_is_offer = !self.packets.is_empty() && !next_is_frame;
            if self.unread.is_some() && self.reads.len() < MAX_READS {
                self.post_read(wire)?;
            } else if self.unread.is_none() && next_is_offer && (self.remaining > 0 || !is_reading)
            {
                self.open_offer()?;
            } else if let Some(target) = self.completed_reads.pop_front() {
                self.check_read(target, wire)?;
            } else if next_is_frame && !is_reading {
                let head = self.take_frame()?;
                if let Some(packet) = self.packets.pop_front_if(|packet| packet.is_empty()) {
                    self.consume(packet, wire);
                }
                if head.is_some() {
                    return Ok(head);
                }
            } else {
                break;
            }
            progress = Some(Received::Activity);
        }
        Ok(progress)
    }

    /// Posts the packet's slot as a receive again, which earns the peer a credit.
    fn consume(&mut self, packet: Packet, wire: &mut impl Wire) {
        wire.receive(packet.into_slot());
        self.consumed = self.consumed.wrapping_add(1);
    }

    /// Takes a frame, or part of a head, off the first packet. Returns the head if that completes
    /// it.
    fn take_frame(&mut self) -> Result<Option<Received>, Damage> {
        if !matches!(self.state, InboundState::Head { .. }) {
            let bytes = self.packets[0].take_up_to(HEADER_LEN).try_into();
            let header = self.check_header(&bytes.map_err(|_| Damage::Misfit)?)?;
            match (header.kind, &self.state) {
                (FrameKind::Heartbeat, _) => {}
                (FrameKind::Head, InboundState::BetweenMessages) => {
                    self.state = InboundState::Head { header, head: vec![] }
                }
                _ => self.copy_body_frame(&header)?,
            }
        }
        let InboundState::Head { header, head } = &mut self.state else { return Ok(None) };
        head.extend(self.packets[0].take_up_to(header.payload_len - head.len()));
        if head.len() < header.payload_len {
            return Ok(None);
        }
        if crc32fast::hash(head) != header.payload_crc {
            return Err(Damage::PayloadCrc);
        }
        self.remaining = header.remaining;
        let head = mem::take(head);
        self.state = InboundState::AwaitingBuffers;
        Ok(Some(Received::Head { head, body_len: self.remaining }))
    }

    /// Decodes a frame's header, and checks its sequence number.
    fn check_header(&mut self, bytes: &[u8; HEADER_LEN]) -> Result<Header, Damage> {
        let header = Header::decode(bytes)?;
        if header.sequence != self.sequence {
            return Err(Damage::Sequence);
        }
        self.sequence = self.sequence.wrapping_add(1);
        Ok(header)
    }

    fn start_body_frame(&mut self, header: &Header) -> Result<(), Damage> {
        let fits = self.remaining.checked_sub(header.payload_len as u64) == Some(header.remaining);
        if !matches!((header.kind, &self.state), (FrameKind::Body, InboundState::Body)) || !fits {
            return Err(Damage::Misfit);
        }
        self.remaining = header.remaining;
        Ok(())
    }

    /// Checks a body frame whose payload is in the first packet, and copies the payload into the
    /// body.
    fn copy_body_frame(&mut self, header: &Header) -> Result<(), Damage> {
        self.start_body_frame(header)?;
        let payload = self.packets[0].take_up_to(header.payload_len);
        if payload.len() < header.payload_len {
            return Err(Damage::Misfit);
        }
        if crc32fast::hash(payload) != header.payload_crc {
            return Err(Damage::PayloadCrc);
        }
        self.body.copy_in(payload);
        Ok(())
    }

    /// Takes the next offer off the first packet, and checks its header.
    fn open_offer(&mut self) -> Result<(), RdmaError> {
        if !self.may_read {
            return Err(RdmaError::Protocol("an offer before the handshake"));
        }
        let offer = self.packets[0].take_offer().ok_or(Damage::Misfit)?;
        let header = self.check_header(&offer.header)?;
        self.start_body_frame(&header)?;
        let (len, frame_crc) = (header.payload_len, header.payload_crc);
        self.unread = Some(UnreadOffer { from: offer.payload, len, frame_crc });
        Ok(())
    }

    /// Posts one READ for as much of the open offer as one destination takes.
    fn post_read(&mut self, wire: &mut impl Wire) -> Result<(), RdmaError> {
        let UnreadOffer { from, len, frame_crc } = self.unread.take().expect("an offer is open");
        let (target, buffer) = if self.body.next_is_large() {
            let (index, piece) = self.body.lend(len);
            (ReadTarget::Direct(index), piece)
        } else {
            let mut bounce = wire.bounce_buffer(BOUNCE_LEN)?;
            let limit = len.min(BOUNCE_LEN);
            let mut gathered = 0;
            let mut pieces = Vec::new();
            while gathered < limit && !self.body.next_is_large() {
                let (index, piece) = self.body.lend(limit - gathered);
                gathered += piece.len();
                pieces.push((index, piece));
            }
            (ReadTarget::Bounced(pieces), bounce.split_to(gathered))
        };
        let read = if buffer.len() < len {
            let from =
                RemoteAddress { address: from.address.wrapping_add(buffer.len() as u64), ..from };
            self.unread = Some(UnreadOffer { from, len: len - buffer.len(), frame_crc });
            PostedRead { target, frame_crc: None, packet: None }
        } else {
            let packet = self.packets.pop_front_if(|packet| packet.is_empty());
            PostedRead { target, frame_crc: Some(frame_crc), packet }
        };
        self.reads.push_back(read);
        wire.read(buffer, from);
        Ok(())
    }

    /// Puts the bytes of the oldest READ in their place, and checks the frame if it is now
    /// complete.
    fn check_read(&mut self, fetched: BufMut, wire: &mut impl Wire) -> Result<(), Damage> {
        let read = self.reads.pop_front().expect("only posted READs complete");
        self.crc.update(&fetched);
        match read.target {
            ReadTarget::Direct(index) => self.body.restore(index, fetched),
            ReadTarget::Bounced(pieces) => {
                let mut bytes = &fetched[..];
                for (index, mut piece) in pieces {
                    let (front, rest) = bytes.split_at(piece.len());
                    piece.copy_from_slice(front);
                    self.body.restore(index, piece);
                    bytes = rest;
                }
            }
        }
        if let Some(expected) = read.frame_crc {
            let crc = mem::take(&mut self.crc).finalize();
            if crc != expected {
                return Err(Damage::PayloadCrc);
            }
        }
        if let Some(packet) = read.packet {
            self.consume(packet, wire);
            self.peer_awaits_receipt = true;
        }
        Ok(())
    }
}
