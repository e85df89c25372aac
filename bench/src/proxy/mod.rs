//! A TCP relay that injects faults into the bytes passing through it, on request.
//!
//! The proxy knows nothing of frames, so it can stand in front of any server. It is a tool for
//! tests, with two threads for each connection.

mod connection;
mod fault;
mod relay;
mod script;
mod server;
mod table;

pub use fault::{Direction, NetworkFault};
pub use script::{FaultCounts, FaultScript};
pub use server::{Injection, Proxy};
