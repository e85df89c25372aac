//! Turns packets into heads and bodies, and reads offered frames into their destination.
//!
//! All of a message's frames are taken as they come, while the READs for earlier ones are still on
//! their way. A packet is consumed, and its credit owed, once all that it holds or offers, and all
//! before it, has been checked.

use std::collections::VecDeque;
use std::mem;

use crc32fast::Hasher;

use super::body_buffers::{BodyBuffers, BufferIndex};
use super::packet::{OFFER_LEN, OFFER_MAGIC, Offer, Packet};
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
    /// The current body, checked already, if it came in one frame with its head.
    whole_body: Vec<u8>,
    /// The part of an offered frame that no READ has asked for yet.
    unread: Option<UnreadOffer>,
    /// The unchecked READs, and what has to wait for them, oldest first.
    pending: VecDeque<Pending>,
    /// How many of `pending` are READs.
    reads: usize,
    /// The targets of the first READs in `pending`, filled but not yet checked.
    completed_reads: VecDeque<BufMut>,
    /// The running checksum of the offered frame that is being checked.
    crc: Hasher,
    /// Counts consumed packets, and wraps.
    pub consumed: u32,
    /// What has been consumed since the peer was last told the count.
    pub unreported: Unreported,
}

/// The consumed packets of which the peer does not know yet.
#[derive(Default)]
pub struct Unreported {
    pub packets: usize,
    /// The length of their contents.
    pub bytes: usize,
    /// Whether any had offers. The peer then waits to release its buffers.
    pub has_offers: bool,
}

/// Where [`Inbound`] is within the current message.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum InboundState {
    #[default]
    BetweenMessages,
    AwaitingBuffers,
    Body,
}

/// The part of an offered frame for which no READ has been posted yet.
struct UnreadOffer {
    from: RemoteAddress,
    len: usize,
    frame_crc: u32,
}

/// A step that is finished only after all steps before it, since a body's pieces are joined in
/// order, and packets are counted in order.
enum Pending {
    Read {
        target: ReadTarget,
        /// The checksum that the frame must have, if this is the frame's last READ.
        frame_crc: Option<u32>,
    },
    /// A piece of the body that has been filled from a packet.
    Copied(BufferIndex, BufMut),
    UsedPacket(Packet),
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
        self.state == InboundState::AwaitingBuffers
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

    pub fn land(&mut self, mut buffers: Vec<BufMut>) {
        assert!(self.is_awaiting_buffers(), "no head is waiting for buffers");
        let offered: u64 = buffers.iter().map(|buffer| buffer.len() as u64).sum();
        assert_eq!(offered, self.remaining, "the buffers must be as long as the body");
        if !self.whole_body.is_empty() {
            let mut bytes = &self.whole_body[..];
            buffers.iter_mut().for_each(|buffer| fill(buffer, &mut bytes));
            self.whole_body.clear();
            self.remaining = 0;
        }
        self.body = BodyBuffers::new(buffers);
        self.state = InboundState::Body;
    }

