//! Measures whole round trips: one at a time, or at a fixed rate.

use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use crate::client::Received;
use crate::histogram::DurationHistogram;
use crate::protocol::{Reply, Request};
use crate::settings::RATE;
use crate::{Client, Error, Percentiles, Timing};

/// How long to spin before a scheduled send, because a sleep may last a millisecond too long.
const SPIN_BEFORE_SEND: Duration = Duration::from_millis(2);
/// A run at a fixed rate stops sending once it is late by its own duration, or by this if that is
/// longer.
const MIN_OVERRUN: Duration = Duration::from_secs(1);

/// The result of the latency test for one message size.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct LatencyResult {
    /// The bytes in the body, each way.
    pub size: u64,
    /// The durations of the whole round trips.
    #[serde(flatten)]
    pub times: Percentiles,
    /// The scheduled messages that were never sent, because the path could not keep up with the
    /// rate.
    #[serde(default)]
    pub unsent: u64,
}

/// Measures the round trips of messages of `size` bytes.
///
/// Without a `rate`, each message is sent when the previous one is back (a closed loop), so a stall
/// delays one sample only. With a `rate`, that many messages are sent each second, whatever is still
/// in flight (an open loop), and each is timed from when it should have left. A stall then delays
/// every message that was due during the stall.
///
/// ```
/// use std::time::Duration;
///
/// use outrigger_bench::{Client, SERVICE, Server, Stopper, Timing};
/// use outrigger_transport::{Options, TransportKind};
///
/// # fn main() -> Result<(), outrigger_bench::Error> {
/// let (options, stopper) = (Options::new(TransportKind::Tcp.open()?, SERVICE), Stopper::default());
/// let server = Server::bind(&"127.0.0.1:0".parse()?, 1, 1 << 20, &options, &stopper)?;
/// let address = server.address().into();
/// std::thread::spawn(|| server.run());
///
/// let mut client = Client::connect(&address, &options, &stopper)?;
/// let timing = Timing::new(Duration::from_millis(50));
/// let times = outrigger_bench::latency(&mut client, 64, None, timing)?.times;
/// assert!(0.0 < times.p50_us && times.p50_us <= times.p99_us);
/// # Ok(())
/// # }
/// ```
pub fn latency(
    client: &mut Client,
    size: u64,
    rate: Option<f64>,
    timing: Timing,
) -> Result<LatencyResult, Error> {
    if rate.is_some_and(|rate| !(1e-3..=1e9).contains(&rate)) {
        return Err(Error::Invalid(format!("{RATE} takes 0.001 to 1e9 messages a second")));
    }
    client.prepare(size)?;
    one_at_a_time(client, timing.warm_up, &mut DurationHistogram::coarse())?;
    let (mut times, mut unsent) = (DurationHistogram::fine(), 0);
    match rate {
        None => one_at_a_time(client, timing.duration, &mut times)?,
        Some(rate) => unsent = on_schedule(client, rate, timing.duration, &mut times)?,
    }
    Ok(LatencyResult { size, times: times.percentiles_with_curve(), unsent })
}

/// Sends each message when the previous one is back, for `duration`.
fn one_at_a_time(
    client: &mut Client,
    duration: Duration,
    times: &mut DurationHistogram,
) -> Result<(), Error> {
    let start = Instant::now();
    loop {
        let sent = Instant::now();
        client.send(Request::Echo)?;
        await_echo(client, sent, None)?;
        let back = Instant::now();
        times.record(back - sent);
        if back - start >= duration {
            return Ok(());
        }
    }
}

/// Sends `rate` messages a second, and returns the number that were never sent. Echoes come back in
/// order, so an echo's planned time follows from its number.
fn on_schedule(
    client: &mut Client,
    rate: f64,
    duration: Duration,
    times: &mut DurationHistogram,
) -> Result<u64, Error> {
    let start = Instant::now();
    let planned = |number: u64| start + Duration::from_secs_f64(number as f64 / rate);
    let send_deadline = start + duration + duration.max(MIN_OVERRUN);
    let planned_messages = ((duration.as_secs_f64() * rate).round() as u64).max(1);
    let (mut total, mut sent, mut echoed, mut last_echo) = (planned_messages, 0, 0, start);
    while echoed < total {
        let now = Instant::now();
        while sent < total && planned(sent) <= now && client.has_room() {
            client.send(Request::Echo)?;
            sent += 1;
        }
        if now >= send_deadline {
            total = sent;
        }
        let until = (sent < total && client.has_room())
            .then(|| planned(sent).checked_sub(SPIN_BEFORE_SEND).unwrap_or(start));
        if echoed < total && await_echo(client, last_echo.max(planned(echoed)), until)? {
            last_echo = Instant::now();
            times.record(last_echo - planned(echoed));
            echoed += 1;
        }
    }
    Ok(planned_messages - total)
}

/// Waits for the next echo, as [`Client::receive`] does. Returns `false` if `until` came first.
fn await_echo(client: &mut Client, due: Instant, until: Option<Instant>) -> Result<bool, Error> {
    match client.receive(due, until)? {
        None => Ok(false),
        Some(Received::Data(Reply::Echo)) => Ok(true),
        Some(_) => Err(client.protocol_error("did not echo a message")),
    }
}
