//! Gives a job other shards and other machines, at any moment at which its checkpoints allow that.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::{Arc, Mutex};

use outrigger_disk::Files;

use super::disk::Disk;
use super::losses::loads;
use super::machine::Machine;
use super::plan::Fault;
use super::world::{Role, World};
use crate::checkpoint::search;
use crate::generation::Generation;
use crate::placement::Layout;
use crate::storage::{DiskTask, Findings, OtherFolders};
use crate::wire::stored_shard::Place;

/// What the simulator knows of a job's moves.
#[derive(Default)]
pub struct Moves {
    /// Whether the shards have changed, and no trainer has joined the new ones yet.
    pub is_unfinished: bool,
    /// The newest version that was whole when the shards last changed.
    pub version: Option<u64>,
    /// The newest generation that had been begun by then.
    earlier_generation: Option<Generation>,
    newest_generation: Generation,
    /// The machines that have left the job, and may return.
    pub idle_machines: Vec<Machine>,
    pub shared_disks: SharedDisks,
}

/// Every disk of a job on shared storage, each with whether a pserver is using it.
#[derive(Clone, Default)]
pub struct SharedDisks(Arc<Mutex<Vec<(Disk, bool)>>>);

/// The disks that one pserver sees beside its own.
pub struct OtherDisks {
    pub all: SharedDisks,
    pub own: Disk,
}

impl OtherFolders for OtherDisks {
    fn list(&self) -> Vec<Arc<dyn Files>> {
        let all = self.all.0.lock().unwrap();
        let others = all.iter().filter(|(disk, _)| disk.path() != self.own.path());
        others.map(|(disk, _)| Arc::new(disk.clone()) as Arc<dyn Files>).collect()
    }

    fn is_in_use(&self, folder: &Path) -> bool {
        self.all.0.lock().unwrap().iter().any(|(disk, is_used)| *is_used && disk.path() == folder)
    }

    fn lock_and_remove(&self, folder: &Path, delete_files: &dyn Fn() -> bool) {
        if !self.is_in_use(folder) {
            delete_files();
        }
    }
}

/// The newest version that loads for every shard, of each generation that has one on these disks.
fn whole_generations(disks: impl Iterator<Item = Disk>) -> BTreeMap<Generation, u64> {
    let mut shards = BTreeMap::<_, BTreeSet<_>>::new();
    for disk in disks {
        for folder in search::in_shard_folder(Arc::new(disk.copy())).unwrap() {
            let mut findings = Findings::default();
            findings.add(folder.clone(), Place::Own).unwrap();
            let Some(found) = findings.checkpoints.pop() else { continue };
            let position = found.identity.position;
            for version in found.versions.into_iter().filter(|&it| loads(folder.files.clone(), it))
            {
                let key = (folder.generation, version, position.layout().shards());
                shards.entry(key).or_default().insert(position.index);
            }
        }
    }
    shards.retain(|&(_, _, count), shards| shards.len() == count);
    shards.into_keys().map(|(generation, version, _)| (generation, version)).collect()
}

impl World {
    /// Stops the trainers, and starts them again with other shards. The pservers either all restart on
    /// any machines, or keep running where they can.
    pub fn change_shards(&mut self) -> bool {
        if !self.done.is_empty()
            || self.records.iter().any(Option::is_some)
            || !self.plan.doubled_workers.is_empty()
        {
            return false;
        }
        let dense = self.rng.pick(&[1, 1, 2, 2, 3, 4]).unwrap();
        let layout = Layout { dense, sparse: self.rng.pick(&[0, 0, 0, 1, 2]).unwrap() };
        let restarts_all = layout == self.scenario.layout || self.rng.one_in(2);
        let kept = if restarts_all { 0 } else { layout.shards() };
        while self.kill_one(|role| !matches!(role, Role::Shard(shard) if shard < kept)) {}
        self.plan.kinds.extend([Fault::KilledShard, Fault::KilledTrainer, Fault::OtherShards]);
        self.plan.mean_events_between = self.rng.pick(&[10, 40, 150]).unwrap();

        // The machines in their new order, as indices into the present ones and then the idle ones.
        let mut order = Vec::from_iter(0..self.machines.len());
        let mut spare = Vec::from_iter(order.len()..order.len() + self.moves.idle_machines.len());
        let mut chosen = Vec::from_iter(order.drain(..kept.min(order.len())).map(Some));
        while chosen.len() < layout.shards() {
            let pool = if order.is_empty() || self.rng.one_in(6) { &mut spare } else { &mut order };
            let index = if self.rng.one_in(3) { self.rng.below(pool.len().max(1)) } else { 0 };
            chosen.push((!pool.is_empty() && !self.rng.one_in(8)).then(|| pool.remove(index)));
        }
        // The kills have happened, so the fault counts even if the job must keep its shards.
        if self.can_do_without(&order) {
            self.move_to(layout, &chosen);
            if self.rng.one_in(3) && self.damage_newest_checkpoint() {
                self.plan.fired.push(Fault::DamagedFile);
            }
        }
        true
    }

