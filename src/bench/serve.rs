//! `outrigger bench serve`, and how other commands find or start one.

use std::ffi::OsString;

use clap::{Args, value_parser};
use outrigger_bench::{SERVICE, Server, Stopper};
use outrigger_transport::{Address, Options};

use crate::children::Children;
use crate::flags::{flag, path_flag};
use crate::signals::Interrupt;
use crate::{flags, logging};
use outrigger_cluster::Failure;

/// Just below the pservers' ports, which count up from 7164.
const DEFAULT_PORT: u16 = 7163;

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
    listener: flags::Listener,
}

pub fn run(flags: Flags) -> Result<(), Failure> {
    let (address, options) = flags.listener.open(SERVICE, flags.port)?;
    let (stopper, interrupt) = stopper()?;
    let server = Server::bind(&address, flags.ports_num, flags.max_size, &options, &stopper)?;
    flags::every_address(server.address(), &options).for_each(logging::announce);
    server.run()?;
    interrupt.check()
}

/// For clap.
pub fn address(text: &str) -> Result<Address, outrigger_transport::Error> {
    Address::parse_with_default_port(text, DEFAULT_PORT)
}

/// One that SIGINT and SIGTERM stop.
fn stopper() -> Result<(Stopper, Interrupt), Failure> {
    let stopper = Stopper::default();
    let stopped = stopper.clone();
    Ok((stopper, Interrupt::catch(move || stopped.stop())?))
}

/// What a command needs to reach servers, and to start some that end with it.
pub struct Reach<'a> {
    pub options: Options,
    pub stopper: Stopper,
    connection: &'a flags::Connection,
    children: Children,
    max_size: u64,
}

impl Reach<'_> {
    /// Runs `work`, whose failure a signal explains better if one has come. Unless it `meets_others`,
    /// it has a token of its own, so that nobody else can reach the servers that it starts.
    pub fn with<T>(
        connection: &flags::Connection,
        meets_others: bool,
        max_size: u64,
        work: impl FnOnce(&mut Reach<'_>) -> Result<T, Failure>,
    ) -> Result<(T, Interrupt), Failure> {
        let mut options = connection.options(SERVICE)?;
        let children = if meets_others { Children::with_our_token() } else { Children::new() };
        options.secret = children.secret().or(options.secret);
        let (stopper, interrupt) = stopper()?;
        match work(&mut Reach { options, stopper, connection, children, max_size }) {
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
        let token_file =
            self.connection.token_file.as_ref().filter(|_| self.children.secret().is_none());
        arguments.extend(token_file.map(|path| path_flag("token_file", path)));
        let server = self.children.spawn("the bench server", arguments)?;
        self.children.address_of(server)
    }
}
