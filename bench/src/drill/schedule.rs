//! Turns a seed into an endless list of faults. No I/O, no clock.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use serde::{Serialize, Serializer};

use crate::hash::hash;
use crate::proxy::{Direction, NetworkFault};

/// How long after a fault the next of its burst may come: about as long as a recovery takes.
const BURST_GAP_MICROS: u64 = 200_000;
/// How far ahead a flip or a cut may lie.
const FARTHEST_BYTE: u64 = 128 << 10;
const LONGEST_DELAY_MILLIS: u64 = 20;

/// A kind of fault.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    /// SIGKILL to any process or set of them, and a restart at once.
    Kill,
    /// The same to one pserver alone.
    KillPserver,
    /// SIGSTOP to a process, and later SIGCONT.
    Stop,
    /// [`NetworkFault::Flip`].
    Flip,
    /// [`NetworkFault::Cut`].
    Cut,
    /// [`NetworkFault::Delay`].
    Delay,
    /// [`NetworkFault::Swallow`].
    Swallow,
}

impl Kind {
    /// Every kind.
    pub const ALL: [Self; 7] = [
        Self::Kill,
        Self::KillPserver,
        Self::Stop,
        Self::Flip,
        Self::Cut,
        Self::Delay,
        Self::Swallow,
    ];

    /// Whether it takes a proxy, and so TCP.
    pub fn needs_proxy(self) -> bool {
        !matches!(self, Self::Kill | Self::KillPserver | Self::Stop)
    }

    /// As flags and reports spell it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Kill => "kill",
            Self::KillPserver => "kill_pserver",
            Self::Stop => "stop",
            Self::Flip => "flip",
            Self::Cut => "cut",
            Self::Delay => "delay",
            Self::Swallow => "swallow",
        }
    }
}

impl FromStr for Kind {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let kind = Self::ALL.into_iter().find(|kind| kind.name() == text.replace('-', "_"));
        kind.ok_or_else(|| format!("choose among {}", Self::ALL.map(Self::name).join(", ")))
    }
}

impl Serialize for Kind {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.name())
    }
}

/// One of a job's processes, through all its restarts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Process {
    /// The pserver that holds the shard of this number.
    Pserver(usize),
    /// The trainer of this rank.
    Trainer(usize),
}

impl fmt::Display for Process {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Pserver(index) => write!(f, "pserver {index}"),
            Self::Trainer(rank) => write!(f, "trainer {rank}"),
        }
    }
}

/// Which faults to deal, and at what pace. They come in bursts, so that some strike a job that is
/// still recovering; between bursts it recovers, so that it advances on a machine of any speed.
#[derive(Clone, Debug)]
pub struct Plan {
    /// Decides the faults, their order, their victims and the pauses.
    pub seed: u64,
    /// At least one. They come equally often.
    pub kinds: Vec<Kind>,
    /// At least one.
    pub pservers: usize,
    /// At least one.
    pub trainers: usize,
    /// How long to go on.
    pub duration: Duration,
    /// Go on beyond that until each kind has fired this often.
    pub min_faults: u64,
    /// The most faults in a burst, at least one.
    pub burst: u64,
    /// The mean pause from a recovery to the next burst. Each is within half of it.
    pub pause: Duration,
    /// The longest that a stop, a delay or a swallow lasts.
    pub outage: Duration,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Fault {
    Kill(Vec<Process>),
    Stop { process: Process, lasts: Duration },
    Network { shard: usize, harm: NetworkFault, lasts: Option<Duration> },
}

#[derive(Clone, Debug, PartialEq)]
pub struct Cue {
    pub kind: Kind,
    pub fault: Fault,
    /// If so, `pause` counts from the job's recovery, and otherwise from the fault before.
    pub opens_burst: bool,
    pub pause: Duration,
}

pub struct Schedule {
    plan: Plan,
    draws: u64,
    /// The kinds yet to come in this round.
    deck: Vec<Kind>,
    left_in_burst: u64,
}

impl Schedule {
    pub fn new(plan: Plan) -> Self {
        Self { plan, draws: 0, deck: Vec::new(), left_in_burst: 0 }
    }

    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    pub fn draw(&mut self) -> Cue {
        let opens_burst = self.left_in_burst == 0;
        let pause = if opens_burst {
            self.left_in_burst = 1 + self.below(self.plan.burst);
            self.plan.pause / 2 + self.part_of(self.plan.pause)
        } else {
            Duration::from_micros(self.any_scale(BURST_GAP_MICROS))
        };
        self.left_in_burst -= 1;
        if self.deck.is_empty() {
            self.deck.clone_from(&self.plan.kinds);
        }
        let card = self.below(self.deck.len() as u64);
        let kind = self.deck.swap_remove(card as usize);
        Cue { kind, fault: self.fault(kind), opens_burst, pause }
    }

