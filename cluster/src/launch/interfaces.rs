//! This host's addresses: which names mean it, and where its listeners go.

use std::collections::HashSet;
use std::hash::{BuildHasher, RandomState};
use std::net::{IpAddr, Ipv4Addr, TcpListener};
use std::ops::Range;
use std::time::Duration;

use super::lookup::resolve;
use super::settings::PORT;
use crate::config::{self, Listener};
use crate::failure::Failure;

/// Pservers get ports from this range. It lies below the ports of outgoing connections, which could
/// otherwise take a dead pserver's port before its restart.
const FREE_PORTS: Range<u16> = 10_000..32_000;
const FREE_PORT_ATTEMPTS: usize = 100;

/// The IP addresses of this host.
pub struct Interfaces {
    all: Vec<IpAddr>,
    /// The addresses on which the user wants to listen. Empty if the user leaves that open.
    pub chosen: Vec<IpAddr>,
    /// Whether the user wants to listen beyond loopback.
    pub go_beyond_loopback: bool,
    /// How long to wait for a name service that fails for now.
    lookup_timeout: Duration,
}

impl Interfaces {
    pub fn find(listener: &Listener) -> Result<Self, Failure> {
        let all = if_addrs::get_if_addrs().map_err(Failure::cannot("list network interfaces"))?;
        let lookup_timeout = listener.connection.reconnect_timeout;
        let mut chosen = match (&listener.nics, &listener.host) {
            (Some(nics), _) => config::interface_addresses(nics)?,
            (None, Some(host)) => resolve(host, lookup_timeout)?.into_iter().take(1).collect(),
            (None, None) => Vec::new(),
        };
        let go_beyond_loopback = !chosen.iter().all(IpAddr::is_loopback);
        chosen.retain(|address| !address.is_unspecified());
        Ok(Self {
            all: all.iter().map(if_addrs::Interface::ip).collect(),
            chosen,
            go_beyond_loopback,
            lookup_timeout,
        })
    }

    /// The address of `host` that belongs to this host, if any. A chosen address is preferred.
    fn address_for(&self, host: &str) -> Result<Option<IpAddr>, Failure> {
        let own = resolve(host, self.lookup_timeout)?
            .into_iter()
            .filter(|address| address.is_loopback() || self.all.contains(address));
        Ok(own.min_by_key(|address| !self.chosen.contains(address)))
    }

    /// Whether the name `host` means this host.
    pub fn is_own(&self, host: &str) -> Result<bool, Failure> {
        Ok(self.address_for(host)?.is_some())
    }

    /// The names among `hosts` that mean this host.
    pub fn own_names<'a>(
        &self,
        hosts: impl IntoIterator<Item = &'a str>,
    ) -> Result<HashSet<&'a str>, Failure> {
        let mut own = HashSet::new();
        for host in hosts {
            if self.is_own(host)? {
                own.insert(host);
            }
        }
        Ok(own)
    }

    /// The indices of the names that mean this host. If some are at a chosen address, only those count.
    pub fn own_among(&self, hosts: &[&str]) -> Result<Vec<usize>, Failure> {
        let mut own = Vec::new();
        for (index, host) in hosts.iter().enumerate() {
            own.extend(self.address_for(host)?.map(|address| (index, address)));
        }
        if own.iter().any(|(_, address)| self.chosen.contains(address)) {
            own.retain(|(_, address)| self.chosen.contains(address));
        }
        Ok(own.into_iter().map(|(index, _)| index).collect())
    }

    /// The chosen address that the host's pserver number `position` gives to the other nodes. The
    /// pservers take the addresses in turn. Loopback counts only if no other address is chosen.
    pub fn advertised_address(&self, position: usize) -> Option<IpAddr> {
        let reachable = self.chosen.iter().filter(|address| !address.is_loopback());
        reachable.cycle().nth(position).or(self.chosen.first()).copied()
    }

    /// Where to listen, so that other hosts reach this one as `host`.
    pub fn listen_address_for(&self, host: &str) -> Result<Option<IpAddr>, Failure> {
        // Debian maps a host's own name to 127.0.1.1, which hides the address that others use.
        let is_hidden = |address: IpAddr| address.is_loopback() && !is_loopback(host);
        let own = self.address_for(host)?;
        Ok(own
            .map(|address| if is_hidden(address) { Ipv4Addr::UNSPECIFIED.into() } else { address }))
    }
}

/// Whether the name means loopback on every host, whatever their resolvers say.
pub fn is_loopback(host: &str) -> bool {
    host == "localhost" || host.parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
}

/// The first of `count` consecutive ports that are free now.
pub fn free_ports(host: IpAddr, count: usize) -> Result<u16, Failure> {
    let (random, first_port_choices) =
        (RandomState::new(), FREE_PORTS.len().saturating_sub(count).max(1));
    let candidate =
        |attempt| FREE_PORTS.start + (random.hash_one(attempt) % first_port_choices as u64) as u16;
    let are_free = |first: &u16| {
        count < FREE_PORTS.len()
            && (*first..).take(count).all(|port| TcpListener::bind((host, port)).is_ok())
    };
    (0..FREE_PORT_ATTEMPTS).map(candidate).find(are_free).ok_or_else(|| {
        Failure::usage(format_args!(
            "found no {count} free port(s) in a row on {host}; give {PORT}"
        ))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with_chosen(addresses: &[&str]) -> Interfaces {
        let chosen: Vec<_> = addresses.iter().map(|address| address.parse().unwrap()).collect();
        Interfaces {
            all: chosen.clone(),
            chosen,
            go_beyond_loopback: true,
            lookup_timeout: Duration::ZERO,
        }
    }

    #[test]
    fn a_name_that_leads_to_loopback_only_here_is_served_on_every_address() {
        let listen = |host| with_chosen(&[]).listen_address_for(host).unwrap().unwrap().to_string();
        // To Rust this is a name, and the C library resolves it to 127.0.1.1 without a name server.
        assert_eq!(listen("127.0.257"), "0.0.0.0");
        assert_eq!(listen("127.0.1.1"), "127.0.1.1");
        assert_eq!(listen("localhost"), "127.0.0.1");
    }

    #[test]
    fn a_hosts_pservers_take_its_interfaces_in_turn_and_loopback_only_for_lack_of_others() {
        let advertised = |chosen: &[&str]| {
            let interfaces = with_chosen(chosen);
            [0, 1, 2].map(|position| interfaces.advertised_address(position).unwrap().to_string())
        };
        assert_eq!(advertised(&["10.0.0.1", "10.1.0.1"]), ["10.0.0.1", "10.1.0.1", "10.0.0.1"]);
        assert_eq!(advertised(&["127.0.0.1", "10.1.0.1"]), ["10.1.0.1"; 3]);
        assert_eq!(advertised(&["127.0.0.1"]), ["127.0.0.1"; 3]);
    }
}
