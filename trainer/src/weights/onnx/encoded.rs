//! Protobuf bytes with gaps, into which the weights are streamed later.

use prost::Message;
use prost::encoding::{WireType, encode_key, encode_varint};

/// An encoded message, or the content of a field of bytes.
#[derive(Default)]
pub struct Encoded(Vec<Piece>);

/// A stretch of an [`Encoded`].
pub enum Piece {
    Bytes(Vec<u8>),
    /// Room for this many bytes.
    Gap(Gap, u64),
}

/// What a gap is for. The number is a parameter's index.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Gap {
    Values(usize),
    /// The keys of a hashed table.
    Keys(usize),
    /// The row number of each of those keys.
    RowNumbers(usize),
}

impl Piece {
    fn len(&self) -> u64 {
        match self {
            Self::Bytes(bytes) => bytes.len() as u64,
            Self::Gap(_, len) => *len,
        }
    }
}

impl Encoded {
    pub fn new(pieces: impl Into<Vec<Piece>>) -> Self {
        Self(pieces.into())
    }

    pub fn message(message: &impl Message) -> Self {
        Self::new([Piece::Bytes(message.encode_to_vec())])
    }

    /// Appends a field that holds `content`. Protobuf allows a message's fields in any order.
    pub fn push_field(&mut self, tag: u32, content: Self) {
        let mut head = Vec::new();
        encode_key(tag, WireType::LengthDelimited, &mut head);
        encode_varint(content.len(), &mut head);
        self.0.push(Piece::Bytes(head));
        self.0.extend(content.0);
    }

    pub fn with_field(mut self, tag: u32, content: Self) -> Self {
        self.push_field(tag, content);
        self
    }

    /// Appends the fields of `message`, which must be of this message's type.
    pub fn push_fields(&mut self, message: &impl Message) {
        self.0.push(Piece::Bytes(message.encode_to_vec()));
    }

    /// The size in bytes, or `u64::MAX` if it is even more.
    pub fn len(&self) -> u64 {
        self.0.iter().map(Piece::len).fold(0, u64::saturating_add)
    }

    /// Yields each piece with its offset.
    pub fn pieces(&self) -> impl Iterator<Item = (u64, &Piece)> {
        self.0.iter().scan(0, |end, piece| {
            *end += piece.len();
            Some((*end - piece.len(), piece))
        })
    }
}
