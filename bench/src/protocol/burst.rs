//! What a server is told to stream to another, and what it reports.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// Which way the payload goes, as a client sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Flow {
    /// To the server.
    Send,
    /// From the server.
    Receive,
    /// Both at once, on separate connections.
    Both,
}

impl FromStr for Flow {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        let mut all = [Self::Send, Self::Receive, Self::Both].into_iter();
        all.find(|flow| flow.to_string() == name).ok_or("choose send, receive or both")
    }
}

impl fmt::Display for Flow {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Send => "send",
            Self::Receive => "receive",
            Self::Both => "both",
        })
    }
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Route {
    pub host: String,
    /// Taken in turn.
    pub ports: Vec<u16>,
    pub streams: usize,
    pub flow: Flow,
}

#[derive(Serialize, Deserialize)]
pub struct Burst {
    pub route: Route,
    pub size: u64,
    pub duration: Duration,
}

/// The messages of each stream.
#[derive(Default, Serialize, Deserialize)]
pub struct Moved {
    pub sent: Vec<u64>,
    pub received: Vec<u64>,
    pub cpu_seconds: f64,
}

impl Route {
    /// How many streams send, and how many there are in all.
    pub fn counts(&self) -> (usize, usize) {
        match self.flow {
            Flow::Send => (self.streams, self.streams),
            Flow::Receive => (0, self.streams),
            Flow::Both => (self.streams, 2 * self.streams),
        }
    }

    /// Makes this the route of the next client.
    pub fn skip_used_ports(&mut self) {
        let used = self.counts().1 % self.ports.len();
        self.ports.rotate_left(used);
    }
}
