//! Turns packets into heads and bodies, and reads offered frames into their destination.
//!
//! A packet is consumed, and its credit owed, once all that it holds or offers has been checked.

use std::collections::VecDeque;
use std::mem;

use crc32fast::Hasher;

use super::landing::{Home, Landing};
use super::packet::Packet;
use super::{READS, Remote, WINDOW, Wire};
use crate::frame::{HEADER_LEN, Header, Kind};
use crate::rdma::Failure;
use crate::{BufMut, Damage, Received};

/// The most that one READ fetches for small buffers. Every bounce buffer has this size.
const BOUNCE_LEN: usize = 64 << 10;

#[derive(Default)]
pub struct Inbound {
    packets: VecDeque<Packet>,
    sequence: u16,
    phase: Phase,
    /// The bytes of the current body that no header has announced yet.
    remaining: u64,
    landing: Landing,
    /// The part of an offered frame that no READ has asked for yet.
    unread: Option<Unread>,
    reads: VecDeque<Read>,
    /// The targets of the first `reads`, filled but not yet checked.
    filled: VecDeque<BufMut>,
    /// Of the offered frame that is being checked.
    crc: Hasher,
    /// Counts consumed packets, and wraps.
    pub consumed: u32,
    /// A packet with offers was consumed. Its sender is waiting to hear of it.
    pub sender_waits: bool,
    pub may_read: bool,
}

#[derive(Default)]
enum Phase {
    #[default]
    Between,
    /// Only a head's payload may run on into the next packets.
    Head {
        header: Header,
        head: Vec<u8>,
    },
    AwaitingBuffers,
    Body,
}

struct Unread {
    from: Remote,
    len: usize,
    frame_crc: u32,
}

struct Read {
    target: Target,
    /// Set on a frame's last READ.
    frame_crc: Option<u32>,
    /// Set on a packet's last READ.
    packet: Option<Packet>,
}

enum Target {
    Direct(Home),
    Bounced(Vec<(Home, BufMut)>),
}

impl Inbound {
    pub fn is_awaiting_buffers(&self) -> bool {
        matches!(self.phase, Phase::AwaitingBuffers)
    }

    pub fn push_packet(&mut self, packet: Packet) -> Result<(), Failure> {
        if self.packets.len() >= WINDOW {
            return Err(Failure::Protocol("more packets than the window allows"));
        }
        self.packets.push_back(packet);
        Ok(())
    }

    pub fn push_filled(&mut self, target: BufMut) {
        self.filled.push_back(target);
    }

    pub fn land(&mut self, buffers: Vec<BufMut>) {
        assert!(self.is_awaiting_buffers(), "no head is waiting for buffers");
        let offered: u64 = buffers.iter().map(|buffer| buffer.len() as u64).sum();
        assert_eq!(offered, self.remaining, "the buffers must be as long as the body");
        self.landing = Landing::new(buffers);
        self.phase = Phase::Body;
    }

    /// The buffers given to `land`, once the wire has given up the targets of unfinished READs.
    pub fn into_unfilled(mut self, unfinished: impl IntoIterator<Item = BufMut>) -> Vec<BufMut> {
        for (read, target) in self.reads.into_iter().zip(self.filled.into_iter().chain(unfinished))
        {
            let pieces = match read.target {
                Target::Direct(home) => vec![(home, target)],
                Target::Bounced(pieces) => pieces,
            };
            pieces.into_iter().for_each(|(home, piece)| self.landing.restore(home, piece));
        }
        self.landing.into_buffers()
    }

