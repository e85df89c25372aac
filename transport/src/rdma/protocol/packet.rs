//! The bytes of one SEND: a prefix, then frames, then offers. A receipt is a prefix alone.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use crate::frame::{HEADER_LEN, Header};
use crate::rdma::RdmaError;
use crate::{BufMut, Damage};

/// The length of the longest packet. It is just under 8 KiB, so that a ring with its receipts fits
/// 384 KiB.
pub const PACKET_LEN: usize = 8128;
pub const PREFIX_LEN: usize = size_of::<PacketPrefix>();
pub const OFFER_LEN: usize = size_of::<Offer>();
const VERSION: u16 = 1;

/// An address in the sender's registered memory, with the key (`rkey`) that allows reading it.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C, packed)]
pub struct RemoteAddress {
    pub address: u64,
    pub key: u32,
}

/// A body frame whose payload stays with the sender until it is read.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, packed)]
pub struct Offer {
    pub header: [u8; HEADER_LEN],
    pub payload: RemoteAddress,
}

/// The first bytes of every packet, laid out as they are on the wire.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, packed)]
struct PacketPrefix {
    /// The checksum of the rest of the prefix and of the offers. Frames have their own checksums.
    crc: u32,
    version: u16,
    frames_len: u16,
    /// How many of the other side's data packets were consumed so far. It wraps.
    consumed: u32,
}

fn checksum(packet: &[u8], offers: &Range<usize>) -> u32 {
    let mut crc = crc32fast::Hasher::new();
    crc.update(&packet[size_of::<u32>()..PREFIX_LEN]);
    crc.update(&packet[offers.clone()]);
    crc.finalize()
}

/// A packet that is being written.
pub struct PacketBuilder {
    slot: BufMut,
    /// The range of the offers in `slot`: it starts where the frames end, and ends with the packet.
    offers: Range<usize>,
}

impl PacketBuilder {
    pub fn new(slot: BufMut) -> Self {
        Self { slot, offers: PREFIX_LEN..PREFIX_LEN }
    }

    /// How many more bytes of frames fit. No frame may follow an offer.
    pub fn frame_room(&self) -> usize {
        if self.offers.is_empty() { self.slot.len() - self.offers.end } else { 0 }
    }

    pub fn has_offer_room(&self) -> bool {
        self.slot.len() - self.offers.end >= OFFER_LEN
    }

    /// Adds `len` bytes to the frames, for the caller to fill.
    pub fn extend(&mut self, len: usize) -> &mut [u8] {
        assert!(len <= self.frame_room());
        let start = self.offers.end;
        self.offers = start + len..start + len;
        &mut self.slot[start..start + len]
    }

    pub fn offer(&mut self, header: &Header, payload: RemoteAddress) {
        let offer = Offer { header: header.encode(), payload };
        self.slot[self.offers.end..][..OFFER_LEN].copy_from_slice(bytemuck::bytes_of(&offer));
        self.offers.end += OFFER_LEN;
    }

    /// Writes the prefix, and returns the slot and the packet's length.
    pub fn seal(mut self, consumed: u32) -> (BufMut, usize) {
        let frames_len = (self.offers.start - PREFIX_LEN) as u16;
        let prefix = PacketPrefix { crc: 0, version: VERSION, frames_len, consumed };
        self.slot[..PREFIX_LEN].copy_from_slice(bytemuck::bytes_of(&prefix));
        let crc = checksum(&self.slot, &self.offers);
        self.slot[..size_of::<u32>()].copy_from_slice(&crc.to_le_bytes());
        (self.slot, self.offers.end)
    }
}

/// A packet that has arrived. `frames` and `offers` are the ranges of `slot` that have not been
/// taken yet.
pub struct Packet {
    slot: BufMut,
    frames: Range<usize>,
    offers: Range<usize>,
    /// How many of this side's data packets the peer had consumed when it sent this packet.
    pub consumed: u32,
}

impl Packet {
    pub fn parse(slot: BufMut, len: usize) -> Result<Self, RdmaError> {
        let bytes = slot.get(..len).ok_or(Damage::Misfit)?;
        let prefix = bytes.get(..PREFIX_LEN).ok_or(Damage::Misfit)?;
        let PacketPrefix { crc, version, frames_len, consumed } =
            bytemuck::pod_read_unaligned(prefix);
        let frames = PREFIX_LEN..PREFIX_LEN + usize::from(frames_len);
        let offers = frames.end..len;
        if frames.end > len || crc != checksum(bytes, &offers) {
            return Err(Damage::HeaderCrc.into());
        }
        if version != VERSION {
            return Err(RdmaError::Protocol("another version of the RDMA protocol"));
        }
        if !offers.len().is_multiple_of(OFFER_LEN) {
            return Err(Damage::Misfit.into());
        }
        Ok(Self { slot, frames, offers, consumed })
    }

    pub fn has_frames(&self) -> bool {
        !self.frames.is_empty()
    }

    pub fn is_empty(&self) -> bool {
        self.frames.is_empty() && self.offers.is_empty()
    }

    /// The next `len` bytes of the frames, or as many as there are.
    pub fn take_up_to(&mut self, len: usize) -> &[u8] {
        let start = self.frames.start;
        self.frames.start += len.min(self.frames.len());
        &self.slot[start..self.frames.start]
    }

    pub fn take_offer(&mut self) -> Option<Offer> {
        let bytes = self.slot[self.offers.clone()].get(..OFFER_LEN)?;
        self.offers.start += OFFER_LEN;
        Some(bytemuck::pod_read_unaligned(bytes))
    }

    pub fn into_slot(self) -> BufMut {
        self.slot
    }
}
