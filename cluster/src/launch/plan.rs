//! The job's pservers and trainers, and which of them this node runs.
//!
//! Every node works the plan out alone, from the same options. Wherever the scheduler allows, a
//! pserver is assigned by its host and not by the node's rank. So it finds its folder again, however
//! the scheduler maps tasks to hosts.

use std::collections::HashSet;
use std::fmt;
use std::net::{IpAddr, Ipv4Addr};
use std::num::NonZeroUsize;

use outrigger_text::units;
use outrigger_transport::{Address, TransportKind};

use super::config::LaunchConfig;
use super::interfaces::{self, Interfaces};
use super::node::Node;
use super::settings::{HOST, HOSTFILE, METRICS_PORT, NICS, NUM_PSERVERS, PORT, PSERVERS, RDMA_TCP};
use crate::config::PSERVER_PORT;
use crate::config::scheduler::Share;
use crate::failure::Failure;
use crate::process::Process;

/// The processes of a job, and the part of them that this node runs.
pub struct Plan {
    pub node: Node,
    /// The number of trainer processes in the whole job.
    pub trainers: usize,
    /// The address of each pserver's first shard, in the whole job.
    pub pservers: Vec<Address>,
    pub(super) address_source: AddressSource,
    pub(super) own_pservers: Vec<OwnPserver>,
    /// The numbers of this node's trainers.
    pub own_trainers: Vec<usize>,
    /// Whether no other host can connect to this job.
    pub(super) stays_on_loopback: bool,
    first_metrics_port: Option<u16>,
}

/// Where the pservers' addresses come from.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum AddressSource {
    /// The user has listed the pservers.
    Listed,
    /// All nodes are on this host.
    ThisHost,
    /// A host file or the scheduler names the hosts.
    Hosts,
    /// The hosts' names only place the pservers. Each node tells the others its own address on the
    /// interfaces that the user chose.
    Interfaces,
}

/// A pserver that this node runs.
pub(super) struct OwnPserver {
    pub index: usize,
    /// The address on which it must listen, for other hosts to reach it by its host's name.
    pub listen: IpAddr,
    /// What trainers dial.
    pub address: Address,
}

impl Plan {
    pub fn new(config: &LaunchConfig, node: Node) -> Result<Self, Failure> {
        let interfaces = Interfaces::find(&config.listener)?;
        let slots = node.slots.clone().unwrap_or_else(|| (0..node.count).collect());
        let trainers = config.num_workers.map_or(slots.len(), NonZeroUsize::get);
        let is_own = |trainer: &usize| slots[trainer % slots.len()] == node.rank;
        let own_trainers = (0..trainers).filter(is_own).collect();
        let (mut pservers, address_source) = place_pservers(config, &node, &interfaces)?;
        if config.listener.connection.rdma_tcp == TransportKind::Shm {
            pservers.iter_mut().try_for_each(|pserver| move_to_loopback(pserver, &interfaces))?;
        }
        let mut plan = Self {
            stays_on_loopback: !interfaces.go_beyond_loopback && are_on_loopback(&pservers),
            node,
            trainers,
            pservers,
            address_source,
            own_pservers: Vec::new(),
            own_trainers,
            first_metrics_port: config.metrics_port,
        };
        for index in plan.own_pserver_indices(&interfaces)? {
            plan.own_pservers.push(plan.own_pserver(index, config, &interfaces)?);
        }
        plan.check_first_host()?;
        if let Some(port) = plan.processes().last().and_then(|last| plan.metrics_port(last))
            && port > u16::MAX.into()
        {
            return Err(Failure::usage(format_args!(
                "this node's processes need the ports up to {port}; lower {METRICS_PORT}"
            )));
        }
        Ok(plan)
    }

    /// The address on which one of this node's processes listens, unless the user has chosen one.
    /// A trainer serves its metrics beside those of the node's first pserver.
    pub fn listen_address(&self, process: Process) -> Option<IpAddr> {
        let pserver = match process {
            Process::Pserver(index) => self.own_pservers.iter().find(|own| own.index == index),
            _ => self.own_pservers.first(),
        };
        pserver.map(|own| own.listen)
    }

    /// The metrics port of one of this node's processes. The ports count through this node if it
    /// has its host to itself, and otherwise through the whole job.
    pub fn metrics_port(&self, process: Process) -> Option<usize> {
        let first = usize::from(self.first_metrics_port?);
        if first == 0 {
            return Some(0);
        }
        let has_host_to_itself =
            self.node.rank_on_host == Some(Share::WHOLE) && !self.stays_on_loopback;
        let offset = match process {
            Process::Pserver(index) if !has_host_to_itself => index,
            Process::Trainer(rank) if !has_host_to_itself => self.pservers.len() + rank,
            _ => self.processes().position(|own| own == process)?,
        };
        Some(first + offset)
    }

