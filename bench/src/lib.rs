//! The inside of the `outrigger` command's `bench`, `soak`, `doctor` and `drill`.
//!
//! **This crate has no public API.** It is published so that the command can be installed, and any
//! release may change any of it. What lasts is the command's flags and JSON.

// The latency test, the throughput test and the `soak` all talk to a bench `Server`. A lost
// connection fails a benchmark, whereas a soak records it and goes on. A `StepPlan` times the real
// pserver client and shards. `report` stores, compares and draws results, and the `doctor` checks a
// host before a job. `drill` and `proxy` put whole jobs through faults.

mod client;
mod context;
#[doc(hidden)]
pub mod doctor;
#[doc(hidden)]
pub mod drill;
mod error;
mod hash;
mod histogram;
mod latency;
mod machine;
mod parallel;
mod payload;
mod procfs;
mod protocol;
#[doc(hidden)]
pub mod proxy;
#[doc(hidden)]
pub mod report;
mod server;
mod server_link;
mod settings;
#[doc(hidden)]
pub mod soak;
mod step;
mod stopper;
mod throughput;
mod timing;

#[doc(hidden)]
pub use self::{
    client::Client,
    error::Error,
    histogram::Percentiles,
    latency::{LatencyResult, latency},
    machine::{Machine, ResourceUsage},
    protocol::{SERVICE, StreamDirection},
    server::Server,
    step::{StepPlan, StepResult, StepTable},
    stopper::Stopper,
    throughput::{ThroughputResult, ThroughputTest},
    timing::Timing,
};
