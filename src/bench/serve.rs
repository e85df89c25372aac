//! `outrigger bench serve`.

use clap::Args;
use outrigger_bench::{SERVICE, Server};

use super::DEFAULT_PORT;
use crate::failure::Failure;
use crate::signals::Interrupt;
use crate::{flags, logging};

#[derive(Args)]
pub struct Flags {
    /// The port; 0 picks a free one
    #[arg(long, default_value_t = DEFAULT_PORT)]
    port: u16,
    /// Refuse larger messages. A client holds about two of its messages in memory here
    #[arg(long, value_name = "BYTES", default_value = "1GiB", value_parser = flags::bytes)]
    max_size: u64,
    #[command(flatten)]
    listener: flags::Listener,
}

pub fn run(flags: Flags) -> Result<(), Failure> {
    let (address, options) = flags.listener.open(SERVICE, flags.port)?;
    let server = Server::bind(&address, flags.max_size, &options)?;
    let stopper = server.stopper();
    let interrupt = Interrupt::catch(move || stopper.stop())?;
    logging::announce(server.address());
    server.run()?;
    interrupt.check()
}
