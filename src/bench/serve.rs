//! `outrigger bench serve`, and how other commands find or start one.

use std::ffi::OsString;
use std::slice;

use clap::{Args, value_parser};
use outrigger_bench::{SERVICE, Server, Stopper};
use outrigger_transport::{Address, Options, Secret};

use crate::flags;
use crate::flags::{flag, path_flag};
use outrigger_cluster::signals::Interrupt;
use outrigger_cluster::supervisor::{Supervisor, SupervisorOptions};
use outrigger_cluster::{Failure, Process, events};

/// Just below the pservers' ports, which count up from 7164.
const DEFAULT_PORT: u16 = 7163;

// The flags of `outrigger bench serve`.
#[derive(Args)]
pub struct Flags {
    /// The first port; 0 picks free ones
    #[arg(long, default_value_t = DEFAULT_PORT)]
    port: u16,
    /// How many ports to serve, each with a thread. The streams of `throughput` spread over them
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u16).range(1..=256))]
    ports_num: u16,
    /// Refuse larger messages. A client holds about two of its messages in memory here
    #[arg(long, value_name = "BYTES", default_value = "1GiB", value_parser = flags::bytes)]
    max_size: u64,
    #[command(flatten)]
    listener: flags::ListenerFlags,
}

pub fn run(flags: Flags) -> Result<(), Failure> {
    let (address, options) = flags.listener.open(SERVICE, flags.port)?;
    let (stopper, interrupt) = stopper()?;
    let server = Server::bind(&address, flags.ports_num, flags.max_size, &options, &stopper)?;
    flags::every_address(server.address(), &options).for_each(events::announce);
    server.run()?;
    interrupt.check()
}

/// Parses a server's address for clap.
pub fn address(text: &str) -> Result<Address, outrigger_transport::Error> {
    Address::parse_with_default_port(text, DEFAULT_PORT)
}

/// A stopper that SIGINT and SIGTERM trigger.
fn stopper() -> Result<(Stopper, Interrupt), Failure> {
    let stopper = Stopper::default();
    let stopped = stopper.clone();
    Ok((stopper, Interrupt::catch(move || stopped.stop())?))
}

/// What a command needs to reach bench servers, and to start some that end with it.
pub struct Servers<'a> {
    pub options: Options,
    pub stopper: Stopper,
    connection: &'a flags::ConnectionFlags,
    supervisor: Supervisor,
    /// The number of servers that this command has started.
    started: usize,
    /// Whether the servers that this command starts have the user's token, and not a random one.
    has_users_token: bool,
    max_size: u64,
}

impl Servers<'_> {
    /// Runs `work`. If a signal has come, that is reported in place of the work's failure. Unless
    /// the command `has_external_peers`, it uses a random token, so that nobody else can reach its
    /// servers.
    pub fn with<T>(
        connection: &flags::ConnectionFlags,
        has_external_peers: bool,
        max_size: u64,
        work: impl FnOnce(&mut Servers<'_>) -> Result<T, Failure>,
    ) -> Result<(T, Interrupt), Failure> {
        let work = |all_servers: &mut [Servers<'_>]| work(&mut all_servers[0]);
        Self::with_each(slice::from_ref(connection), has_external_peers, max_size, work)
    }

    /// Like [`with`](Self::with), for several transports. It opens all of them before the work begins.
    pub fn with_each<T>(
        connections: &[flags::ConnectionFlags],
        has_external_peers: bool,
        max_size: u64,
        work: impl FnOnce(&mut [Servers<'_>]) -> Result<T, Failure>,
    ) -> Result<(T, Interrupt), Failure> {
        let token = (!has_external_peers).then(Secret::random_token);
        let (stopper, interrupt) = stopper()?;
        let mut servers = Vec::new();
        for connection in connections {
            let options = match &token {
                Some(token) => connection.config().private_options(SERVICE, token)?,
                None => connection.options(SERVICE)?,
            };
            let helpers =
                SupervisorOptions::for_helpers(connection.reconnect_timeout, token.as_deref());
            servers.push(Servers {
                options,
                stopper: stopper.clone(),
                connection,
                supervisor: Supervisor::new(helpers)?,
                started: 0,
                has_users_token: has_external_peers,
                max_size,
            });
        }
        match work(&mut servers) {
            Ok(result) => Ok((result, interrupt)),
            Err(failure) => interrupt.check().and(Err(failure)),
        }
    }

    /// `peer`, or else a new server on this host.
    pub fn peer_or_start(
        &mut self,
        peer: Option<&Address>,
        ports: usize,
    ) -> Result<Address, Failure> {
        if let Some(peer) = peer {
            return Ok(peer.clone());
        }
        let mut arguments: Vec<OsString> = vec![
            "bench".into(),
            "serve".into(),
            flag("port", 0),
            flag("ports_num", ports),
            flag("host", self.options.transport.local_host()?),
            flag("max_size", self.max_size),
        ];
        arguments.extend(self.connection.for_child());
        let token_file = self.connection.token_file.as_ref().filter(|_| self.has_users_token);
        arguments.extend(token_file.map(|path| path_flag("token_file", path)));
        let server = Process::BenchServer(self.started);
        self.started += 1;
        self.supervisor.spawn(server, arguments);
        Ok(self.supervisor.wait_for_address(server)?.into())
    }
}
