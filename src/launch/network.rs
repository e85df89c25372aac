//! This host's addresses: which names mean it, and where its listeners go.

use std::hash::{BuildHasher, RandomState};
use std::net::{IpAddr, Ipv4Addr, TcpListener};
use std::ops::Range;

use outrigger_transport::Address;

use crate::flags::{self, Listener};
use outrigger_cluster::Failure;

/// Below the ports of outgoing connections, one of which could take a dead pserver's.
const FREE_PORTS: Range<u16> = 10_000..32_000;
const ATTEMPTS: usize = 100;

pub struct Interfaces {
    all: Vec<IpAddr>,
    /// The addresses of `--nics` or `--host`. Empty if they leave the choice open.
    pub chosen: Vec<IpAddr>,
    /// Whether those flags go beyond loopback.
    pub are_open: bool,
}

impl Interfaces {
    pub fn find(listener: &Listener) -> Result<Self, Failure> {
        let all = if_addrs::get_if_addrs().map_err(Failure::cannot("list network interfaces"))?;
        let mut chosen = match (&listener.nics, &listener.host) {
            (Some(nics), _) => flags::interface_addresses(nics)?,
            (None, Some(host)) => resolve(host).into_iter().take(1).collect(),
            (None, None) => Vec::new(),
        };
        let are_open = !chosen.iter().all(IpAddr::is_loopback);
        chosen.retain(|address| !address.is_unspecified());
        Ok(Self { all: all.iter().map(if_addrs::Interface::ip).collect(), chosen, are_open })
    }

    /// The address of `host` that is ours, and a chosen one before others.
    pub fn address_for(&self, host: &str) -> Option<IpAddr> {
        let own = resolve(host).into_iter().filter(|it| it.is_loopback() || self.all.contains(it));
        own.min_by_key(|address| !self.chosen.contains(address))
    }

    pub fn hold(&self, host: &str) -> bool {
        self.address_for(host).is_some()
    }

    /// The indices of the hosts that are this one: those at a chosen address, if any is.
    pub fn own_among(&self, hosts: &[&str]) -> Vec<usize> {
        let addresses = hosts.iter().map(|host| self.address_for(host)).enumerate();
        let mut own: Vec<_> =
            addresses.filter_map(|(index, found)| Some((index, found?))).collect();
        if own.iter().any(|(_, address)| self.chosen.contains(address)) {
            own.retain(|(_, address)| self.chosen.contains(address));
        }
        own.into_iter().map(|(index, _)| index).collect()
    }

    /// Where to listen, so that other hosts reach this one as `host`.
    pub fn listen_for(&self, host: &str) -> Option<IpAddr> {
        // Debian maps a host's own name to 127.0.1.1, which hides the address that others use.
        let is_hidden = |address: IpAddr| address.is_loopback() && !is_loopback(host);
        self.address_for(host)
            .map(|it| if is_hidden(it) { Ipv4Addr::UNSPECIFIED.into() } else { it })
    }
}

/// Whether it is loopback on every host, whatever their resolvers say.
pub fn is_loopback(host: &str) -> bool {
    host == "localhost" || host.parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
}

/// The first of `count` consecutive ports that are free now.
pub fn free_ports(host: IpAddr, count: usize) -> Result<u16, Failure> {
    let (random, room) = (RandomState::new(), FREE_PORTS.len().saturating_sub(count).max(1));
    let candidate = |attempt| FREE_PORTS.start + (random.hash_one(attempt) % room as u64) as u16;
    let are_free = |first: &u16| {
        count < FREE_PORTS.len()
            && (*first..).take(count).all(|port| TcpListener::bind((host, port)).is_ok())
    };
    (0..ATTEMPTS).map(candidate).find(are_free).ok_or_else(|| {
        Failure::usage(format_args!(
            "found no {count} free port(s) in a row on {host}; give --port"
        ))
    })
}

/// Nothing if the name is unknown.
fn resolve(host: &str) -> Vec<IpAddr> {
    let found = Address::parse_with_default_port(host, 0).ok().and_then(|it| it.resolve().ok());
    found.into_iter().flatten().map(|address| address.ip()).collect()
}
