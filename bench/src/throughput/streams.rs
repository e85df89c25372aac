//! One client's streams. Each has a connection and a thread of its own, and goes one way.

use std::time::{Duration, Instant};

use outrigger_transport::{Address, Options};

use crate::client::Arrival;
use crate::machine::cpu_seconds;
use crate::protocol::{Answer, Ask, LONGEST, Moved, Reply, Request, Route};
use crate::{Client, Error, Stopper, threads};

pub const MAX_STREAMS: usize = 256;

pub struct Streams {
    /// The senders come first.
    connections: Vec<Client>,
    senders: usize,
}

impl Streams {
    pub fn connect(route: &Route, options: &Options, stopper: &Stopper) -> Result<Self, Error> {
        if !(1..=MAX_STREAMS).contains(&route.streams) {
            return Err(Error::Invalid(format!("--streams takes 1 to {MAX_STREAMS}")));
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
