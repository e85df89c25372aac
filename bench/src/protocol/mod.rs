//! The messages that a bench client and a bench server exchange.
//!
//! A message's head is a tag byte, followed by a little-endian `u64` if the message is numbered.
//! Everything that is not timed is a [`ControlRequest`] or a [`ControlReply`], with JSON in the
//! body.

mod burst;
mod sample;

use std::time::Duration;

use outrigger_transport::{Buf, Error, Message, Pool, Segments};
use serde::{Deserialize, Serialize};

use crate::machine::{Machine, ResourceUsage};
pub use burst::{BurstRequest, BurstResult, StreamConfig, StreamDirection};
pub use sample::{
    LinkEventKind, LinkSample, MAX_HOSTS, PacketCounts, SoakCounts, SoakRequest, Traffic,
};

/// The service name for [`Options::new`](outrigger_transport::Options::new).
pub const SERVICE: &str = "bench";
/// The longest body of a [`ControlRequest`] or a [`ControlReply`].
pub const MAX_JSON: u64 = 16 << 20;
/// Durations from a peer are capped at this, so that adding one to an `Instant` cannot overflow.
pub const MAX_DURATION: Duration = Duration::from_secs(10 * 365 * 86_400);

/// The head of a message to the server, which says what to do with the body.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Request {
    /// The body is a [`ControlRequest`].
    Control,
    /// Send the body back.
    Echo,
    /// Count the body, and send no reply.
    Sink,
    /// Check that the body is the payload of the message with this number, and send it back.
    Check(u64),
}

/// The head of a message from the server, which says what the body is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reply {
    /// The body is a [`ControlReply`].
    Control,
    /// The body of a [`Request::Echo`].
    Echo,
    /// One message of a [`ControlRequest::Stream`].
    Stream,
    /// The body of a [`Request::Check`], and whether it reached the server intact.
    Checked { number: u64, was_right: bool },
}

/// An untimed request to the server, sent as JSON.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ControlRequest {
    /// Reply with `Status`.
    Status,
    /// Send bodies of this size for this long, and then reply with `Streamed`.
    Stream { size: u64, duration: Duration },
    /// Stream to or from another server, and reply with `BurstDone`.
    Burst(BurstRequest),
    /// Start to soak the links to other servers, unless that has begun, and reply with `Samples`.
    Soak(SoakRequest),
}

/// An untimed message from the server, sent as JSON.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ControlReply {
    Welcome(Welcome),
    Status(ServerStatus),
    Streamed {
        messages: u64,
    },
    #[serde(rename = "moved")]
    BurstDone(BurstResult),
    /// One sample for each peer in the [`SoakRequest`].
    Samples(Vec<LinkSample>),
    /// The server could not carry out the request, for this reason.
    Failed(String),
}

/// The server's first message on a connection, which gives its limits and its host.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Welcome {
    /// The largest body that the server accepts. A larger one ends the connection.
    pub max_size: u64,
    /// All the server's ports. Each has a thread of its own.
    pub ports: Vec<u16>,
    pub machine: Machine,
}

/// The server's counters for one client, and the resources that the server's process uses.
#[derive(Serialize, Deserialize)]
pub struct ServerStatus {
    /// The messages and the bytes of [`Request::Sink`] since the last status.
    #[serde(rename = "sunk")]
    pub sink_totals: (u64, u64),
    /// The frames that failed their checks, on all connections from this client's incarnation.
    pub damaged_frames: u64,
    /// The server's TCP segments on this connection: sent, retransmitted, and spuriously
    /// retransmitted.
    pub segments: Option<[u32; 3]>,
    pub cpu_seconds: f64,
    pub usage: ResourceUsage,
}

/// Converts TCP's counters to the form of [`ServerStatus::segments`].
pub fn segment_counts(Segments { sent, resent, spurious, .. }: Segments) -> [u32; 3] {
    [sent, resent, spurious]
}

impl Request {
    pub fn message(self, body: Buf) -> Message {
        let head = match self {
            Self::Control => vec![0],
            Self::Echo => vec![1],
            Self::Sink => vec![2],
            Self::Check(number) => numbered(3, number),
        };
        Message::new(head, vec![body])
    }

    pub fn decode(head: &[u8]) -> Option<Self> {
        match head {
            [0] => Some(Self::Control),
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
            Self::Control => vec![0],
            Self::Echo => vec![1],
            Self::Stream => vec![2],
            Self::Checked { number, was_right } => numbered(if was_right { 3 } else { 4 }, number),
        };
        Message::new(head, vec![body])
    }

    pub fn decode(head: &[u8]) -> Option<Self> {
        match head {
            [0] => Some(Self::Control),
            [1] => Some(Self::Echo),
            [2] => Some(Self::Stream),
            [tag @ (3 | 4), rest @ ..] => {
                number(rest).map(|number| Self::Checked { number, was_right: *tag == 3 })
            }
            _ => None,
        }
    }
}

/// Encodes a control message's body.
pub fn json(value: &impl Serialize, pool: &Pool) -> Result<Buf, Error> {
    pool.copy(&serde_json::to_vec(value).expect("every map key is a string"))
}

/// Makes a payload for timed messages. Every byte is written, because untouched pages all map to
/// one page of zeros, which would never leave the CPU's cache.
pub fn filler(size: u64, pool: &Pool) -> Result<Buf, Error> {
    let mut body = pool.take(size as usize)?;
    for (index, byte) in body.iter_mut().enumerate() {
        *byte = (index % 251) as u8;
    }
    Ok(body.freeze())
}

fn numbered(tag: u8, number: u64) -> Vec<u8> {
    [&[tag][..], &number.to_le_bytes()].concat()
}

fn number(bytes: &[u8]) -> Option<u64> {
    bytes.try_into().ok().map(u64::from_le_bytes)
}
