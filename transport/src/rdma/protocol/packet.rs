//! The bytes of a packet: a prefix, and then either the contents or their place in the ring. The
//! contents are frames and offers. A receipt is a prefix alone.

use std::ops::Range;

use bytemuck::{Pod, Zeroable, bytes_of};

use super::{RING_LEN, Wire};
use crate::rdma::RdmaError;
use crate::{BufMut, Damage};

/// The length of the longest SEND.
pub const SLOT_LEN: usize = 2 << 10;
pub const PREFIX_LEN: usize = size_of::<Prefix>();
/// The bytes that a packet takes in the staging area before its contents.
pub const LEAD_LEN: usize = PREFIX_LEN + size_of::<RingPlace>();
pub const OFFER_LEN: usize = size_of::<Offer>();
/// What an offer has where a frame has its magic number.
pub const OFFER_MAGIC: [u8; 4] = *b"READ";
const VERSION: u16 = 2;
const CRC_LEN: usize = size_of::<u32>();

/// An address in registered memory, with the key (`rkey`) that gives a peer access to it.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C, packed)]
pub struct RemoteAddress {
    pub address: u64,
    pub key: u32,
}

/// Stands before the header of a body frame whose payload stays with the sender until it is read.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, packed)]
pub struct Offer {
    magic: [u8; 4],
    payload: RemoteAddress,
    /// The checksum of `payload`.
    crc: u32,
}

impl Offer {
    pub fn new(payload: RemoteAddress) -> Self {
        Self { magic: OFFER_MAGIC, payload, crc: crc32fast::hash(bytes_of(&payload)) }
    }

    /// Where to read the payload.
    pub fn check(self) -> Result<RemoteAddress, Damage> {
        let is_sound = self.crc == crc32fast::hash(bytes_of(&self.payload));
        if is_sound { Ok(self.payload) } else { Err(Damage::HeaderCrc) }
    }
}

/// The first bytes of every SEND, laid out as they are on the wire.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, packed)]
struct Prefix {
    /// The checksum of the rest of the prefix, and of the [`RingPlace`] if one follows. The contents
    /// have their own checksums.
    crc: u32,
    version: u16,
    /// 1 if a [`RingPlace`] follows, and 0 if the contents do.
    is_in_ring: u16,
    /// How many of the other side's data packets were consumed so far. It wraps.
    consumed: u32,
}

/// Where in the receiver's ring a packet's contents have been written.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, packed)]
struct RingPlace {
    start: u32,
    len: u32,
}

/// Puts the prefix in front of `contents`, a range of the staging area, and sends the packet.
pub fn send(contents: Range<usize>, consumed: u32, wire: &mut impl Wire) {
    let is_in_ring = PREFIX_LEN + contents.len() > SLOT_LEN;
    let start = contents.start - if is_in_ring { LEAD_LEN } else { PREFIX_LEN };
    let lead = &mut wire.staging()[start..contents.start];
    let prefix = Prefix { crc: 0, version: VERSION, is_in_ring: is_in_ring.into(), consumed };
    lead[..PREFIX_LEN].copy_from_slice(bytes_of(&prefix));
    if is_in_ring {
        let place = RingPlace { start: contents.start as u32, len: contents.len() as u32 };
        lead[PREFIX_LEN..].copy_from_slice(bytes_of(&place));
    }
    let crc = crc32fast::hash(&lead[CRC_LEN..]);
    lead[..CRC_LEN].copy_from_slice(&crc.to_le_bytes());
    if is_in_ring {
        wire.send(Some(contents.clone()), start..contents.start);
    } else {
        wire.send(None, start..contents.end);
    }
}

/// A packet that has arrived.
pub struct Packet {
    slot: BufMut,
    is_in_ring: bool,
    /// The part of the contents that has not been taken yet, as a range of the ring or of `slot`.
    contents: Range<usize>,
    /// The length of all its contents.
    pub len: usize,
    /// Whether an offer has been taken from it.
    pub has_offers: bool,
    /// How many of this side's data packets the peer had consumed when it sent this packet.
    pub consumed: u32,
}

impl Packet {
    /// Checks a SEND of `len` bytes.
    pub fn parse(slot: BufMut, len: usize) -> Result<Self, RdmaError> {
        let bytes = slot.get(..len).ok_or(Damage::Misfit)?;
        let prefix = bytes.get(..PREFIX_LEN).ok_or(Damage::Misfit)?;
        let Prefix { crc, version, is_in_ring, consumed } = bytemuck::pod_read_unaligned(prefix);
        let is_in_ring = is_in_ring != 0;
        if crc != crc32fast::hash(&(if is_in_ring { bytes } else { prefix })[CRC_LEN..]) {
            return Err(Damage::HeaderCrc.into());
        }
        if version != VERSION {
            return Err(RdmaError::Protocol("another version of the RDMA protocol"));
        }
        let mut contents = PREFIX_LEN..len;
        if is_in_ring {
            let RingPlace { start, len } =
                bytemuck::try_pod_read_unaligned(&bytes[contents]).map_err(|_| Damage::Misfit)?;
            contents = start as usize..(start as usize).saturating_add(len as usize);
        }
        if contents.end > RING_LEN {
            return Err(Damage::Misfit.into());
        }
        Ok(Self { slot, is_in_ring, len: contents.len(), contents, has_offers: false, consumed })
    }

    /// Whether nothing is left to take.
    pub fn is_empty(&self) -> bool {
        self.contents.is_empty()
    }

    /// The contents, if they are in the ring.
    pub fn ring_range(&self) -> Option<Range<usize>> {
        self.is_in_ring.then(|| self.contents.clone())
    }

    /// The contents that have not been taken yet. The peer can change those in the ring at any
    /// time, so copy bytes before checking them.
    pub fn rest<'a>(&'a self, ring: &'a [u8]) -> &'a [u8] {
        &(if self.is_in_ring { ring } else { &self.slot })[self.contents.clone()]
    }

    /// Takes the next `len` bytes of the contents.
    pub fn take<'a>(&'a mut self, len: usize, ring: &'a [u8]) -> Result<&'a [u8], Damage> {
        if len > self.contents.len() {
            return Err(Damage::Misfit);
        }
        self.contents.start += len;
        let end = self.contents.start;
        Ok(&(if self.is_in_ring { ring } else { &self.slot })[end - len..end])
    }

    pub fn into_slot(self) -> BufMut {
        self.slot
    }
}
