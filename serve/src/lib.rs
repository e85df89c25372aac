//! The inside of `outrigger serve`: an HTTP server that scores records by KServe's V1 protocol.
//!
//! ```text
//! server → connections → routes → queue → answer
//! └────── async, never blocks ──────┘     on a scoring thread
//! ```
//!
//! A request takes one immutable [`Snapshot`] when it joins the queue, and uses only that. For a
//! running job, `follow` puts a new snapshot in its place after each checkpoint.
//!
//! **This crate has no public API.** It is published so that the command can be installed, and any
//! release may change any of it.

mod answer;
mod connections;
mod follow;
mod memory;
mod metrics;
mod options;
mod queue;
mod refusal;
mod routes;
mod server;
mod snapshot;

pub use options::{Limits, Options};
pub use routes::bearer_token;
pub use server::{Model, Server, Totals};
pub use snapshot::Snapshot;
