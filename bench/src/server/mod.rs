//! The far end of the benchmarks and of the soak: a port and a thread for each core that it may use.

mod deputy;
mod port;

use std::net::SocketAddr;
use std::time::Instant;

use outrigger_transport::{self as transport, Address, Options};

use crate::protocol::Welcome;
use crate::{Error, Machine, Stopper, threads};
use port::Port;

/// Serves [`Client`](crate::Client)s, and on their word tests its own paths to other servers.
pub struct Server {
    ports: Vec<Port>,
    stopper: Stopper,
}

impl Server {
    /// Takes `ports` ports from `first` on, or any free ones for port 0. A client that sends a body
    /// over `max_size` bytes is dropped; each holds about two of its messages in memory here.
    pub fn bind(
        first: &Address,
        ports: u16,
        max_size: u64,
        options: &Options,
        stopper: &Stopper,
    ) -> Result<Self, Error> {
        let addresses = first.consecutive(ports.into())?;
        let bind = |address| {
            let poller = stopper.poller(options)?;
            Ok((transport::Server::bind(address, options, &poller, Instant::now())?, poller))
        };
        let bound = addresses.iter().map(bind).collect::<Result<Vec<_>, Error>>()?;
        let ports = bound.iter().map(|(server, _)| server.address().port()).collect();
        let welcome = Welcome { max_size, ports, machine: Machine::here() };
        let open = |(server, poller)| Port::new(server, poller, welcome.clone(), options);
        Ok(Self { ports: bound.into_iter().map(open).collect(), stopper: stopper.clone() })
    }

    /// Where its first port listens, with the real number if 0 was asked for.
    pub fn address(&self) -> SocketAddr {
        self.ports[0].address()
    }

    /// Serves until it is stopped.
    pub fn run(self) -> Result<(), Error> {
        let Self { ports, stopper } = self;
        threads::each(ports, |port| port.run(&stopper).inspect_err(|_| stopper.stop())).map(drop)
    }
}
