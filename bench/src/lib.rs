//! Measures a transport as training uses it: through the handshake, frames, checksums and pool.
//!
//! A [`Server`] is the far end. A [`Client`] holds one connection to it, and each measurement is a
//! function of a client and a [`Plan`]. A lost connection fails the measurement.
//! [`drill`] and [`proxy`] put whole jobs through faults.
//!
//! ```
//! use std::time::Duration;
//!
//! use outrigger_bench::{Client, Plan, SERVICE, Server};
//! use outrigger_transport::{Options, TransportKind};
//!
//! # fn main() -> Result<(), outrigger_bench::Error> {
//! let options = Options::new(TransportKind::Tcp.open()?, SERVICE);
//! let server = Server::bind(&"127.0.0.1:0".parse()?, 1 << 20, &options)?;
//! let mut client = Client::new(server.address().into(), &options)?;
//! std::thread::spawn(|| server.run());
//!
//! let plan = Plan::new(64, Duration::from_millis(50));
//! let latency = outrigger_bench::latency(&mut client, &plan)?;
//! assert!(0.0 < latency.p50_us && latency.p50_us <= latency.p99_us);
//! # Ok(())
//! # }
//! ```

mod client;
pub mod drill;
mod error;
mod latency;
mod plan;
mod protocol;
pub mod proxy;
mod server;
mod stopper;
mod throughput;

pub use client::Client;
pub use error::Error;
pub use latency::{Latency, latency};
pub use plan::Plan;
pub use protocol::SERVICE;
pub use server::Server;
pub use stopper::Stopper;
pub use throughput::{Throughput, throughput};
