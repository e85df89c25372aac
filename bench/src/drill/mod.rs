//! Puts a running job through seeded faults, and audits what comes of it.
//!
//! A [`Director`] takes faults from a [`Plan`], deals them to the job's [`Processes`] and proxies,
//! and times each in an [`Entry`]. The [`Workload`] is a job whose every update can be counted. It
//! runs as far as its [`Horizon`], and ends in an [`Audit`].

mod audit;
mod director;
mod horizon;
mod ledger;
mod schedule;
mod timeline;
mod workload;

pub use audit::Audit;
pub use director::{Director, Killed, Processes};
pub use horizon::Horizon;
pub use schedule::{Kind, Plan, Process};
pub use timeline::{Entry, Tally};
pub use workload::{Sabotage, Workload};
