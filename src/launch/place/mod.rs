//! Which node of the job this is. A node is one `launch`, and a host may have several.

mod hostfile;

use std::collections::HashSet;
use std::fs;
use std::num::NonZeroUsize;

use super::Flags;
use super::network::Interfaces;
use crate::flags;
use crate::logging::Label;
use hostfile::Host;
use outrigger_cluster::Failure;
pub use outrigger_cluster::config::scheduler::Share;
use outrigger_cluster::config::scheduler::{self, Task};

pub struct Place {
    pub node: usize,
    pub nodes: usize,
    /// What said so, as in "by Slurm".
    pub source: String,
    /// Where pservers go if `--pservers` does not say, and what gave them. Empty if unknown.
    pub hosts: Vec<String>,
    pub hosts_source: String,
    /// This host's name among the job's, if known.
    pub own_host: Option<String>,
    /// This node among those on its host, if known.
    pub of_host: Option<Share>,
    /// The node of each trainer in turn, if not simply the next.
    pub slots: Option<Vec<usize>>,
    /// Whether a scheduler joins the nodes' output.
    pub shares_stdout: bool,
}

/// A rank that the user gave.
#[derive(Clone, Copy)]
struct Rank {
    flag: &'static str,
    value: usize,
}

impl Place {
    pub fn find(flags: &Flags) -> Result<Self, Failure> {
        let rank = Rank::given(flags)?;
        let listed = flags.hostfile.as_deref().map(hostfile::read).transpose()?;
        let mut place = match (scheduler::task()?, &listed) {
            (Some(task), _) => Self::of_task(task, rank)?,
            (None, Some(hosts)) => Self::in_hostfile(hosts, rank, flags)?,
            (None, None) => Self::among_pservers(rank, flags)?,
        };
        if let Some((path, hosts)) = flags.hostfile.as_ref().zip(listed) {
            place.hosts = hosts.into_iter().map(|host| host.name).collect();
            place.hosts_source = path.display().to_string();
            place.own_host = place.own_host.filter(|own| place.hosts.contains(own));
        }
        if let Some(Rank { flag, value }) = rank.filter(|rank| rank.value >= place.nodes) {
            return Err(Failure::usage(format_args!(
                "{flag} is {value}, but the job has {} node(s); number them from 0",
                place.nodes
            )));
        }
        Ok(place)
    }

    /// Whether all of the job's nodes are known to be on this host.
    pub fn is_on_one_host(&self) -> bool {
        self.of_host.is_some_and(|share| share.count == self.nodes)
    }

    pub fn label(&self) -> Label {
        let process =
            if self.nodes == 1 { "launch".into() } else { format!("launch {}", self.node) };
        Label { process, host: self.host() }
    }

    pub fn host(&self) -> String {
        self.own_host.clone().unwrap_or_else(|| {
            let name = fs::read_to_string("/proc/sys/kernel/hostname");
            name.map_or_else(|_| "this host".into(), |name| name.trim().to_owned())
        })
    }

    fn new(node: usize, nodes: usize, source: &str) -> Self {
        Self {
            node,
            nodes,
            source: source.to_owned(),
            hosts: Vec::new(),
            hosts_source: String::new(),
            own_host: None,
            of_host: (nodes == 1).then_some(Share::WHOLE),
            slots: None,
            shares_stdout: false,
        }
    }

    fn of_task(task: Task, rank: Option<Rank>) -> Result<Self, Failure> {
        let Task { scheduler, of_job: Share { index, count }, of_host, hosts, own_host } = task;
        if let Some(Rank { flag, value }) = rank.filter(|rank| rank.value != index) {
            return Err(Failure::usage(format_args!(
                "{flag} is {value}, but {scheduler} gives this task rank {index}; leave out the flag, \
                 and any PADDLE_TRAINER_ID"
            )));
        }
        let place = Self::new(index, count, scheduler);
        Ok(Self {
            own_host: own_host.map(|index| hosts[index].clone()),
            of_host: of_host.or(place.of_host),
            hosts,
            hosts_source: "Slurm's node list".into(),
            shares_stdout: true,
            ..place
        })
    }

