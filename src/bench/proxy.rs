//! `outrigger bench proxy`: the fault proxy, with a list of faults to inject in turn.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::mpsc;
use std::time::Duration;

use clap::Args;
use outrigger_bench::proxy::{FaultCounts, FaultScript, NetworkFault, Proxy};
use outrigger_transport::{Address, Error};

use super::serve;
use crate::flags;
use crate::output::Output;
use outrigger_cluster::signals::Interrupt;
use outrigger_cluster::{Failure, events};

// The flags of `outrigger bench proxy`.
#[derive(Args)]
pub struct Flags {
    /// The server to stand before
    #[arg(long, value_name = "HOST[:PORT]", value_parser = serve::address)]
    peer: Address,
    /// The port, which is always on loopback; 0 picks a free one
    #[arg(long, default_value_t = 7162)]
    port: u16,
    /// Hold each read of up to 64 KiB for this long, each way
    #[arg(long, value_name = "SECONDS", value_parser = flags::seconds)]
    delay: Option<Duration>,
    /// Pass nothing for this long, once
    #[arg(long, value_name = "SECONDS", value_parser = flags::seconds)]
    stall: Option<Duration>,
    /// Flip this many bits, one at a time, each way in turn
    #[arg(long, value_name = "N", default_value_t = 0)]
    flips: u32,
    /// Cut this many connections
    #[arg(long, value_name = "N", default_value_t = 0)]
    cuts: u32,
    /// The time from the first connection to the first fault, and between two faults
    #[arg(long, value_name = "SECONDS", default_value = "0.5", value_parser = flags::seconds)]
    pause: Duration,
}

pub fn run(flags: Flags, output: &Output) -> Result<(), Failure> {
    let server = flags
        .peer
        .resolve()
        .and_then(|found| found.first().copied().ok_or(io::ErrorKind::NotFound.into()));
    let server = server.map_err(|cause| {
        Failure::usage(format_args!("cannot look up {}: {cause}; check --peer", flags.peer))
    })?;
    let address = SocketAddr::from((Ipv4Addr::LOCALHOST, flags.port));
    if address == server {
        return Err(Failure::usage(format_args!(
            "the proxy would stand before itself at {address}; choose another --port"
        )));
    }
    let proxy = Proxy::start(address, server)
        .map_err(|cause| Error::Listen { address: address.to_string(), cause })?;
    let _delay = flags.delay.map(|delay| proxy.inject(NetworkFault::Delay(delay)));
    let (stop, stopped) = mpsc::channel();
    let interrupt = Interrupt::catch(move || {
        let _ = stop.send(());
    })?;
    events::announce(proxy.address());

    let script = FaultScript {
        stall: flags.stall,
        flips: flags.flips,
        cuts: flags.cuts,
        pause: flags.pause,
    };
    let FaultCounts { stalls, flips, cuts } = script.run(&proxy, &stopped);
    output.json(&serde_json::json!({"stalls": stalls, "flips": flips, "cuts": cuts}))?;
    output.text(format_args!("Stalls: {stalls}. Flipped bits: {flips}. Cuts: {cuts}."))?;
    interrupt.check()
}
