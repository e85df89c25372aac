//! `outrigger bench`: measures the network as training uses it.

mod latency;
mod messages;
mod proxy;
mod saved;
pub mod serve;
mod step;
mod sweep;
mod throughput;

use clap::Subcommand;

use crate::output::Output;
use outrigger_cluster::Failure;

// The subcommands of `outrigger bench`, each with its flags.
#[derive(Subcommand)]
pub enum Flags {
    /// Be the far end of `latency`, `throughput` and `soak`, until stopped
    Serve(serve::Flags),
    /// Time whole round trips, one at a time or on a schedule
    Latency(latency::Flags),
    /// Stream messages, and count the payload that the receivers confirm
    Throughput(throughput::Flags),
    /// Time training steps through the real client and shards
    Step(step::Flags),
    /// Compare two saved results, and fail if the new one is worse
    Compare(saved::CompareFlags),
    /// Show saved results or a soak's log, or draw them on one web page
    Report(saved::ReportFlags),
    /// Relay TCP with delays and faults, to see that a measurement notices them
    Proxy(proxy::Flags),
}

pub fn run(flags: Flags, output: &Output) -> Result<(), Failure> {
    match flags {
        Flags::Serve(flags) => serve::run(flags),
        Flags::Latency(flags) => latency::run(flags, output),
        Flags::Throughput(flags) => throughput::run(flags, output),
        Flags::Step(flags) => step::run(flags, output),
        Flags::Compare(flags) => saved::compare(flags, output),
        Flags::Report(flags) => saved::report(flags, output),
        Flags::Proxy(flags) => proxy::run(flags, output),
    }
}