    /// The buffers given to `land`, once the wire has given up the targets of unfinished READs.
    pub fn into_unfilled(mut self, unfinished: impl IntoIterator<Item = BufMut>) -> Vec<BufMut> {
        let mut targets = self.completed_reads.into_iter().chain(unfinished);
        for step in self.pending {
            let pieces = match step {
                Pending::Read { target, .. } => match (target, targets.next()) {
                    (ReadTarget::Direct(index), piece) => {
                        vec![(index, piece.expect("it was posted"))]
                    }
                    (ReadTarget::Bounced(pieces), _) => pieces,
                },
                Pending::Copied(index, piece) => vec![(index, piece)],
                Pending::UsedPacket(_) => continue,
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
            let has_all_frames = self.state == InboundState::Body && self.remaining == 0;
            if self.unread.is_some() && self.reads < MAX_READS {
                self.post_read(wire)?;
                self.put_used_packet_aside(wire);
            } else if self.unread.is_none() && !has_all_frames && !self.packets.is_empty() {
                let head = self.take_frame(wire.ring())?;
                self.put_used_packet_aside(wire);
                if head.is_some() {
                    return Ok(head);
                }
            } else if has_all_frames && self.pending.is_empty() {
                self.state = InboundState::BetweenMessages;
                return Ok(Some(Received::Body(mem::take(&mut self.body).into_buffers())));
            } else if !self.finish_pending_step(wire)? {
                break;
            }
            progress = Some(Received::Activity);
        }
        Ok(progress)
    }

    /// Consumes the first packet if nothing is left in it, or queues it behind the READs.
    fn put_used_packet_aside(&mut self, wire: &mut impl Wire) {
        if self.unread.is_none()
            && let Some(packet) = self.packets.pop_front_if(|packet| packet.is_empty())
        {
            if self.pending.is_empty() {
                self.consume(packet, wire);
            } else {
                self.pending.push_back(Pending::UsedPacket(packet));
            }
        }
    }

    /// Posts the packet's slot as a receive again, which earns the peer a credit.
    fn consume(&mut self, packet: Packet, wire: &mut impl Wire) {
        self.consumed = self.consumed.wrapping_add(1);
        self.unreported.packets += 1;
        self.unreported.bytes += packet.len;
        self.unreported.has_offers |= packet.has_offers;
        wire.receive(packet.into_slot());
    }

    /// Takes a frame or an offer off the first packet. Returns the frame if it is a head.
    fn take_frame(&mut self, ring: &[u8]) -> Result<Option<Received>, Damage> {
        let packet = &mut self.packets[0];
        let mut offered_from = None;
        if packet.rest(ring).starts_with(&OFFER_MAGIC) {
            let offer: Offer = bytemuck::pod_read_unaligned(packet.take(OFFER_LEN, ring)?);
            offered_from = Some(offer.check()?);
            packet.has_offers = true;
        }
        let header = Header::decode(&bytemuck::pod_read_unaligned(packet.take(HEADER_LEN, ring)?))?;
        if header.sequence != self.sequence {
            return Err(Damage::Sequence);
        }
        self.sequence = self.sequence.wrapping_add(1);
        let (len, frame_crc) = (header.payload_len, header.payload_crc);
        let fits_body = self.remaining.checked_sub(len as u64) == Some(header.remaining);
        match (header.kind, self.state, offered_from) {
            (FrameKind::Heartbeat, _, None) => return Ok(None),
            (FrameKind::Head | FrameKind::Whole, InboundState::BetweenMessages, None) => {
                let mut head = packet.take(len, ring)?.to_vec();
                if crc32fast::hash(&head) != frame_crc {
                    return Err(Damage::PayloadCrc);
                }
                if header.kind == FrameKind::Whole {
                    let head_len = len - header.remaining as usize;
                    self.whole_body.extend_from_slice(&head[head_len..]);
                    head.truncate(head_len);
                }
                self.remaining = header.remaining;
                self.state = InboundState::AwaitingBuffers;
                return Ok(Some(Received::Head { head, body_len: self.remaining }));
            }
            (FrameKind::Body, InboundState::Body, Some(from)) if fits_body => {
                self.unread = Some(UnreadOffer { from, len, frame_crc });
            }
            (FrameKind::Body, InboundState::Body, None) if fits_body => {
                self.copy_payload(&header, ring)?;
            }
            _ => return Err(Damage::Misfit),
        }
        self.remaining = header.remaining;
        Ok(None)
    }

    /// Copies a body frame's payload from the first packet into the body, and checks the copy.
    fn copy_payload(&mut self, header: &Header, ring: &[u8]) -> Result<(), Damage> {
        let (mut payload, mut crc) =
            (self.packets[0].take(header.payload_len, ring)?, Hasher::new());
        while !payload.is_empty() {
            let (index, mut piece) = self.body.lend(payload.len());
            fill(&mut piece, &mut payload);
            crc.update(&piece);
            if self.pending.is_empty() {
                self.body.restore(index, piece);
            } else {
                self.pending.push_back(Pending::Copied(index, piece));
            }
        }
        if crc.finalize() == header.payload_crc { Ok(()) } else { Err(Damage::PayloadCrc) }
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
        let is_last = buffer.len() == len;
        if !is_last {
            let address = from.address.wrapping_add(buffer.len() as u64);
            let from = RemoteAddress { address, ..from };
            self.unread = Some(UnreadOffer { from, len: len - buffer.len(), frame_crc });
        }
        self.pending.push_back(Pending::Read { target, frame_crc: is_last.then_some(frame_crc) });
        self.reads += 1;
        wire.read(buffer, from);
        Ok(())
    }

    /// Finishes the oldest pending step, and returns whether it could.
    fn finish_pending_step(&mut self, wire: &mut impl Wire) -> Result<bool, Damage> {
        let has_read = !self.completed_reads.is_empty();
        match self.pending.pop_front_if(|step| has_read || !matches!(step, Pending::Read { .. })) {
            Some(Pending::Read { target, frame_crc }) => self.check_read(target, frame_crc)?,
            Some(Pending::Copied(index, piece)) => self.body.restore(index, piece),
            Some(Pending::UsedPacket(packet)) => self.consume(packet, wire),
            None => return Ok(false),
        }
        Ok(true)
    }

    /// Puts the bytes of the oldest READ in their place, and checks the frame if it is now
    /// complete.
    fn check_read(&mut self, target: ReadTarget, frame_crc: Option<u32>) -> Result<(), Damage> {
        let fetched = self.completed_reads.pop_front().expect("the READ has completed");
        self.reads -= 1;
        self.crc.update(&fetched);
        match target {
            ReadTarget::Direct(index) => self.body.restore(index, fetched),
            ReadTarget::Bounced(pieces) => {
                let mut bytes = &fetched[..];
                for (index, mut piece) in pieces {
                    fill(&mut piece, &mut bytes);
                    self.body.restore(index, piece);
                }
            }
        }
        match frame_crc {
            Some(expected) if mem::take(&mut self.crc).finalize() != expected => {
                Err(Damage::PayloadCrc)
            }
            _ => Ok(()),
        }
    }
}

/// Fills `piece` from the front of `bytes`, and moves `bytes` past that part.
fn fill(piece: &mut [u8], bytes: &mut &[u8]) {
    piece.copy_from_slice(
        bytes.split_off(..piece.len()).expect("a piece is no longer than its bytes"),
    );
}
