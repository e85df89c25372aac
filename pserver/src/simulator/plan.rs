//! The kinds of fault, and the choice of faults for one run.

use super::losses::Healing;
use super::network::Pid;
use super::rng::SeededRng;
use super::scenario::Scenario;

/// Something that the simulator makes go wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    KilledShard,
    KilledTrainer,
    /// Any set of processes is killed at once, up to the whole job.
    KilledSeveral,
    /// A shard is killed, and its disk loses some of what was not synced.
    PowerLoss,
    /// A connection breaks.
    Cut,
    /// Bytes on a connection arrive late.
    Delay,
    FlippedBit,
    /// A process stops for some seconds.
    Freeze,
    FullDisk,
    /// A disk task never finishes, until its process is restarted.
    HungDisk,
    /// A pserver is near its memory limit, or at the limit, for some seconds.
    MemoryShortage,
    /// Any file on any disk has a bit flipped, is cut short, or is deleted.
    DamagedFile,
    /// A shard is killed, and comes back with an empty disk.
    LostDisk,
    /// All trainers are killed, and another number of them takes the ranks over.
    OtherWorkers,
    /// All trainers are killed, and return with other shards on other machines.
    OtherShards,
    /// A second trainer starts with the ranks of one that is still alive.
    SecondProcess,
    /// The object store takes no uploads for some seconds.
    StoreOutage,
    /// A job with an object store loses any set of its disks at once, up to all of them.
    LostSeveralDisks,
    /// As `LostSeveralDisks`, and one object has a bit flipped or is deleted.
    DamagedObject,
}

/// Which faults a run may have and how often, and a record of those that have fired.
#[derive(Default)]
pub struct FaultPlan {
    /// A few kinds, chosen at random. With all kinds in each run, mild faults would crowd out rare ones.
    pub kinds: Vec<Fault>,
    /// The number of faults that may still fire.
    pub faults_left: usize,
    /// No fault fires before a shard has reached this version.
    pub from_version: u64,
    pub mean_events_between: usize,
    pub fired: Vec<Fault>,
    /// The workers that have had two processes at once.
    pub doubled_workers: Vec<u32>,
    /// Replaced trainers that stay frozen until some process has finished.
    pub suspended_trainers: Vec<Pid>,
    /// Trainers that were woken from `suspended_trainers`, and are killed as soon as a finished
    /// shard has rolled back.
    pub kill_after_rollback: Vec<Pid>,
    /// No fault fires while this is set.
    pub healing: Option<Healing>,
}

impl Fault {
    pub const ALL: [Self; 19] = [
        Self::KilledShard,
        Self::KilledTrainer,
        Self::KilledSeveral,
        Self::PowerLoss,
        Self::Cut,
        Self::Delay,
        Self::FlippedBit,
        Self::Freeze,
        Self::FullDisk,
        Self::HungDisk,
        Self::MemoryShortage,
        Self::DamagedFile,
        Self::LostDisk,
        Self::OtherWorkers,
        Self::OtherShards,
        Self::SecondProcess,
        Self::StoreOutage,
        Self::LostSeveralDisks,
        Self::DamagedObject,
    ];

    const OF_STORE: [Self; 3] = [Self::StoreOutage, Self::LostSeveralDisks, Self::DamagedObject];
}

impl FaultPlan {
    pub fn random(rng: &mut SeededRng, scenario: Scenario) -> Self {
        let mut possible = Vec::from(Fault::ALL);
        possible.retain(|it| scenario.longest_upload.is_some() || !Fault::OF_STORE.contains(it));
        let mut kinds: Vec<_> =
            (0..rng.within(1..=4)).filter_map(|_| rng.pick(&possible)).collect();
        if rng.one_in(2) {
            kinds.push(Fault::KilledShard);
        }
        if rng.one_in(4) {
            kinds.extend([Fault::DamagedFile, Fault::LostDisk]);
        }
        if rng.one_in(6) {
            kinds.push(Fault::OtherShards);
        }
        if scenario.longest_upload.is_some() {
            kinds.extend(rng.pick(&Fault::OF_STORE));
        }
        let steps = scenario.workload.steps as usize;
        let starts = [0, rng.below(steps), rng.below(steps), rng.within(steps - 2..=steps + 1)];
        Self {
            kinds,
            faults_left: rng.within(1..=10),
            from_version: rng.pick(&starts).unwrap() as u64,
            mean_events_between: rng.pick(&[5, 20, 60, 150]).unwrap(),
            ..Self::default()
        }
    }

    pub fn has_fired(&self, fault: Fault) -> bool {
        self.fired.contains(&fault)
    }

    /// Whether some file has been damaged or lost.
    pub fn has_damaged(&self) -> bool {
        self.has_fired(Fault::DamagedFile) || self.has_fired(Fault::LostDisk) || self.needs_store()
    }

    /// Whether more has been lost at once than the second copies may cover.
    pub fn needs_store(&self) -> bool {
        self.has_fired(Fault::LostSeveralDisks) || self.has_fired(Fault::DamagedObject)
    }
}