    fn fault(&mut self, kind: Kind) -> Fault {
        let shard = self.below(self.plan.pservers as u64) as usize;
        let direction = [Direction::ToServer, Direction::ToClient][self.below(2) as usize];
        let (after, lasts) = (self.any_scale(FARTHEST_BYTE), self.part_of(self.plan.outage));
        let once = |harm| Fault::Network { shard, harm, lasts: None };
        let lasting = |harm| Fault::Network { shard, harm, lasts: Some(lasts) };
        match kind {
            Kind::Kill => Fault::Kill(self.victims()),
            Kind::KillPserver => Fault::Kill(vec![Process::Pserver(shard)]),
            Kind::Stop => Fault::Stop { process: self.victim(), lasts },
            Kind::Flip => once(NetworkFault::Flip { direction, after, bit: self.below(8) as u8 }),
            Kind::Cut => once(NetworkFault::Cut { direction, after }),
            Kind::Delay => lasting(NetworkFault::Delay(Duration::from_millis(
                1 + self.below(LONGEST_DELAY_MILLIS),
            ))),
            Kind::Swallow => lasting(NetworkFault::Swallow),
        }
    }

    fn everyone(&self) -> Vec<Process> {
        let pservers = (0..self.plan.pservers).map(Process::Pserver);
        pservers.chain((0..self.plan.trainers).map(Process::Trainer)).collect()
    }

    fn victim(&mut self) -> Process {
        let everyone = self.everyone();
        everyone[self.below(everyone.len() as u64) as usize]
    }

    /// Half the time one process, now and then the whole job, and otherwise any set.
    fn victims(&mut self) -> Vec<Process> {
        let (first, mut victims) = (self.victim(), self.everyone());
        match self.below(8) {
            0 => {}
            1..4 => victims.retain(|&process| process == first || self.below(2) == 0),
            _ => victims = vec![first],
        }
        victims
    }

    fn below(&mut self, bound: u64) -> u64 {
        self.draws += 1;
        hash([self.plan.seed, self.draws]) % bound
    }

    /// From a thousandth of `whole` to all of it.
    fn part_of(&mut self, whole: Duration) -> Duration {
        whole / 1000 * (1 + self.below(1000) as u32)
    }

    /// Each order of magnitude is as likely, so that a header is hit as well as a long body.
    fn any_scale(&mut self, bound: u64) -> u64 {
        let halvings = self.below(bound.ilog2().into());
        self.below(bound >> halvings)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cues(seed: u64, count: usize) -> Vec<Cue> {
        let second = Duration::from_secs(1);
        let mut schedule = Schedule::new(Plan {
            seed,
            kinds: Kind::ALL.into(),
            pservers: 2,
            trainers: 2,
            duration: second,
            min_faults: 1,
            burst: 3,
            pause: second,
            outage: second,
        });
        (0..count).map(|_| schedule.draw()).collect()
    }

    #[test]
    fn the_seed_decides_the_faults() {
        assert_eq!(cues(7, 50), cues(7, 50));
        assert_ne!(cues(7, 50), cues(8, 50));
    }

    #[test]
    fn each_round_has_every_kind_and_kills_reach_every_set_of_processes() {
        let (cues, mut sets) = (cues(1, 7 * 400), Vec::new());
        for round in cues.chunks(7) {
            assert!(Kind::ALL.iter().all(|&kind| round.iter().any(|cue| cue.kind == kind)));
        }
        for cue in cues.iter().filter(|cue| cue.kind == Kind::Kill) {
            if !sets.contains(&&cue.fault) {
                sets.push(&cue.fault);
            }
        }
        assert_eq!(sets.len(), 15);
        assert_eq!(cues.chunk_by(|_, next| !next.opens_burst).map(<[_]>::len).max(), Some(3));
    }
}
