//! The control plane of an Outrigger job: how it is configured, placed, supervised and diagnosed.
//!
//! **This crate has no public API.** It is published so that the command and the Python package can
//! be installed, and any release may change any of it.

#![allow(missing_docs)]

pub mod config;
pub mod diagnosis;
mod failure;
pub mod metrics;
pub mod signals;
pub mod threads;

pub use failure::{Failure, FailureKind, Origin};
