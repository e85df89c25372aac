//! Finds out which node of the job this is. A node is one `launch`, and a host may have several.

use std::collections::HashSet;
use std::fs;
use std::num::NonZeroUsize;

use outrigger_text::units;
use outrigger_transport::Setting;

use super::config::LaunchConfig;
use super::hostfile::{self, Host};
use super::interfaces::Interfaces;
use super::settings::{HOSTFILE, NICS, NODE_RANK, PSERVERS, TRAINER_ID};
use crate::config::scheduler::{self, Share, Task};
use crate::failure::Failure;
use crate::log::LogLabel;

/// This node's position among the nodes and hosts of its job.
pub struct Node {
    /// This node's number, from 0.
    pub rank: usize,
    /// The number of nodes in the job.
    pub count: usize,
    /// What gave the rank, such as `Slurm`. `None` if nothing did, and so the node is alone.
    pub(super) rank_source: Option<String>,
    /// The hosts on which pservers go, unless the user has listed the pservers. Empty if unknown.
    pub(super) hosts: Vec<String>,
    /// What gave the hosts, such as the name of a host file.
    pub(super) hosts_source: String,
    /// Whether `hosts` is a whole Slurm allocation, of which mpirun may be using only a part.
    hosts_are_allocation: bool,
    /// This host's name among the job's hosts, if known.
    pub(super) own_host: Option<String>,
    /// This node's position among the nodes on its host, if known.
    pub(super) rank_on_host: Option<Share>,
    /// The node of each trainer slot, in turn. `None` if every node has one slot.
    pub(super) slots: Option<Vec<usize>>,
    /// Whether mpirun or srun has started this node. They join the stdout of all nodes.
    pub is_scheduled: bool,
}

/// A node's rank that the user gave, and the option that gave it.
#[derive(Clone, Copy)]
struct GivenRank {
    setting: Setting,
    rank: usize,
}

impl Node {
    pub fn find(config: &LaunchConfig) -> Result<Self, Failure> {
        let given = GivenRank::find(config)?;
        let listed = config.hostfile.as_deref().map(hostfile::read).transpose()?;
        let mut node = match (scheduler::task()?, &listed) {
            (Some(task), _) => Self::from_task(task, given)?,
            (None, Some(hosts)) => Self::from_hostfile(hosts, given, config)?,
            (None, None) => Self::from_pservers(given, config)?,
        };
        if let (Some(path), Some(hosts)) = (&config.hostfile, listed) {
            node.hosts = hosts.into_iter().map(|host| host.name).collect();
            node.hosts_source = path.display().to_string();
            node.hosts_are_allocation = false;
            node.own_host = node.own_host.filter(|own| node.hosts.contains(own));
        }
        if let Some(GivenRank { setting, rank }) = given
            && rank >= node.count
        {
            return Err(Failure::usage(format_args!(
                "{setting} is {rank}, but the job has {} node(s); number them from 0",
                node.count
            )));
        }
        Ok(node)
    }

    /// The label of the lines that `launch` itself logs.
    pub fn label(&self) -> LogLabel {
        let process =
            if self.count == 1 { "launch".into() } else { format!("launch {}", self.rank) };
        LogLabel { process, host: self.host_name() }
    }

    pub fn host_name(&self) -> String {
        self.own_host.clone().unwrap_or_else(|| {
            let name = fs::read_to_string("/proc/sys/kernel/hostname");
            name.map_or_else(|_| "this host".into(), |name| name.trim().to_owned())
        })
    }

    /// Whether all of the job's nodes are known to be on this host.
    pub(super) fn is_on_one_host(&self) -> bool {
        self.rank_on_host.is_some_and(|share| share.count == self.count)
    }

    /// Whether mpirun seems to leave some hosts of its Slurm allocation without a task. Open MPI
    /// does not say which hosts it uses, so this assumes that each has as many tasks as this one.
    pub(super) fn is_on_part_of_allocation(&self) -> bool {
        let tasks_on_host = self.rank_on_host.map_or(1, |share| share.count);
        self.hosts_are_allocation && self.count < self.hosts.len() * tasks_on_host
    }

    fn new(rank: usize, count: usize, rank_source: Option<String>) -> Self {
        Self {
            rank,
            count,
            rank_source,
            hosts: Vec::new(),
            hosts_source: String::new(),
            hosts_are_allocation: false,
            own_host: None,
            rank_on_host: (count == 1).then_some(Share::WHOLE),
            slots: None,
            is_scheduled: false,
        }
    }

