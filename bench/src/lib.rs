//! Measures a transport as training uses it: through the handshake, frames, checksums and pool.
//!
//! A [`Server`] is the far end of [`latency`], of a [`Load`] and of a [`soak`]. A lost connection
//! fails a benchmark, and is a finding of a soak. A [`StepPlan`] times the real client and shards.
//! [`report`] stores, compares and draws results, and the [`doctor`] checks a host before a job.
//! [`drill`] and [`proxy`] put whole jobs through faults.
//!
//! ```
//! use std::time::Duration;
//!
//! use outrigger_bench::{Client, SERVICE, Server, Stopper, Timing};
//! use outrigger_transport::{Options, TransportKind};
//!
//! # fn main() -> Result<(), outrigger_bench::Error> {
//! let (options, stopper) = (Options::new(TransportKind::Tcp.open()?, SERVICE), Stopper::default());
//! let server = Server::bind(&"127.0.0.1:0".parse()?, 1, 1 << 20, &options, &stopper)?;
//! let address = server.address().into();
//! std::thread::spawn(|| server.run());
//!
//! let mut client = Client::connect(&address, &options, &stopper)?;
//! let timing = Timing::new(Duration::from_millis(50));
//! let times = outrigger_bench::latency(&mut client, 64, None, timing)?.times;
//! assert!(0.0 < times.p50_us && times.p50_us <= times.p99_us);
//! # Ok(())
//! # }
//! ```

mod client;
mod content;
mod context;
pub mod doctor;
pub mod drill;
mod error;
mod hash;
mod kernel;
mod latency;
mod line;
mod machine;
mod protocol;
pub mod proxy;
pub mod report;
mod server;
pub mod soak;
mod step;
mod stopper;
mod threads;
mod throughput;
mod times;
mod timing;
pub mod units;

pub use client::Client;
pub use error::Error;
pub use latency::{Latency, latency};
pub use machine::{Machine, Usage};
pub use protocol::{Flow, SERVICE};
pub use server::Server;
pub use step::{Step, StepPlan, Tensor};
pub use stopper::Stopper;
pub use throughput::{Load, Throughput};
pub use times::Percentiles;
pub use timing::Timing;
