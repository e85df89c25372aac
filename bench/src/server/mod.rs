//! The far end of the benchmarks and of the soak. Each of the server's ports has a thread of its
//! own.

mod port;
mod workers;

use std::net::SocketAddr;
use std::time::Instant;

use outrigger_transport::{self as transport, Address, Options};

use crate::protocol::Welcome;
use crate::{Error, Machine, Stopper, parallel};
use port::PortServer;

/// The bench server. It serves [`Client`](crate::Client)s, and at their request tests its own paths
/// to other bench servers.
pub struct Server {
    ports: Vec<PortServer>,
    stopper: Stopper,
}

impl Server {
    /// Listens on `ports` consecutive ports from `first`, or on any free ports if its port is 0.
    /// The server drops a client that sends a body over `max_size` bytes. Each client takes about
    /// two of its messages' worth of memory here.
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
        let open = |(server, poller)| PortServer::new(server, poller, welcome.clone(), options);
        Ok(Self { ports: bound.into_iter().map(open).collect(), stopper: stopper.clone() })
    }

    /// The address of the first port, with the real port number if 0 was asked for.
    pub fn address(&self) -> SocketAddr {
        self.ports[0].address()
    }

    /// Serves until the stopper is used. An error on one port stops all the others.
    pub fn run(self) -> Result<(), Error> {
        let Self { ports, stopper } = self;
        parallel::map(ports, |port| {
            let outcome = port.run(&stopper);
            if outcome.is_err() {
                stopper.stop();
            }
            outcome
        })?;
        Ok(())
    }
}
