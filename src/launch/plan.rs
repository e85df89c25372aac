//! The job's pservers and trainers, and which of them this node runs.
//!
//! Every node works it out alone, from the same flags. A pserver goes by its host and not by rank
//! wherever the scheduler allows, so it finds its folder again however the tasks are mapped.

use std::collections::HashSet;
use std::fmt;
use std::net::IpAddr;
use std::num::NonZeroUsize;

use outrigger_bench::drill::Process;
use outrigger_transport::Address;

use super::Flags;
use super::network::{self, Interfaces};
use super::place::{Place, Share};
use crate::flags::{self, PSERVER_PORT};
use outrigger_cluster::Failure;

pub struct Plan {
    pub place: Place,
    /// Each pserver's first shard.
    pub pservers: Vec<Address>,
    pub origin: Origin,
    pub trainers: usize,
    pub own_pservers: Vec<OwnPserver>,
    pub own_trainers: Vec<usize>,
    /// Whether no other host can connect.
    pub stays_on_loopback: bool,
}

/// Where the pservers' addresses come from.
#[derive(Clone, Copy, PartialEq)]
pub enum Origin {
    Flag,
    /// All nodes are on this host.
    ThisHost,
    Hosts,
    /// The hosts' names only place them. Each node tells the others its address on `--nics`.
    Interfaces,
}

pub struct OwnPserver {
    pub index: usize,
    /// Where others can reach it by its host's name.
    pub listen: IpAddr,
    /// What trainers dial.
    pub address: Address,
}

impl Plan {
    pub fn new(flags: &Flags, place: Place) -> Result<Self, Failure> {
        let interfaces = Interfaces::find(&flags.given.listener)?;
        let slots = place.slots.clone().unwrap_or_else(|| (0..place.nodes).collect());
        let trainers = flags.trainers()?.map_or(slots.len(), NonZeroUsize::get);
        let own_trainers = (0..trainers).filter(|rank| slots[rank % slots.len()] == place.node);
        let own_trainers = own_trainers.collect();
        let (pservers, origin) = pservers(flags, &place, &interfaces)?;
        let stays_on_loopback = !interfaces.are_open && are_on_loopback(&pservers);
        let own_pservers = Vec::new();
        let mut plan = Self {
            place,
            pservers,
            origin,
            trainers,
            own_pservers,
            own_trainers,
            stays_on_loopback,
        };
        for index in plan.own_indices(&interfaces) {
            plan.own_pservers.push(plan.settle(index, flags, &interfaces)?);
        }
        Ok(plan)
    }

    /// This node's, the pservers first.
    pub fn processes(&self) -> impl Iterator<Item = Process> {
        let pservers = self.own_pservers.iter().map(|own| Process::Pserver(own.index));
        pservers.chain(self.own_trainers.iter().copied().map(Process::Trainer))
    }

    pub fn runs_first_pserver(&self) -> bool {
        self.own_pservers.first().is_some_and(|own| own.index == 0)
    }

    fn own_indices(&self, interfaces: &Interfaces) -> Vec<usize> {
        let Place { node, nodes, own_host, of_host, .. } = &self.place;
        let by_rank = || Share { index: *node, count: *nodes }.of(0..self.pservers.len());
        let Some(of_host) = of_host.filter(|_| !self.place.is_on_one_host()) else {
            return by_rank();
        };
        let hosts: HashSet<_> = self.pservers.iter().map(Address::host).collect();
        let is_named = |host: &&str| self.place.hosts.iter().any(|listed| listed == host);
        let own: HashSet<_> = match own_host.as_deref() {
            Some(own) if self.place.hosts.is_empty() || hosts.iter().all(is_named) => [own].into(),
            // Such an address is every host's, so it tells nothing.
            _ if are_on_loopback(&self.pservers) => return by_rank(),
            _ => hosts.into_iter().filter(|host| interfaces.hold(host)).collect(),
        };
        of_host
            .of((0..self.pservers.len()).filter(|&index| own.contains(self.pservers[index].host())))
    }

