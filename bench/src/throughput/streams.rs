//! One client's streams. Each has a connection and a thread of its own, and goes one way.

use std::fmt;
use std::str::FromStr;
use std::time::{Duration, Instant};

use outrigger_transport::{Address, Options};
use serde::{Deserialize, Serialize};

use crate::client::Arrival;
use crate::machine::cpu_seconds;
use crate::protocol::{Answer, Ask, LONGEST, Reply, Request};
use crate::{Client, Error, Load, Stopper, threads};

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
    fn counts(&self) -> (usize, usize) {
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

pub struct Streams {
    /// The senders come first.
    connections: Vec<Client>,
    senders: usize,
}

impl Streams {
    pub fn connect(route: &Route, options: &Options, stopper: &Stopper) -> Result<Self, Error> {
        if !(1..=Load::MAX_STREAMS).contains(&route.streams) {
            return Err(Error::Invalid(format!("--streams takes 1 to {}", Load::MAX_STREAMS)));
        }
        let (senders, total) = route.counts();
        let connect = |&port| Client::connect(&Address::new(&route.host, port), options, stopper);
        let connections =
            route.ports.iter().cycle().take(total).map(connect).collect::<Result<Vec<_>, _>>()?;
        Ok(Self { senders: senders.min(connections.len()), connections })
    }

    /// Returns once every byte is confirmed.
    pub fn burst(&mut self, size: u64, duration: Duration) -> Result<Moved, Error> {
        let (cpu_before, duration, senders) = (cpu_seconds(), duration.min(LONGEST), self.senders);
        let mut sent =
            threads::each(self.connections.iter_mut().enumerate(), |(index, client)| {
                client.prepare(size)?;
                if index < senders {
                    send(client, size, duration)
                } else {
                    receive(client, size, duration)
                }
            })?;
        let received = sent.split_off(senders);
        Ok(Moved { sent, received, cpu_seconds: cpu_seconds() - cpu_before })
    }
}

fn send(client: &mut Client, size: u64, duration: Duration) -> Result<u64, Error> {
    let (start, mut messages) = (Instant::now(), 0);
    // Reading the clock takes as long as a small message.
    while !client.is_due_a_look(messages)? || start.elapsed() < duration {
        client.send(Request::Sink)?;
        messages += 1;
    }
    match client.status()?.sunk {
        counted if counted == (messages, messages * size) => Ok(messages),
        (count, bytes) => Err(client.misbehaved(format!(
            "counted {bytes} bytes in {count} messages, of {messages} messages of {size}"
        ))),
    }
}

fn receive(client: &mut Client, size: u64, duration: Duration) -> Result<u64, Error> {
    let (end, mut count) = (Instant::now() + duration, 0);
    client.ask(&Ask::Stream { size, duration })?;
    loop {
        match client.receive(end, None)? {
            Some(Arrival::Reply(Reply::Stream)) => count += 1,
            Some(Arrival::Answer(answer)) if matches!(*answer, Answer::Streamed { messages } if messages == count) =>
            {
                return Ok(count);
            }
            _ => return Err(client.misbehaved("did not count its stream as we did")),
        }
    }
}
