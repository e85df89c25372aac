//! One client's streams. Each has a connection and a thread of its own, and goes one way.

use std::time::{Duration, Instant};

use outrigger_transport::{Address, Options};

use crate::client::Received;
use crate::machine::cpu_seconds;
use crate::protocol::{
    BurstResult, ControlReply, ControlRequest, MAX_DURATION, Reply, Request, StreamConfig,
};
use crate::settings::STREAMS;
use crate::{Client, Error, Stopper, parallel};

pub const MAX_STREAMS: usize = 256;

/// The open connections of one client in a throughput test.
pub struct Streams {
    /// The connections that send, followed by those that receive.
    connections: Vec<Client>,
    /// The number of connections that send.
    senders: usize,
}

impl Streams {
    pub fn connect(
        config: &StreamConfig,
        options: &Options,
        stopper: &Stopper,
    ) -> Result<Self, Error> {
        if !(1..=MAX_STREAMS).contains(&config.streams) {
            return Err(Error::Invalid(format!("{STREAMS} takes 1 to {MAX_STREAMS}")));
        }
        let (senders, total) = config.counts();
        let connect = |&port| Client::connect(&Address::new(&config.host, port), options, stopper);
        let connections =
            config.ports.iter().cycle().take(total).map(connect).collect::<Result<Vec<_>, _>>()?;
        Ok(Self { senders: senders.min(connections.len()), connections })
    }

    /// Runs all streams for `duration`, and returns once every byte is confirmed.
    pub fn burst(&mut self, size: u64, duration: Duration) -> Result<BurstResult, Error> {
        let cpu_before = cpu_seconds();
        let duration = duration.min(MAX_DURATION);
        let senders = self.senders;
        let mut sent =
            parallel::map(self.connections.iter_mut().enumerate(), |(index, client)| {
                client.prepare(size)?;
                if index < senders {
                    send(client, size, duration)
                } else {
                    receive(client, size, duration)
                }
            })?;
        let received = sent.split_off(senders);
        Ok(BurstResult { sent, received, cpu_seconds: cpu_seconds() - cpu_before })
    }
}

/// Sends for `duration`, and returns the number of messages once the server has confirmed them.
fn send(client: &mut Client, size: u64, duration: Duration) -> Result<u64, Error> {
    let (start, mut messages) = (Instant::now(), 0);
    // Reading the clock takes as long as sending a small message, so it is read only now and then.
    while !client.should_check_clock(messages)? || start.elapsed() < duration {
        client.send(Request::Sink)?;
        messages += 1;
    }
    let (count, bytes) = client.status()?.sink_totals;
    if count != messages || bytes != messages * size {
        return Err(client.protocol_error(format!(
            "counted {bytes} bytes in {count} messages, of {messages} messages of {size}"
        )));
    }
    Ok(messages)
}

/// Has the server stream for `duration`, and returns the number of messages that arrived.
fn receive(client: &mut Client, size: u64, duration: Duration) -> Result<u64, Error> {
    let (end, mut count) = (Instant::now() + duration, 0);
    client.send_control(&ControlRequest::Stream { size, duration })?;
    let last = loop {
        match client.receive(end, None)? {
            Some(Received::Data(Reply::Stream)) => count += 1,
            other => break other,
        }
    };
    if let Some(Received::Control(reply)) = last
        && let ControlReply::Streamed { messages } = *reply
        && messages == count
    {
        return Ok(count);
    }
    Err(client.protocol_error("did not count its stream as we did"))
}