    /// This node's processes, the pservers first.
    pub(super) fn processes(&self) -> impl Iterator<Item = Process> {
        let pservers = self.own_pservers.iter().map(|own| Process::Pserver(own.index));
        pservers.chain(self.own_trainers.iter().copied().map(Process::Trainer))
    }

    pub(super) fn runs_first_pserver(&self) -> bool {
        self.own_pservers.first().is_some_and(|own| own.index == 0)
    }

    /// Fails if mpirun, on a part of a Slurm allocation, has not begun with the first host.
    ///
    /// The coordinator reports any other host that has a pserver and no node. But the coordinator
    /// runs on the first host, so node 0 must check that one.
    fn check_first_host(&self) -> Result<(), Failure> {
        let is_placed_by_hosts =
            matches!(self.address_source, AddressSource::Hosts | AddressSource::Interfaces);
        let must_be_on_first_host =
            is_placed_by_hosts && self.node.rank == 0 && self.node.is_on_part_of_allocation();
        if !must_be_on_first_host || self.runs_first_pserver() {
            return Ok(());
        }
        Err(Failure::usage(format_args!(
            "pserver 0 is placed on {}, the first host of the Slurm job, but mpirun uses only some \
             of the hosts, and its first task is on {}; give {HOSTFILE} with the hosts that mpirun \
             uses, or start launch with srun",
            self.pservers[0].host(),
            self.node.host_name()
        )))
    }

    /// The numbers of the pservers that this node runs. The nodes on a host share out that host's
    /// pservers. If the hosts cannot be told apart, pservers go round-robin by node rank.
    fn own_pserver_indices(&self, interfaces: &Interfaces) -> Result<Vec<usize>, Failure> {
        let node = &self.node;
        let by_rank = || Share { index: node.rank, count: node.count }.of(0..self.pservers.len());
        let rank_on_host = match node.rank_on_host {
            Some(rank_on_host) if !node.is_on_one_host() => rank_on_host,
            _ => return Ok(by_rank()),
        };
        let hosts: HashSet<_> = self.pservers.iter().map(Address::host).collect();
        let is_listed = |host: &&str| node.hosts.iter().any(|listed| listed == host);
        let own_names: HashSet<_> = match node.own_host.as_deref() {
            Some(own) if node.hosts.is_empty() || hosts.iter().all(is_listed) => [own].into(),
            // Every host has the loopback addresses, so they do not tell which host is meant.
            _ if are_on_loopback(&self.pservers) => return Ok(by_rank()),
            _ => interfaces.own_names(hosts)?,
        };
        let is_on_this_host = |&index: &usize| own_names.contains(self.pservers[index].host());
        Ok(rank_on_host.of((0..self.pservers.len()).filter(is_on_this_host)))
    }

    /// Chooses where a pserver of this node listens, and checks that trainers can reach it there.
    fn own_pserver(
        &self,
        index: usize,
        config: &LaunchConfig,
        interfaces: &Interfaces,
    ) -> Result<OwnPserver, Failure> {
        let mut address = self.pservers[index].clone();
        let subject = format!("node {} runs pserver {index} ({address})", self.node.rank);
        let listen = match (interfaces.listen_address_for(address.host())?, &config.listener.host) {
            (Some(listen), _) => listen,
            // Behind an address translation, only the user knows where to listen.
            (None, Some(_)) => {
                interfaces.chosen.first().copied().unwrap_or(Ipv4Addr::UNSPECIFIED.into())
            }
            (None, None) => {
                return Err(Failure::usage(format_args!(
                    "{subject}, but that is no address of {}; check the list of hosts, its order, \
                     and that each name resolves",
                    self.node.host_name()
                )));
            }
        };
        // A pserver listens on every chosen address, whichever it advertises. Its folders are named
        // for the first one, so the choice here does not move its checkpoints.
        let earlier_on_host =
            self.pservers[..index].iter().filter(|other| other.host() == address.host());
        if let Some(advertised) = interfaces.advertised_address(earlier_on_host.count()) {
            if self.address_source == AddressSource::Interfaces {
                address = Address::new(advertised.to_string(), address.port());
            } else if config.listener.nics.is_some() && !interfaces.chosen.contains(&listen) {
                return Err(Failure::usage(format_args!(
                    "{subject}, but {NICS} has it listen on {}; give {PSERVERS} the addresses of \
                     those interfaces",
                    units::list(&interfaces.chosen)
                )));
            } else if listen.is_unspecified() && !self.is_reached_at_hidden_name(advertised) {
                return Err(Failure::usage(format_args!(
                    "{subject}, but that name leads to loopback on this host, so not all trainers \
                     would reach it on {advertised}; leave out {HOST}, or list the hosts by their \
                     addresses"
                )));
            }
        }
        Ok(OwnPserver { index, listen, address })
    }

