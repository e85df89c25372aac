//! The control messages of a throughput test. A burst is one timed period in which a client's
//! streams run as fast as they can.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// The direction of a throughput test's payload, as a client sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum StreamDirection {
    /// To the server.
    Send,
    /// From the server.
    Receive,
    /// Both at once, on separate connections.
    Both,
}

impl FromStr for StreamDirection {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        let mut all = [Self::Send, Self::Receive, Self::Both].into_iter();
        all.find(|flow| flow.to_string() == name).ok_or("choose send, receive or both")
    }
}

impl fmt::Display for StreamDirection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Send => "send",
            Self::Receive => "receive",
            Self::Both => "both",
        })
    }
}

/// The streams that one client opens: to which server and ports, how many, and in which direction.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct StreamConfig {
    pub host: String,
    /// The server's ports, which the streams use round-robin.
    pub ports: Vec<u16>,
    /// The number of streams in each direction of `flow`.
    pub streams: usize,
    pub flow: StreamDirection,
}

/// Asks a server to act as a client of another server, and to stream messages of `size` bytes for
/// `duration`.
#[derive(Serialize, Deserialize)]
pub struct BurstRequest {
    #[serde(rename = "route")]
    pub config: StreamConfig,
    pub size: u64,
    pub duration: Duration,
}

/// What one burst transferred: the number of messages on each stream, and the client's CPU time.
#[derive(Default, Serialize, Deserialize)]
pub struct BurstResult {
    pub sent: Vec<u64>,
    pub received: Vec<u64>,
    pub cpu_seconds: f64,
}

impl StreamConfig {
    /// The number of streams that send, and the number of all streams.
    pub fn counts(&self) -> (usize, usize) {
        match self.flow {
            StreamDirection::Send => (self.streams, self.streams),
            StreamDirection::Receive => (0, self.streams),
            StreamDirection::Both => (self.streams, 2 * self.streams),
        }
    }

    /// Rotates the ports past those that this client uses, so that the next client starts on
    /// others.
    pub fn skip_used_ports(&mut self) {
        let used = self.counts().1 % self.ports.len();
        self.ports.rotate_left(used);
    }
}