    fn in_hostfile(hosts: &[Host], rank: Option<Rank>, flags: &Flags) -> Result<Self, Failure> {
        let names: Vec<_> = hosts.iter().map(|host| host.name.as_str()).collect();
        let place = match rank {
            Some(Rank { flag, value }) => Self::on_host(value, &names, flag),
            None => Self::by_address(&names, "--hostfile", flags)?,
        };
        // Each host's first slot comes before any second one, so that node r runs trainer r.
        let slots_of = |(node, host): (usize, &Host)| (0..host.slots).map(move |slot| (slot, node));
        let mut slots: Vec<_> = hosts.iter().enumerate().flat_map(slots_of).collect();
        slots.sort_unstable();
        Ok(Self { slots: Some(slots.into_iter().map(|(_, node)| node).collect()), ..place })
    }

    /// As Paddle's scripts do it, with `--pservers` for the list of hosts.
    fn among_pservers(rank: Option<Rank>, flags: &Flags) -> Result<Self, Failure> {
        let pservers = flags.given.listed_pservers()?;
        let trainers = flags.trainers()?;
        let Some(Rank { flag, value }) = rank else {
            let mut seen = HashSet::new();
            let hosts = pservers.iter().map(|pserver| pserver.host());
            let hosts: Vec<_> = hosts.filter(|&host| seen.insert(host)).collect();
            let interfaces = Interfaces::find(&flags.given.listener)?;
            if hosts.iter().all(|host| interfaces.hold(host)) {
                return Self::alone();
            }
            return Self::by_address(&hosts, "--pservers", flags);
        };
        let nodes = match flags.node_rank {
            Some(_) => NonZeroUsize::new(pservers.len()).or(trainers),
            None => trainers.or(NonZeroUsize::new(pservers.len())),
        };
        Ok(Self::new(value, nodes.map_or(1, NonZeroUsize::get), flag))
    }

    fn alone() -> Result<Self, Failure> {
        match scheduler::allocation()?.len() {
            0 | 1 => Ok(Self::new(0, 1, "")),
            hosts => Err(Failure::usage(format_args!(
                "this Slurm job has {hosts} nodes, and launch would use only this one; start it with \
                 `srun outrigger launch …`, or with `srun --nodes=1 --ntasks=1` to mean that"
            ))),
        }
    }

    fn by_address(hosts: &[&str], list: &str, flags: &Flags) -> Result<Self, Failure> {
        let own = Interfaces::find(&flags.given.listener)?.own_among(hosts);
        let problem = match own[..] {
            [node] => return Ok(Self::on_host(node, hosts, &format!("its address in {list}"))),
            [] => format!("no host of {list} ({}) is this one; add it", flags::list(hosts)),
            _ => {
                let own: Vec<_> = own.iter().map(|&node| hosts[node]).collect();
                format!("{} of {list} are all this host; choose with --nics", flags::list(&own))
            }
        };
        Err(Failure::usage(format_args!("{problem}, or give --node_rank")))
    }

    fn on_host(node: usize, hosts: &[&str], source: &str) -> Self {
        Self {
            own_host: hosts.get(node).map(|&host| host.to_owned()),
            of_host: Some(Share::WHOLE),
            ..Self::new(node, hosts.len(), source)
        }
    }
}

impl Rank {
    fn given(flags: &Flags) -> Result<Option<Self>, Failure> {
        match (flags.node_rank, flags.given.value::<u32>("trainer_id").map(|id| id as usize)) {
            (Some(node), Some(trainer)) if node != trainer => Err(Failure::usage(format_args!(
                "--node_rank is {node} and --trainer_id {trainer}, but node r runs trainer r; give only one"
            ))),
            (Some(value), _) => Ok(Some(Self { flag: "--node_rank", value })),
            (None, value) => Ok(value.map(|value| Self { flag: "--trainer_id", value })),
        }
    }
}
