//! `outrigger launch`, with real processes on loopback.

mod children;
mod job;
mod liveness;
mod logs;
mod nodes;
mod resizing;
mod supervision;
#[allow(dead_code)]
#[path = "../watched/mod.rs"]
mod watched;