    /// Whether the job survives the loss of these machines. Notes the version that it must not fall behind.
    fn can_do_without(&mut self, leaving: &[usize]) -> bool {
        let is_kept = |index: &usize| self.scenario.shares_storage || !leaving.contains(index);
        let before = whole_generations(self.visible_disks(|_| true));
        let after = whole_generations(self.visible_disks(|index| is_kept(&index)));
        let version = after.values().max().copied();
        if before.keys().eq(after.keys()) && version.is_some() {
            self.moves.version = version;
        } else if !self.complete_versions().is_empty() && !self.plan.has_fired(Fault::DamagedObject)
        {
            self.moves.version = None;
            self.plan.fired.push(Fault::LostSeveralDisks);
        } else {
            // A job that is still being created has no whole version.
            return leaving.is_empty()
                && !self.plan.has_damaged()
                && self.moves.idle_machines.is_empty();
        }
        true
    }

    fn visible_disks(&self, is_kept: impl Fn(usize) -> bool) -> impl Iterator<Item = Disk> {
        let kept = self.machines.iter().enumerate().filter(move |&(index, _)| is_kept(index));
        let idle = self.moves.idle_machines.iter().filter(|_| self.scenario.shares_storage);
        kept.map(|(_, machine)| machine).chain(idle).map(|machine| machine.disk.clone())
    }

    fn move_to(&mut self, layout: Layout, chosen: &[Option<usize>]) {
        self.log(format_args!("the job gets {layout}, on the machines {chosen:?}"));
        self.note_change_of_shards();
        let running = Vec::from_iter(self.pservers().map(|pserver| pserver.index));
        let all = self.machines.drain(..).chain(self.moves.idle_machines.drain(..));
        let mut all = Vec::from_iter(all.map(Some));
        for (shard, index) in chosen.iter().enumerate() {
            let mut machine = match *index {
                Some(index) => all[index].take().unwrap(),
                None => {
                    all.push(None);
                    Machine::new(all.len() - 1)
                }
            };
            if !running.contains(&shard) {
                machine.forget_records();
            }
            self.machines.push(machine);
        }
        self.moves.idle_machines.extend(all.into_iter().flatten());
        self.scenario.layout = layout;
        self.moves.is_unfinished = true;
        self.moves.earlier_generation = Some(self.moves.newest_generation);
        self.starts
            .retain(|&(_, role)| !matches!(role, Role::Shard(shard) if shard >= layout.shards()));
        (0..layout.shards()).for_each(|shard| self.restart_later(Role::Shard(shard)));
    }

    /// Checks the move that a pserver is about to make, if any, and notices when a move is over.
    pub fn follow_moves(&mut self) {
        if self.scenario.shares_storage {
            let is_used = |index| self.pservers().any(|pserver| pserver.index == index);
            let machines = self.machines.iter().chain(&self.moves.idle_machines).enumerate();
            let disks = machines.map(|(index, it)| (it.disk.clone(), is_used(index))).collect();
            *self.moves.shared_disks.0.lock().unwrap() = disks;
        }
        let mut newest = self.moves.newest_generation;
        for task in self.pservers().filter_map(|pserver| pserver.driver.disk_tasks.front()) {
            let DiskTask::Reshard(task) = task else { continue };
            assert!(
                self.moves.earlier_generation.is_some(),
                "a job moves although its shards are the same"
            );
            // A move from before the last change may lack a checkpoint that was finished after its survey.
            let is_earlier_move = Some(task.generation) <= self.moves.earlier_generation;
            assert!(
                Some(task.version) >= self.moves.version
                    || is_earlier_move
                    || self.plan.has_damaged(),
                "a move loses steps"
            );
            newest = newest.max(task.generation);
        }
        self.moves.newest_generation = newest;
        if self.moves.is_unfinished
            && self.trainers().any(|it| it.driver.session.member_step().is_some())
        {
            self.moves.is_unfinished = false;
        }
    }

    /// The generation in which the job trains.
    pub fn generation(&self) -> Generation {
        self.machines[0].generation
    }

    /// Whether a change of machines may have taken second copies away, and no move has made new ones.
    pub fn may_lack_copies_after_move(&self) -> bool {
        self.moves.is_unfinished || Some(self.generation()) <= self.moves.earlier_generation
    }

    /// Whether a job in the middle of a move survives this change to one of its disks.
    pub fn survives_in_move(&self, machine: usize, changed: Disk) -> bool {
        let before = whole_generations(self.visible_disks(|_| true));
        let after = whole_generations(self.visible_disks(|it| it != machine).chain([changed]));
        !self.plan.has_damaged() && !after.is_empty() && before.keys().eq(after.keys())
    }
}
