//! The heads that a client and a server exchange: a tag, and for some a little-endian `u64`.

use outrigger_transport::{Buf, Message};

/// The service name for [`Options::new`](outrigger_transport::Options::new).
pub const SERVICE: &str = "bench";

#[derive(Clone, Copy, Debug)]
pub enum Request {
    /// Send the body back.
    Echo = 1,
    /// Count the body, and do not answer.
    Sink = 2,
    /// Say what was counted since the last tally.
    Tally = 3,
}

impl Request {
    pub fn message(self, body: Vec<Buf>) -> Message {
        Message::new(vec![self as u8], body)
    }

    pub fn decode(head: &[u8]) -> Option<Self> {
        [Self::Echo, Self::Sink, Self::Tally].into_iter().find(|&kind| head == [kind as u8])
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reply {
    /// The first message on a connection. A longer body than this ends it.
    Welcome {
        max_size: u64,
    },
    Echo,
    Tally {
        bytes: u64,
    },
}

impl Reply {
    pub fn message(self, body: Vec<Buf>) -> Message {
        let numbered = |tag: u8, number: u64| [&[tag][..], &number.to_le_bytes()].concat();
        let head = match self {
            Self::Welcome { max_size } => numbered(0, max_size),
            Self::Echo => vec![1],
            Self::Tally { bytes } => numbered(3, bytes),
        };
        Message::new(head, body)
    }

    pub fn decode(head: &[u8]) -> Option<Self> {
        let number = |bytes: &[u8]| bytes.try_into().ok().map(u64::from_le_bytes);
        match head {
            [0, rest @ ..] => number(rest).map(|max_size| Self::Welcome { max_size }),
            [1] => Some(Self::Echo),
            [3, rest @ ..] => number(rest).map(|bytes| Self::Tally { bytes }),
            _ => None,
        }
    }
}