    /// Goes on to the next head or body, or as far as it can. The window bounds the work.
    pub fn poll(&mut self, wire: &mut impl Wire) -> Result<Option<Received>, Failure> {
        let mut progress = None;
        while !self.is_awaiting_buffers() {
            let is_reading = self.unread.is_some() || !self.reads.is_empty();
            if matches!(self.phase, Phase::Body) && self.remaining == 0 && !is_reading {
                self.phase = Phase::Between;
                return Ok(Some(Received::Body(mem::take(&mut self.landing).into_buffers())));
            }
            let next_is_frame = self.packets.front().map(Packet::has_frames);
            if self.unread.is_some() && self.reads.len() < READS {
                self.post_read(wire)?;
            } else if self.unread.is_none()
                && next_is_frame == Some(false)
                && (self.remaining > 0 || !is_reading)
            {
                self.open_offer()?;
            } else if let Some(target) = self.filled.pop_front() {
                self.check_read(target, wire)?;
            } else if next_is_frame == Some(true) && !is_reading {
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

    fn consume(&mut self, packet: Packet, wire: &mut impl Wire) {
        wire.receive(packet.into_slot());
        self.consumed = self.consumed.wrapping_add(1);
    }

    /// Takes a frame, or part of a head, off the first packet. Gives a head that is complete.
    fn take_frame(&mut self) -> Result<Option<Received>, Damage> {
        if !matches!(self.phase, Phase::Head { .. }) {
            let bytes = self.packets[0].take_up_to(HEADER_LEN).try_into();
            let header = self.check_header(&bytes.map_err(|_| Damage::Misfit)?)?;
            match (header.kind, &self.phase) {
                (Kind::Heartbeat, _) => {}
                (Kind::Head, Phase::Between) => self.phase = Phase::Head { header, head: vec![] },
                _ => self.copy_body_frame(&header)?,
            }
        }
        let Phase::Head { header, head } = &mut self.phase else { return Ok(None) };
        head.extend(self.packets[0].take_up_to(header.payload_len - head.len()));
        if head.len() < header.payload_len {
            return Ok(None);
        }
        if crc32fast::hash(head) != header.payload_crc {
            return Err(Damage::PayloadCrc);
        }
        self.remaining = header.remaining;
        let head = mem::take(head);
        self.phase = Phase::AwaitingBuffers;
        Ok(Some(Received::Head { head, body_len: self.remaining }))
    }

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
        if !matches!((header.kind, &self.phase), (Kind::Body, Phase::Body)) || !fits {
            return Err(Damage::Misfit);
        }
        self.remaining = header.remaining;
        Ok(())
    }

    fn copy_body_frame(&mut self, header: &Header) -> Result<(), Damage> {
        self.start_body_frame(header)?;
        let payload = self.packets[0].take_up_to(header.payload_len);
        if payload.len() < header.payload_len {
            return Err(Damage::Misfit);
        }
        if crc32fast::hash(payload) != header.payload_crc {
            return Err(Damage::PayloadCrc);
        }
        self.landing.copy_in(payload);
        Ok(())
    }

    fn open_offer(&mut self) -> Result<(), Failure> {
        if !self.may_read {
            return Err(Failure::Protocol("an offer before the handshake"));
        }
        let offer = self.packets[0].take_offer().ok_or(Damage::Misfit)?;
        let header = self.check_header(&offer.header)?;
        self.start_body_frame(&header)?;
        let (len, frame_crc) = (header.payload_len, header.payload_crc);
        self.unread = Some(Unread { from: offer.payload, len, frame_crc });
        Ok(())
    }

    fn post_read(&mut self, wire: &mut impl Wire) -> Result<(), Failure> {
        let Some(Unread { from, len, frame_crc }) = self.unread.take() else { return Ok(()) };
        let (target, buffer) = if self.landing.next_is_large() {
            let (home, piece) = self.landing.lend(len);
            (Target::Direct(home), piece)
        } else {
            let mut bounce = wire.bounce_buffer(BOUNCE_LEN)?;
            let (limit, mut gathered, mut pieces) = (len.min(BOUNCE_LEN), 0, Vec::new());
            while gathered < limit && !self.landing.next_is_large() {
                let (home, piece) = self.landing.lend(limit - gathered);
                gathered += piece.len();
                pieces.push((home, piece));
            }
            (Target::Bounced(pieces), bounce.split_to(gathered))
        };
        let read = if buffer.len() < len {
            let from = Remote { address: from.address.wrapping_add(buffer.len() as u64), ..from };
            self.unread = Some(Unread { from, len: len - buffer.len(), frame_crc });
            Read { target, frame_crc: None, packet: None }
        } else {
            let packet = self.packets.pop_front_if(|packet| packet.is_empty());
            Read { target, frame_crc: Some(frame_crc), packet }
        };
        self.reads.push_back(read);
        wire.read(buffer, from);
        Ok(())
    }

    fn check_read(&mut self, filled: BufMut, wire: &mut impl Wire) -> Result<(), Damage> {
        let read = self.reads.pop_front().expect("only posted READs complete");
        self.crc.update(&filled);
        match read.target {
            Target::Direct(home) => self.landing.restore(home, filled),
            Target::Bounced(pieces) => {
                let mut bytes = &filled[..];
                for (home, mut piece) in pieces {
                    let (front, rest) = bytes.split_at(piece.len());
                    piece.copy_from_slice(front);
                    self.landing.restore(home, piece);
                    bytes = rest;
                }
            }
        }
        if read.frame_crc.is_some_and(|expected| mem::take(&mut self.crc).finalize() != expected) {
            return Err(Damage::PayloadCrc);
        }
        if let Some(packet) = read.packet {
            self.consume(packet, wire);
            self.sender_waits = true;
        }
        Ok(())
    }
}