    fn settle(
        &self,
        index: usize,
        flags: &Flags,
        interfaces: &Interfaces,
    ) -> Result<OwnPserver, Failure> {
        let (mut address, listener) = (self.pservers[index].clone(), &flags.given.listener);
        let pserver = format!("node {} runs pserver {index} ({address})", self.place.node);
        let listen = match (interfaces.listen_for(address.host()), &listener.host) {
            (Some(listen), _) => listen,
            // Behind an address translation, only the user knows.
            (None, Some(_)) => interfaces.chosen.first().copied().unwrap_or([0; 4].into()),
            (None, None) => {
                return Err(Failure::usage(format_args!(
                    "{pserver}, but that is no address of {}; check the list of hosts, its order, \
                     and that each name resolves",
                    self.place.host()
                )));
            }
        };
        match interfaces.chosen.first() {
            Some(chosen) if self.origin == Origin::Interfaces => {
                address = Address::new(chosen.to_string(), address.port());
            }
            Some(_) if listener.nics.is_some() && !interfaces.chosen.contains(&listen) => {
                return Err(Failure::usage(format_args!(
                    "{pserver}, but --nics has it listen on {}; give --pservers the addresses of \
                     those interfaces",
                    flags::list(&interfaces.chosen)
                )));
            }
            _ => {}
        }
        Ok(OwnPserver { index, listen, address })
    }
}

fn are_on_loopback(pservers: &[Address]) -> bool {
    pservers.iter().all(|pserver| network::is_loopback(pserver.host()))
}

fn pservers(
    flags: &Flags,
    place: &Place,
    interfaces: &Interfaces,
) -> Result<(Vec<Address>, Origin), Failure> {
    let given = &flags.given;
    if !given.pservers.pservers.is_empty() {
        return Ok((listed(flags)?, Origin::Flag));
    }
    let count = flags.num_pservers.map_or(place.nodes, NonZeroUsize::get);
    let (shards, port) = (given.pservers.config().ports.count(), given.value::<u16>("port"));
    let (hosts, first_port, origin) = if place.is_on_one_host() && flags.hostfile.is_none() {
        let host = match interfaces.chosen.first() {
            Some(&chosen) => chosen,
            None => given.listener.connection.rdma_tcp.open()?.local_host()?,
        };
        let port = match port {
            None | Some(0) if place.nodes == 1 => network::free_ports(host, count * shards)?,
            port => port.unwrap_or(PSERVER_PORT),
        };
        (vec![host.to_string()], port, Origin::ThisHost)
    } else if place.hosts.is_empty() {
        return Err(Failure::usage(format_args!(
            "{} makes this node {} of {}, but names no hosts; give --hostfile or --pservers",
            place.source, place.node, place.nodes
        )));
    } else {
        let has_nics = given.listener.nics.as_ref().is_some_and(|nics| !nics.trim().is_empty());
        let origin = if has_nics { Origin::Interfaces } else { Origin::Hosts };
        (place.hosts.clone(), port.unwrap_or(PSERVER_PORT), origin)
    };
    let first_of = |index: usize| usize::from(first_port) + index / hosts.len() * shards;
    if first_port == 0 || first_of(count - 1) + shards > 1 << 16 {
        return Err(Failure::usage(format_args!(
            "the ports of {count} pserver(s) from {first_port} on are not all within 1 to 65535; \
             check --port"
        )));
    }
    let address = |index| Address::new(&hosts[index % hosts.len()], first_of(index) as u16);
    Ok(((0..count).map(address).collect(), origin))
}

fn listed(flags: &Flags) -> Result<Vec<Address>, Failure> {
    let listed = flags.given.listed_pservers()?;
    match flags.num_pservers {
        Some(count) if count.get() != listed.len() => Err(Failure::usage(format_args!(
            "--num_pservers is {count}, but --pservers names {}; give only one",
            listed.len()
        ))),
        _ => Ok(listed),
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Place { node, nodes, source, hosts_source, .. } = &self.place;
        match source.as_str() {
            "" => write!(f, "the job's only node")?,
            source => write!(f, "node {node} of {nodes} by {source}")?,
        }
        let own: Vec<_> = self.processes().collect();
        let own = if own.is_empty() { "nothing".into() } else { flags::list(&own) };
        let origin = match self.origin {
            Origin::Flag => "from --pservers".into(),
            Origin::ThisHost => "on this host".into(),
            Origin::Hosts => format!("from {hosts_source}"),
            Origin::Interfaces => format!("from {hosts_source}, at their addresses on --nics"),
        };
        let (trainers, count, pservers) =
            (self.trainers, self.pservers.len(), flags::list(&self.pservers));
        write!(
            f,
            " runs {own}; the job has {trainers} trainer(s) and {count} pserver(s) {origin}: {pservers}"
        )
    }
}
