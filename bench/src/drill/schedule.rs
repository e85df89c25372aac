//! Turns a seed into an endless list of faults. No I/O, no clock.

use std::str::FromStr;
use std::time::Duration;

use outrigger_cluster::Process;
use outrigger_cluster::events::FlipRequest;
use serde::{Serialize, Serializer};

use crate::hash::hash;
use crate::proxy::{Direction, NetworkFault};

/// How long after a fault the next of its burst may come: about as long as a recovery takes.
const BURST_GAP_MICROS: u64 = 200_000;
/// A flip or a cut hits one of the next this many bytes.
const MAX_FAULT_OFFSET: u64 = 128 << 10;
const LONGEST_DELAY_MILLIS: u64 = 20;
/// A resized job has at most this many pservers more than at its start.
const MAX_EXTRA_PSERVERS: usize = 3;

/// A kind of fault.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum FaultKind {
    /// SIGKILL to any process or set of them, and a restart at once.
    Kill,
    /// SIGKILL to one pserver alone, and a restart at once.
    KillPserver,
    /// SIGSTOP to a process, and later SIGCONT.
    Stop,
    /// One inverted bit, at the plan's [`FlipSite`].
    Flip,
    /// [`NetworkFault::Cut`].
    Cut,
    /// [`NetworkFault::Delay`].
    Delay,
    /// [`NetworkFault::Swallow`].
    Swallow,
    /// SIGKILL to one pserver, which is restarted with an empty folder.
    LoseDisk,
    /// One file in the folder of any process is changed, cut short or deleted.
    DamageFile,
    /// SIGKILL to the whole job, which is restarted with other numbers of pservers and workers.
    Resize,
}

impl FaultKind {
    /// Every kind.
    pub const ALL: [Self; 10] = [
        Self::Kill,
        Self::KillPserver,
        Self::Stop,
        Self::Flip,
        Self::Cut,
        Self::Delay,
        Self::Swallow,
        Self::LoseDisk,
        Self::DamageFile,
        Self::Resize,
    ];

    /// Whether the fault can be applied only by a proxy, which carries only TCP.
    pub fn needs_proxy(self) -> bool {
        matches!(self, Self::Cut | Self::Delay | Self::Swallow)
    }

    /// The kind's name in options and reports.
    pub fn name(self) -> &'static str {
        match self {
            Self::Kill => "kill",
            Self::KillPserver => "kill_pserver",
            Self::Stop => "stop",
            Self::Flip => "flip",
            Self::Cut => "cut",
            Self::Delay => "delay",
            Self::Swallow => "swallow",
            Self::LoseDisk => "lose_disk",
            Self::DamageFile => "damage_file",
            Self::Resize => "resize",
        }
    }
}

impl FromStr for FaultKind {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let kind = Self::ALL.into_iter().find(|kind| kind.name() == text.replace('-', "_"));
        kind.ok_or_else(|| format!("choose among {}", Self::ALL.map(Self::name).join(", ")))
    }
}

impl Serialize for FaultKind {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.name())
    }
}

/// Where a bit is flipped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FlipSite {
    /// In a proxy between the trainers and a pserver. This suits TCP.
    Proxy,
    /// In the receiving process, before it checks the checksums. This suits shared memory and RDMA.
    Receiver,
}

/// Which faults to inject, and at what pace. They come in bursts, so that some strike a job that is
/// still recovering. Between bursts the job recovers, so that it advances on a machine of any speed.
#[derive(Clone, Debug)]
pub struct DrillPlan {
    /// Decides the faults, their order, their victims and the pauses.
    pub seed: u64,
    /// The kinds of fault, at least one. They come equally often.
    pub kinds: Vec<FaultKind>,
    /// Where the faults of kind [`FaultKind::Flip`] are applied.
    pub flip_site: FlipSite,
    /// The number of pservers at the start, at least one.
    pub pservers: usize,
    /// The number of ranks, at least one. At the start each has a worker of its own.
    pub trainers: usize,
    /// How long the faults go on.
    pub duration: Duration,
    /// The faults go on beyond `duration` until each kind has fired this often.
    pub min_faults: u64,
    /// The most faults in a burst, at least one.
    pub burst: u64,
    /// The mean pause from a recovery to the next burst. Each is within half of it.
    pub pause: Duration,
    /// The longest that a stop, a delay or a swallow lasts.
    pub outage: Duration,
    /// The faults are held back until every pserver's checkpoint is this large.
    pub min_checkpoint_bytes: Option<u64>,
}

impl DrillPlan {
    /// Whether there must be a proxy before each pserver.
    pub(super) fn needs_proxies(&self) -> bool {
        let flips_in_proxy =
            self.flip_site == FlipSite::Proxy && self.kinds.contains(&FaultKind::Flip);
        flips_in_proxy || self.kinds.iter().any(|kind| kind.needs_proxy())
    }
}

