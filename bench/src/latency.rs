//! Whole round trips: one at a time, or on a schedule.

use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use crate::client::Arrival;
use crate::protocol::{Reply, Request};
use crate::times::Times;
use crate::{Client, Error, Percentiles, Timing};

/// A sleep may last a millisecond too long, so the last part of a wait for the schedule is a spin.
const SPUN: Duration = Duration::from_millis(2);
/// A schedule that has run this much or its own length too long is given up.
const LEAST_OVERRUN: Duration = Duration::from_secs(1);

/// The times of whole round trips, there and back.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Latency {
    /// The bytes in the body, each way.
    pub size: u64,
    /// How long they took.
    #[serde(flatten)]
    pub times: Percentiles,
    /// The messages of a schedule that never left, because the path could not keep its rate.
    #[serde(default)]
    pub unsent: u64,
}

/// Without a `rate` it sends a message when the last is back, so a stall delays one sample only.
///
/// With one it sends that many a second, whatever is still on its way, and counts from the time at
/// which each should have left. A stall then delays every message that was due during it.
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
) -> Result<Latency, Error> {
    if rate.is_some_and(|rate| !(1e-3..=1e9).contains(&rate)) {
        return Err(Error::Invalid("--rate takes 0.001 to 1e9 messages a second".into()));
    }
    client.prepare(size)?;
    one_at_a_time(client, timing.warm_up, &mut Times::coarse())?;
    let (mut times, mut unsent) = (Times::fine(), 0);
    match rate {
        None => one_at_a_time(client, timing.duration, &mut times)?,
        Some(rate) => unsent = on_schedule(client, rate, timing.duration, &mut times)?,
    }
    Ok(Latency { size, times: times.percentiles_with_curve(), unsent })
}

fn one_at_a_time(client: &mut Client, duration: Duration, times: &mut Times) -> Result<(), Error> {
    let start = Instant::now();
    loop {
        let sent = Instant::now();
        client.send(Request::Echo)?;
        is_echoed(client, sent, None)?;
        let back = Instant::now();
        times.record(back - sent);
        if back - start >= duration {
            return Ok(());
        }
    }
}

/// Gives the number of messages that never left. Echoes come in order, so none needs a record.
fn on_schedule(
    client: &mut Client,
    rate: f64,
    duration: Duration,
    times: &mut Times,
) -> Result<u64, Error> {
    let start = Instant::now();
    let planned = |number: u64| start + Duration::from_secs_f64(number as f64 / rate);
    let cut_off = start + duration + duration.max(LEAST_OVERRUN);
    let wanted = ((duration.as_secs_f64() * rate).round() as u64).max(1);
    let (mut total, mut sent, mut echoed, mut last_echo) = (wanted, 0, 0, start);
    while echoed < total {
        let now = Instant::now();
        while sent < total && planned(sent) <= now && client.has_room() {
            client.send(Request::Echo)?;
            sent += 1;
        }
        if now >= cut_off {
            total = sent;
        }
        let until = (sent < total && client.has_room())
            .then(|| planned(sent).checked_sub(SPUN).unwrap_or(start));
        if echoed < total && is_echoed(client, last_echo.max(planned(echoed)), until)? {
            last_echo = Instant::now();
            times.record(last_echo - planned(echoed));
            echoed += 1;
        }
    }
    Ok(wanted - total)
}

fn is_echoed(client: &mut Client, due: Instant, until: Option<Instant>) -> Result<bool, Error> {
    match client.receive(due, until)? {
        None => Ok(false),
        Some(Arrival::Reply(Reply::Echo)) => Ok(true),
        Some(_) => Err(client.misbehaved("did not echo a message")),
    }
}