    /// Whether all trainers reach a pserver that listens only on `listen`, when its host's name leads
    /// to loopback on that host. Trainers there dial loopback, and the others dial another address.
    fn is_reached_at_hidden_name(&self, listen: IpAddr) -> bool {
        if listen.is_loopback() { self.node.is_on_one_host() } else { self.own_trainers.is_empty() }
    }
}

/// Replaces a name of this host with loopback, which is the only host that shared memory knows.
fn move_to_loopback(pserver: &mut Address, interfaces: &Interfaces) -> Result<(), Failure> {
    if !interfaces.is_own(pserver.host())? {
        return Err(Failure::usage(format_args!(
            "shared memory reaches only this host, and the pserver {pserver} is on another; choose \
             another {RDMA_TCP}"
        )));
    }
    if !interfaces::is_loopback(pserver.host()) {
        *pserver = Address::new(Ipv4Addr::LOCALHOST.to_string(), pserver.port());
    }
    Ok(())
}

fn are_on_loopback(pservers: &[Address]) -> bool {
    pservers.iter().all(|pserver| interfaces::is_loopback(pserver.host()))
}

/// The address of every pserver of the job, and where those addresses come from.
fn place_pservers(
    config: &LaunchConfig,
    node: &Node,
    interfaces: &Interfaces,
) -> Result<(Vec<Address>, AddressSource), Failure> {
    if !config.pservers.is_empty() {
        return match config.num_pservers {
            Some(count) if count.get() != config.pservers.len() => {
                Err(Failure::usage(format_args!(
                    "{NUM_PSERVERS} is {count}, but {PSERVERS} names {}; give only one",
                    config.pservers.len()
                )))
            }
            _ => Ok((config.pservers.clone(), AddressSource::Listed)),
        };
    }
    let count = config.num_pservers.map_or(node.count, NonZeroUsize::get);
    let shards = config.shards_per_pserver;
    if node.is_on_one_host() && config.hostfile.is_none() {
        let host = match interfaces.chosen.first() {
            Some(&chosen) => chosen,
            None => config.listener.connection.open_transport()?.local_host()?,
        };
        let port = match config.port {
            None | Some(0) if node.count == 1 => interfaces::free_ports(host, count * shards)?,
            port => port.unwrap_or(PSERVER_PORT),
        };
        return Ok((
            assign_round_robin(count, &[host.to_string()], port, shards)?,
            AddressSource::ThisHost,
        ));
    }
    if node.hosts.is_empty() {
        return Err(Failure::usage(format_args!(
            "{} makes this node {} of {}, but names no hosts; give {HOSTFILE} or {PSERVERS}",
            node.rank_source.as_deref().unwrap_or_default(),
            node.rank,
            node.count
        )));
    }
    let has_nics = config.listener.nics.as_ref().is_some_and(|nics| !nics.trim().is_empty());
    let source = if has_nics { AddressSource::Interfaces } else { AddressSource::Hosts };
    Ok((
        assign_round_robin(count, &node.hosts, config.port.unwrap_or(PSERVER_PORT), shards)?,
        source,
    ))
}

/// Assigns `count` pservers to the hosts in turn. Each takes `shards` consecutive ports.
fn assign_round_robin(
    count: usize,
    hosts: &[String],
    first_port: u16,
    shards: usize,
) -> Result<Vec<Address>, Failure> {
    let port_of = |index: usize| usize::from(first_port) + index / hosts.len() * shards;
    if first_port == 0 || port_of(count - 1) + shards > 1 << 16 {
        return Err(Failure::usage(format_args!(
            "the ports of {count} pserver(s) from {first_port} on are not all within 1 to 65535; \
             check {PORT}"
        )));
    }
    let address = |index| Address::new(&hosts[index % hosts.len()], port_of(index) as u16);
    Ok((0..count).map(address).collect())
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Node { rank, count, rank_source, hosts_source, .. } = &self.node;
        match rank_source {
            None => write!(f, "the job's only node")?,
            Some(source) => write!(f, "node {rank} of {count} by {source}")?,
        }
        let own: Vec<_> = self.processes().collect();
        let own = if own.is_empty() { "nothing".into() } else { units::list(&own) };
        let source = match self.address_source {
            AddressSource::Listed => format!("from {PSERVERS}"),
            AddressSource::ThisHost => "on this host".into(),
            AddressSource::Hosts => format!("from {hosts_source}"),
            AddressSource::Interfaces => {
                format!("from {hosts_source}, at their addresses on {NICS}")
            }
        };
        write!(
            f,
            " runs {own}; the job has {} trainer(s) and {} pserver(s) {source}: {}",
            self.trainers,
            self.pservers.len(),
            units::list(&self.pservers)
        )
    }
}
