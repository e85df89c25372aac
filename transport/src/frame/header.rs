//! The 28 bytes in front of every frame.

use bytemuck::{Pod, Zeroable};

use crate::{Damage, Message};

// Headers and tensors go on the wire as they lie in memory, and the wire is little-endian.
const _: () = assert!(cfg!(target_endian = "little"), "Outrigger needs a little-endian host");

pub const HEADER_LEN: usize = size_of::<RawHeader>();
pub const MAX_PAYLOAD: usize = 1 << 20;
const VERSION: u8 = 1;
const MAGIC: [u8; 4] = *b"OTRG";

/// What a frame's payload is: a message's head, a part of its body, nothing, or all of a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FrameKind {
    Head = 1,
    Body = 2,
    Heartbeat = 3,
    /// A head and a short body under one header, which halves the checksums of a small message.
    Whole = 4,
}

/// A frame's header, decoded and checked.
#[derive(Clone, Copy, Debug)]
pub struct Header {
    pub kind: FrameKind,
    /// Counts the connection's frames, and wraps.
    pub sequence: u16,
    pub payload_len: usize,
    /// How many bytes of this message's body follow this frame. In a whole message, how many of the
    /// payload's last bytes are its body.
    pub remaining: u64,
    pub payload_crc: u32,
}

/// A frame's header, laid out as it is on the wire.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, packed)]
struct RawHeader {
    magic: [u8; 4],
    version: u8,
    kind: u8,
    sequence: u16,
    payload_len: u32,
    remaining: u64,
    payload_crc: u32,
    header_crc: u32,
}

impl RawHeader {
    fn crc(&self) -> u32 {
        crc32fast::hash(&bytemuck::bytes_of(self)[..HEADER_LEN - size_of::<u32>()])
    }
}

impl Header {
    pub fn encode(&self) -> [u8; HEADER_LEN] {
        debug_assert!(self.payload_len <= MAX_PAYLOAD);
        let mut raw = RawHeader {
            magic: MAGIC,
            version: VERSION,
            kind: self.kind as u8,
            sequence: self.sequence,
            payload_len: self.payload_len as u32,
            remaining: self.remaining,
            payload_crc: self.payload_crc,
            header_crc: 0,
        };
        raw.header_crc = raw.crc();
        bytemuck::cast(raw)
    }

    /// Checks and decodes a header. No field but the magic number is used before the checksum has
    /// passed.
    #[inline(always)]
    pub fn decode(bytes: &[u8; HEADER_LEN]) -> Result<Self, Damage> {
        let raw: RawHeader = bytemuck::cast(*bytes);
        if raw.magic != MAGIC {
            return Err(Damage::Magic);
        }
        if raw.header_crc != raw.crc() {
            return Err(Damage::HeaderCrc);
        }
        if raw.version != VERSION {
            return Err(Damage::Version { theirs: raw.version, ours: VERSION });
        }
        let payload_len = raw.payload_len as usize;
        let kind = match (raw.kind, payload_len) {
            (1, ..=Message::MAX_HEAD) => FrameKind::Head,
            (2, 1..=MAX_PAYLOAD) => FrameKind::Body,
            (3, 0) => FrameKind::Heartbeat,
            (4, ..=Message::MAX_HEAD) if raw.remaining <= payload_len as u64 => FrameKind::Whole,
            _ => return Err(Damage::Misfit),
        };
        let RawHeader { sequence, remaining, payload_crc, .. } = raw;
        Ok(Self { kind, sequence, payload_len, remaining, payload_crc })
    }
}
