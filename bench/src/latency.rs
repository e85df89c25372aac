//! Round trips, one at a time.

use std::time::{Duration, Instant};

use hdrhistogram::Histogram;
use outrigger_transport::Buf;
use serde::Serialize;

use crate::{Client, Error, Plan};

/// Percentiles are exact to one part in a thousand.
const SIGNIFICANT_DIGITS: u8 = 3;
/// About eleven days. A fixed range keeps the histogram from growing while the clock runs.
const LONGEST_NANOSECONDS: u64 = 1_000_000_000_000_000;

/// The times of whole round trips, there and back, in microseconds.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Latency {
    /// The bytes in the body, each way.
    pub size: u64,
    /// How many were timed.
    pub round_trips: u64,
    /// The median.
    pub p50_us: f64,
    /// The 90th percentile.
    pub p90_us: f64,
    /// The 99th percentile.
    pub p99_us: f64,
    /// The 99.9th percentile.
    pub p999_us: f64,
    /// The slowest.
    pub max_us: f64,
}

/// Sends a message, waits until it is back, and repeats. So a stall delays one sample only, and
/// shows in the maximum.
pub fn latency(client: &mut Client, plan: &Plan) -> Result<Latency, Error> {
    let body = client.prepare(plan.size)?;
    time_round_trips(client, &body, plan.warm_up)?;
    let nanoseconds = time_round_trips(client, &body, plan.duration)?;
    let at = |quantile| nanoseconds.value_at_quantile(quantile) as f64 / 1e3;
    Ok(Latency {
        size: plan.size,
        round_trips: nanoseconds.len(),
        p50_us: at(0.5),
        p90_us: at(0.9),
        p99_us: at(0.99),
        p999_us: at(0.999),
        max_us: at(1.0),
    })
}

fn time_round_trips(
    client: &mut Client,
    body: &Buf,
    duration: Duration,
) -> Result<Histogram<u64>, Error> {
    let mut nanoseconds = Histogram::new_with_max(LONGEST_NANOSECONDS, SIGNIFICANT_DIGITS)
        .expect("the bounds are constants");
    let start = Instant::now();
    loop {
        let sent = Instant::now();
        client.echo(body)?;
        let back = Instant::now();
        nanoseconds.saturating_record((back - sent).as_nanos() as u64);
        if back - start >= duration {
            return Ok(nanoseconds);
        }
    }
}