/// One fault, with its victims and its duration.
#[derive(Clone, Debug, PartialEq)]
pub enum Fault {
    Kill(Vec<Process>),
    Stop { process: Process, lasts: Duration },
    Flip { receiver: Process, request: FlipRequest },
    Network { shard: usize, fault: NetworkFault, lasts: Option<Duration> },
    LoseDisk { pserver: usize },
    DamageFile(FileDamage),
    Resize { pservers: usize, workers: usize },
}

impl Fault {
    /// Whether the fault destroys stored bytes.
    pub fn is_loss(&self) -> bool {
        matches!(self, Self::LoseDisk { .. } | Self::DamageFile(_))
    }
}

/// Damage to one of the files that the job has at that moment.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct FileDamage {
    /// A random number that picks the file.
    pub file: u64,
    /// A random number that picks the byte.
    pub place: u64,
    pub damage: Damage,
    /// Whether the process that has the file is killed too. A quick job would otherwise delete most
    /// damaged files without ever reading them.
    pub kills: bool,
}

/// What happens to a damaged file.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Damage {
    /// One byte is inverted.
    Invert,
    Truncate,
    Delete,
}

/// A fault, and the pause that comes before it.
#[derive(Clone, Debug, PartialEq)]
pub struct ScheduledFault {
    pub kind: FaultKind,
    pub fault: Fault,
    /// Whether this is the first fault of a burst. Its `pause` then counts from the job's recovery,
    /// and otherwise from the previous fault.
    pub opens_burst: bool,
    pub pause: Duration,
}

/// Generates a plan's faults, one after another.
pub struct FaultSchedule {
    plan: DrillPlan,
    /// The job's size after the faults so far.
    pservers: usize,
    workers: usize,
    /// How many random numbers have been drawn.
    draws: u64,
    /// The kinds that are yet to come in this round. Each round has every kind once.
    remaining_kinds: Vec<FaultKind>,
    /// The number of faults that the current burst has yet to generate.
    left_in_burst: u64,
}

impl FaultSchedule {
    pub fn new(plan: DrillPlan) -> Self {
        let (pservers, workers) = (plan.pservers, plan.trainers);
        Self { plan, pservers, workers, draws: 0, remaining_kinds: Vec::new(), left_in_burst: 0 }
    }

    pub fn plan(&self) -> &DrillPlan {
        &self.plan
    }

    pub fn next_fault(&mut self) -> ScheduledFault {
        let opens_burst = self.left_in_burst == 0;
        let pause = if opens_burst {
            self.left_in_burst = 1 + self.random_below(self.plan.burst);
            self.plan.pause / 2 + self.random_fraction_of(self.plan.pause)
        } else {
            Duration::from_micros(self.log_uniform_below(BURST_GAP_MICROS))
        };
        self.left_in_burst -= 1;
        if self.remaining_kinds.is_empty() {
            self.remaining_kinds.clone_from(&self.plan.kinds);
        }
        let index = self.random_below(self.remaining_kinds.len() as u64);
        let kind = self.remaining_kinds.swap_remove(index as usize);
        ScheduledFault { kind, fault: self.fault(kind), opens_burst, pause }
    }

    /// Draws the victims and the parameters of a fault of this kind.
    fn fault(&mut self, kind: FaultKind) -> Fault {
        let shard = self.random_below(self.pservers as u64) as usize;
        let direction = [Direction::ToServer, Direction::ToClient][self.random_below(2) as usize];
        let (after, lasts) =
            (self.log_uniform_below(MAX_FAULT_OFFSET), self.random_fraction_of(self.plan.outage));
        let once = |fault| Fault::Network { shard, fault, lasts: None };
        let lasting = |fault| Fault::Network { shard, fault, lasts: Some(lasts) };
        match kind {
            FaultKind::Kill => Fault::Kill(self.victims()),
            FaultKind::KillPserver => Fault::Kill(vec![Process::Pserver(shard)]),
            FaultKind::Stop => Fault::Stop { process: self.victim(), lasts },
            FaultKind::Flip => {
                let bit = self.random_below(8) as u8;
                if self.plan.flip_site == FlipSite::Proxy {
                    return once(NetworkFault::Flip { direction, after, bit });
                }
                let receiver = match direction {
                    Direction::ToServer => Process::Pserver(shard),
                    Direction::ToClient => {
                        Process::Trainer(self.random_below(self.workers as u64) as usize)
                    }
                };
                Fault::Flip { receiver, request: FlipRequest { after, bit } }
            }
            FaultKind::Cut => once(NetworkFault::Cut { direction, after }),
            FaultKind::Delay => lasting(NetworkFault::Delay(Duration::from_millis(
                1 + self.random_below(LONGEST_DELAY_MILLIS),
            ))),
            FaultKind::Swallow => lasting(NetworkFault::Swallow),
            FaultKind::LoseDisk => Fault::LoseDisk { pserver: shard },
            FaultKind::DamageFile => Fault::DamageFile(self.file_damage()),
            FaultKind::Resize => self.resize(),
        }
    }

