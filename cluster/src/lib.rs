//! The control plane of an Outrigger job: how it is configured, placed, supervised and diagnosed.
//!
//! | Module | Job |
//! |---|---|
//! | [`config`] | A process's options, its token and its rank, for the command and for Python |
//! | [`supervisor`] | Starts child processes, and restarts those that crash or freeze |
//! | [`events`] | The pipe on which a child reports to its supervisor |
//! | [`launch`] | Places a job's processes on its nodes, and runs one node |
//! | [`local_job`] | A whole job on this host, for the demo, the drill and the benchmarks |
//! | [`diagnosis`], [`metrics`] | Where a job stands, for people and for Prometheus |
//!
//! **This crate has no public API.** It is published so that the command and the Python package can
//! be installed, and any release may change any of it.

#![allow(missing_docs)]

pub mod config;
pub mod diagnosis;
pub mod disk_watchdog;
pub mod events;
mod failure;
mod files;
pub mod launch;
pub mod local_job;
pub mod log;
pub mod metrics;
mod process;
pub mod signals;
pub mod supervisor;
pub mod threads;

pub use failure::{Failure, FailureKind, Origin};
pub use process::Process;

/// The table in which a job with `keep_best` stores its best pass's model file. Its rows are not the
/// model's. The pservers' messages show the name, so it says which setting the table belongs to. No
/// layer has the name, since a layer's name has no space.
pub const BEST_MODEL_TABLE: &str = "best model of keep_best";
