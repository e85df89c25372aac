//! What a client and a server exchange.
//!
//! A head is a tag, and for a numbered message a little-endian `u64`. Whatever is not timed is an
//! [`Ask`] or an [`Answer`], as JSON in the body.

mod burst;
mod sample;

use std::time::Duration;

use outrigger_transport::{Buf, Error, Message, Pool, Segments};
use serde::{Deserialize, Serialize};

use crate::machine::{Machine, Usage};
pub use burst::{Burst, Flow, Moved, Route};
pub use sample::{Counts, EventKind, MAX_HOSTS, Order, Packets, Sample, Traffic};

/// The service name for [`Options::new`](outrigger_transport::Options::new).
pub const SERVICE: &str = "bench";
/// The longest body of an [`Ask`] or an [`Answer`].
pub const MAX_JSON: u64 = 16 << 20;
/// A peer's durations are cut to this, so that adding one to the time cannot overflow.
pub const LONGEST: Duration = Duration::from_secs(10 * 365 * 86_400);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Request {
    Ask,
    /// Send the body back.
    Echo,
    /// Count the body, and do not answer.
    Sink,
    /// Check the body against its number, and send it back.
    Check(u64),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reply {
    Answer,
    Echo,
    /// One message of an [`Ask::Stream`].
    Stream,
    Checked {
        number: u64,
        was_right: bool,
    },
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Ask {
    Status,
    /// Send bodies of this size for this long, and then `Streamed`.
    Stream {
        size: u64,
        duration: Duration,
    },
    /// Stream to or from another server, and answer `Moved`.
    Burst(Burst),
    /// Soak the links to other servers, if that has not begun, and answer `Samples`.
    Soak(Order),
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Answer {
    Welcome(Welcome),
    Status(Status),
    Streamed {
        messages: u64,
    },
    Moved(Moved),
    /// One for each of the order's peers.
    Samples(Vec<Sample>),
    Failed(String),
}

/// The first message on a connection.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Welcome {
    /// A longer body ends the connection.
    pub max_size: u64,
    /// Each has a thread of its own.
    pub ports: Vec<u16>,
    pub machine: Machine,
}

#[derive(Serialize, Deserialize)]
pub struct Status {
    /// The messages and bytes that were counted since the last status.
    pub sunk: (u64, u64),
    /// The frames that failed their checks, on all connections from this client's incarnation.
    pub damaged_frames: u64,
    /// On this connection: sent, resent and spurious.
    pub segments: Option<[u32; 3]>,
    pub cpu_seconds: f64,
    pub usage: Usage,
}

pub fn segment_counts(Segments { sent, resent, spurious, .. }: Segments) -> [u32; 3] {
    [sent, resent, spurious]
}

impl Request {
    pub fn message(self, body: Buf) -> Message {
        let head = match self {
            Self::Ask => vec![0],
            Self::Echo => vec![1],
            Self::Sink => vec![2],
            Self::Check(number) => numbered(3, number),
        };
        Message::new(head, vec![body])
    }

    pub fn decode(head: &[u8]) -> Option<Self> {
        match head {
            [0] => Some(Self::Ask),
            [1] => Some(Self::Echo),
            [2] => Some(Self::Sink),
            [3, rest @ ..] => number(rest).map(Self::Check),
            _ => None,
        }
    }
}

impl Reply {
    pub fn message(self, body: Buf) -> Message {
        let head = match self {
            Self::Answer => vec![0],
            Self::Echo => vec![1],
            Self::Stream => vec![2],
            Self::Checked { number, was_right } => numbered(if was_right { 3 } else { 4 }, number),
        };
        Message::new(head, vec![body])
    }

    pub fn decode(head: &[u8]) -> Option<Self> {
        match head {
            [0] => Some(Self::Answer),
            [1] => Some(Self::Echo),
            [2] => Some(Self::Stream),
            [tag @ (3 | 4), rest @ ..] => {
                number(rest).map(|number| Self::Checked { number, was_right: *tag == 3 })
            }
            _ => None,
        }
    }
}

pub fn json(value: &impl Serialize, pool: &Pool) -> Result<Buf, Error> {
    pool.copy(&serde_json::to_vec(value).expect("there are only names for keys"))
}

/// A body to time. Pages that were never written all map to one page of zeros, which never leaves
/// the cache.
pub fn filler(size: u64, pool: &Pool) -> Result<Buf, Error> {
    let mut body = pool.take(size as usize)?;
    body.iter_mut().enumerate().for_each(|(index, byte)| *byte = (index % 251) as u8);
    Ok(body.freeze())
}

fn numbered(tag: u8, number: u64) -> Vec<u8> {
    [&[tag][..], &number.to_le_bytes()].concat()
}

fn number(bytes: &[u8]) -> Option<u64> {
    bytes.try_into().ok().map(u64::from_le_bytes)
}