    /// Draws another number of pservers, and any number of workers.
    fn resize(&mut self) -> Fault {
        let fewest = if self.plan.kinds.contains(&FaultKind::LoseDisk) { 2 } else { 1 };
        let mut counts = Vec::from_iter(fewest..=self.plan.pservers + MAX_EXTRA_PSERVERS);
        counts.retain(|&count| count != self.pservers);
        self.pservers = counts[self.random_below(counts.len() as u64) as usize];
        self.workers = 1 + self.random_below(self.plan.trainers as u64) as usize;
        Fault::Resize { pservers: self.pservers, workers: self.workers }
    }

    fn file_damage(&mut self) -> FileDamage {
        // With no second copy to compare, the drill could not tell whether a deleted file is needed.
        let damages: &[Damage] = match self.pservers {
            1 => &[Damage::Invert, Damage::Truncate],
            _ => &[Damage::Invert, Damage::Truncate, Damage::Delete],
        };
        FileDamage {
            file: self.random_below(u64::MAX),
            place: self.random_below(u64::MAX),
            damage: damages[self.random_below(damages.len() as u64) as usize],
            kills: self.random_below(2) == 0,
        }
    }

    fn all_processes(&self) -> Vec<Process> {
        let pservers = (0..self.pservers).map(Process::Pserver);
        pservers.chain((0..self.workers).map(Process::Trainer)).collect()
    }

    fn victim(&mut self) -> Process {
        let all_processes = self.all_processes();
        all_processes[self.random_below(all_processes.len() as u64) as usize]
    }

    /// Draws the victims of a kill: one process half of the time, the whole job one time in eight,
    /// and otherwise a random set.
    fn victims(&mut self) -> Vec<Process> {
        let (first, mut victims) = (self.victim(), self.all_processes());
        match self.random_below(8) {
            0 => {}
            1..4 => victims.retain(|&process| process == first || self.random_below(2) == 0),
            _ => victims = vec![first],
        }
        victims
    }

    /// A random number below `bound`.
    fn random_below(&mut self, bound: u64) -> u64 {
        self.draws += 1;
        hash([self.plan.seed, self.draws]) % bound
    }

    /// A random duration, from a thousandth of `whole` to all of it.
    fn random_fraction_of(&mut self, whole: Duration) -> Duration {
        whole / 1000 * (1 + self.random_below(1000) as u32)
    }

    /// A random number below `bound`. Each order of magnitude is equally likely,
    /// so that a header is hit as well as a long body.
    fn log_uniform_below(&mut self, bound: u64) -> u64 {
        let halvings = self.random_below(bound.ilog2().into());
        self.random_below(bound >> halvings)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn faults(seed: u64, count: usize) -> Vec<ScheduledFault> {
        let second = Duration::from_secs(1);
        let mut schedule = FaultSchedule::new(DrillPlan {
            seed,
            kinds: FaultKind::ALL.into(),
            flip_site: FlipSite::Proxy,
            pservers: 2,
            trainers: 2,
            duration: second,
            min_faults: 1,
            burst: 3,
            pause: second,
            outage: second,
            min_checkpoint_bytes: None,
        });
        (0..count).map(|_| schedule.next_fault()).collect()
    }

    #[test]
    fn the_seed_decides_the_faults() {
        assert_eq!(faults(7, 50), faults(7, 50));
        assert_ne!(faults(7, 50), faults(8, 50));
    }

    #[test]
    fn each_round_has_every_kind_and_kills_reach_every_set_of_processes() {
        let (faults, mut sets) = (faults(1, 10 * 4000), Vec::new());
        for round in faults.chunks(10) {
            assert!(
                FaultKind::ALL
                    .iter()
                    .all(|&kind| round.iter().any(|scheduled| scheduled.kind == kind))
            );
        }
        let mut size = (2, 2);
        for scheduled in &faults {
            if let Fault::Resize { pservers, workers } = scheduled.fault {
                assert!(pservers != size.0 && (2..=5).contains(&pservers) && workers <= 2);
                size = (pservers, workers);
            }
            if scheduled.kind == FaultKind::Kill
                && size == (2, 2)
                && !sets.contains(&&scheduled.fault)
            {
                sets.push(&scheduled.fault);
            }
        }
        assert_eq!(sets.len(), 15);
        assert_eq!(faults.chunk_by(|_, next| !next.opens_burst).map(<[_]>::len).max(), Some(3));
    }
}
