//! The 28 bytes in front of every frame.

use bytemuck::{Pod, Zeroable};

use crate::{Damage, Message};

// Headers and tensors are cast, not converted.
const _: () = assert!(cfg!(target_endian = "little"), "Outrigger needs a little-endian host");

pub const HEADER_LEN: usize = size_of::<Wire>();
pub const MAX_PAYLOAD: usize = 1 << 20;
const VERSION: u8 = 1;
const MAGIC: [u8; 4] = *b"OTRG";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Head = 1,
    Body = 2,
    Heartbeat = 3,
}

#[derive(Clone, Copy, Debug)]
pub struct Header {
    pub kind: Kind,
    /// Counts the connection's frames, and wraps.
    pub sequence: u16,
    pub payload_len: usize,
    /// The bytes of this message's body that follow this frame.
    pub remaining: u64,
    pub payload_crc: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, packed)]
struct Wire {
    magic: [u8; 4],
    version: u8,
    kind: u8,
    sequence: u16,
    payload_len: u32,
    remaining: u64,
    payload_crc: u32,
    header_crc: u32,
}

impl Wire {
    fn crc(&self) -> u32 {
        crc32fast::hash(&bytemuck::bytes_of(self)[..HEADER_LEN - size_of::<u32>()])
    }
}

impl Header {
    pub fn encode(&self) -> [u8; HEADER_LEN] {
        debug_assert!(self.payload_len <= MAX_PAYLOAD);
        let mut wire = Wire {
            magic: MAGIC,
            version: VERSION,
            kind: self.kind as u8,
            sequence: self.sequence,
            payload_len: self.payload_len as u32,
            remaining: self.remaining,
            payload_crc: self.payload_crc,
            header_crc: 0,
        };
        wire.header_crc = wire.crc();
        bytemuck::cast(wire)
    }

    /// Believes no field before the checksum has passed.
    #[inline(always)]
    pub fn decode(bytes: &[u8; HEADER_LEN]) -> Result<Self, Damage> {
        let wire: Wire = bytemuck::cast(*bytes);
        if wire.magic != MAGIC {
            return Err(Damage::Magic);
        }
        if wire.header_crc != wire.crc() {
            return Err(Damage::HeaderCrc);
        }
        if wire.version != VERSION {
            return Err(Damage::Version { theirs: wire.version, ours: VERSION });
        }
        let payload_len = wire.payload_len as usize;
        let kind = match (wire.kind, payload_len) {
            (1, ..=Message::MAX_HEAD) => Kind::Head,
            (2, 1..=MAX_PAYLOAD) => Kind::Body,
            (3, 0) => Kind::Heartbeat,
            _ => return Err(Damage::Misfit),
        };
        let Wire { sequence, remaining, payload_crc, .. } = wire;
        Ok(Self { kind, sequence, payload_len, remaining, payload_crc })
    }
}
