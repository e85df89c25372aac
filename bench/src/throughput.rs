//! One stream of messages, one way.

use std::time::{Duration, Instant};

use outrigger_transport::Buf;
use serde::Serialize;

use crate::{Client, Error, Plan};

/// What the far end confirmed that it had received and checked.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Throughput {
    /// The bytes in each message's body.
    pub size: u64,
    /// How many messages arrived.
    pub messages: u64,
    /// From the first send until the confirmation was back.
    pub seconds: f64,
    /// Bodies only: heads and frame headers do not count.
    pub bytes_per_second: f64,
    /// The same rate in messages.
    pub messages_per_second: f64,
}

/// Keeps the queue full. The clock starts with nothing in flight and stops with nothing in flight,
/// so bytes that only reached a buffer never count.
pub fn throughput(client: &mut Client, plan: &Plan) -> Result<Throughput, Error> {
    let body = client.prepare(plan.size)?;
    stream(client, &body, plan.warm_up)?;
    stream(client, &body, plan.duration)
}

fn stream(client: &mut Client, body: &Buf, duration: Duration) -> Result<Throughput, Error> {
    let size = body.len() as u64;
    let start = Instant::now();
    let mut messages = 0;
    while messages == 0 || start.elapsed() < duration {
        client.sink(body)?;
        messages += 1;
    }
    client.confirm(messages * size)?;
    let seconds = start.elapsed().as_secs_f64();
    Ok(Throughput {
        size,
        messages,
        seconds,
        bytes_per_second: (messages * size) as f64 / seconds,
        messages_per_second: messages as f64 / seconds,
    })
}
