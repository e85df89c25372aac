//! The inside of the `outrigger` command's `bench`, `soak`, `doctor` and `drill`.
//!
//! **This crate has no public API.** It is published so that the command can be installed, and any
//! release may change any of it. What lasts is the command's flags and JSON.

// A `Server` is the far end of `latency`, of a `Load` and of a `soak`. A lost connection fails a
// benchmark, and is a finding of a soak. A `StepPlan` times the real client and shards. `report`
// stores, compares and draws results, and the `doctor` checks a host before a job. `drill` and
// `proxy` put whole jobs through faults.

mod client;
mod content;
mod context;
#[doc(hidden)]
pub mod doctor;
#[doc(hidden)]
pub mod drill;
mod error;
mod hash;
mod kernel;
mod latency;
mod line;
mod machine;
mod protocol;
#[doc(hidden)]
pub mod proxy;
#[doc(hidden)]
pub mod report;
mod server;
#[doc(hidden)]
pub mod soak;
mod step;
mod stopper;
mod threads;
mod throughput;
mod times;
mod timing;

#[doc(hidden)]
pub use self::{
    client::Client,
    error::Error,
    latency::{Latency, latency},
    machine::{Machine, Usage},
    protocol::{Flow, SERVICE},
    server::Server,
    step::{Step, StepPlan, Tensor},
    stopper::Stopper,
    throughput::{Load, Throughput},
    times::Percentiles,
    timing::Timing,
};
