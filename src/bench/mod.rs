//! `outrigger bench`: measures the network as training uses it.

mod measure;
mod serve;
mod table;

use clap::Subcommand;

use crate::failure::Failure;
use crate::output::Output;

/// Just below the pservers' ports, which count up from 7164.
const DEFAULT_PORT: u16 = 7163;

#[derive(Subcommand)]
pub enum Flags {
    /// Be the far end of `latency` and `throughput`, until stopped
    Serve(serve::Flags),
    /// Time whole round trips, one at a time
    #[command(mut_arg("size", |size| size.default_value("64")))]
    Latency(measure::Flags),
    /// Stream messages one way, and count the payload that the far end confirms
    #[command(mut_arg("size", |size| size.default_value("1MiB")))]
    Throughput(measure::Flags),
}

pub fn run(flags: Flags, output: &Output) -> Result<(), Failure> {
    match flags {
        Flags::Serve(flags) => serve::run(flags),
        Flags::Latency(flags) => measure::run(flags, outrigger_bench::latency, output),
        Flags::Throughput(flags) => measure::run(flags, outrigger_bench::throughput, output),
    }
}

impl From<outrigger_bench::Error> for Failure {
    fn from(error: outrigger_bench::Error) -> Self {
        Self::new(error.severity(), error)
    }
}