    /// The node that a task of mpirun or srun stands for.
    fn from_task(task: Task, given: Option<GivenRank>) -> Result<Self, Failure> {
        let Task {
            scheduler,
            rank_in_job: Share { index, count },
            rank_on_host,
            hosts,
            own_host,
            ..
        } = task;
        if let Some(GivenRank { setting, rank }) = given
            && rank != index
        {
            return Err(Failure::usage(format_args!(
                "{setting} is {rank}, but {scheduler} gives this task rank {index}; leave out the flag, \
                 and any PADDLE_TRAINER_ID"
            )));
        }
        let node = Self::new(index, count, Some(scheduler.to_string()));
        Ok(Self {
            // srun says which host of its list a task is on, and mpirun does not.
            hosts_are_allocation: own_host.is_none(),
            own_host: own_host.map(|index| hosts[index].clone()),
            rank_on_host: rank_on_host.or(node.rank_on_host),
            hosts,
            hosts_source: "Slurm's node list".into(),
            is_scheduled: true,
            ..node
        })
    }

    /// This node in a job with one node on each host of a host file.
    fn from_hostfile(
        hosts: &[Host],
        given: Option<GivenRank>,
        config: &LaunchConfig,
    ) -> Result<Self, Failure> {
        let names: Vec<_> = hosts.iter().map(|host| host.name.as_str()).collect();
        let node = match given {
            Some(GivenRank { setting, rank }) => Self::on_host(rank, &names, setting.to_string()),
            None => Self::by_address(&names, HOSTFILE, config)?,
        };
        // Each host's first slot comes before any second one, so that node r runs trainer r.
        let mut slots = Vec::new();
        for (rank, host) in hosts.iter().enumerate() {
            slots.extend((0..host.slots).map(|slot| (slot, rank)));
        }
        slots.sort_unstable();
        Ok(Self { slots: Some(slots.into_iter().map(|(_, rank)| rank).collect()), ..node })
    }

    /// Takes the list of pservers as the list of hosts, as Paddle's job scripts do.
    fn from_pservers(given: Option<GivenRank>, config: &LaunchConfig) -> Result<Self, Failure> {
        if let Some(GivenRank { setting, rank }) = given {
            let pservers = NonZeroUsize::new(config.pservers.len());
            let count = if setting == NODE_RANK {
                pservers.or(config.num_workers)
            } else {
                config.num_workers.or(pservers)
            };
            let count = count.map_or(1, NonZeroUsize::get);
            return Ok(Self::new(rank, count, Some(setting.to_string())));
        }
        let mut seen = HashSet::new();
        let hosts = config.pservers.iter().map(|pserver| pserver.host());
        let hosts: Vec<_> = hosts.filter(|&host| seen.insert(host)).collect();
        let interfaces = Interfaces::find(&config.listener)?;
        if interfaces.own_names(hosts.iter().copied())?.len() == hosts.len() {
            return Self::alone();
        }
        Self::by_address(&hosts, PSERVERS, config)
    }

    /// The only node of a job. Fails inside a Slurm job of several nodes, which would leave the
    /// others idle.
    fn alone() -> Result<Self, Failure> {
        match scheduler::allocation()?.len() {
            0 | 1 => Ok(Self::new(0, 1, None)),
            hosts => Err(Failure::usage(format_args!(
                "this Slurm job has {hosts} nodes, and launch would use only this one; start it with \
                 `srun outrigger launch …`, or with `srun --nodes=1 --ntasks=1` to mean that"
            ))),
        }
    }

    /// Finds this host among `hosts`, which the option `list` gave.
    fn by_address(hosts: &[&str], list: Setting, config: &LaunchConfig) -> Result<Self, Failure> {
        let own = Interfaces::find(&config.listener)?.own_among(hosts)?;
        let problem = match own[..] {
            [rank] => return Ok(Self::on_host(rank, hosts, format!("its address in {list}"))),
            [] => format!("no host of {list} ({}) is this one; add it", units::list(hosts)),
            _ => {
                let own: Vec<_> = own.iter().map(|&rank| hosts[rank]).collect();
                format!("{} of {list} are all this host; choose with {NICS}", units::list(&own))
            }
        };
        Err(Failure::usage(format_args!("{problem}, or give {NODE_RANK}")))
    }

    /// The node with this rank, in a job with one node on each of `hosts`.
    fn on_host(rank: usize, hosts: &[&str], rank_source: String) -> Self {
        Self {
            own_host: hosts.get(rank).map(|&host| host.to_owned()),
            rank_on_host: Some(Share::WHOLE),
            ..Self::new(rank, hosts.len(), Some(rank_source))
        }
    }
}

impl GivenRank {
    fn find(config: &LaunchConfig) -> Result<Option<Self>, Failure> {
        match (config.node_rank, config.trainer_id) {
            (Some(node), Some(trainer)) if node != trainer => Err(Failure::usage(format_args!(
                "{NODE_RANK} is {node} and {TRAINER_ID} {trainer}, but node r runs trainer r; give only one"
            ))),
            (Some(rank), _) => Ok(Some(Self { setting: NODE_RANK, rank })),
            (None, Some(rank)) => Ok(Some(Self { setting: TRAINER_ID, rank })),
            (None, None) => Ok(None),
        }
    }
}
