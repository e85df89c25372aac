//! Damages files and takes disks away, and checks that the copies and the parity are what they claim.
//!
//! A job must survive one loss at a time. So a further loss strikes only once the last has healed.

use std::sync::Arc;
use std::time::{Duration, Instant};

use outrigger_disk::Files;

use super::disk::Disk;
use super::machine;
use super::plan::Fault;
use super::rng::SeededRng;
use super::trainer::StoredJob;
use super::world::{Role, World};
use crate::checkpoint::names;
use crate::store::Store;

/// How long the pservers may take to heal a loss by themselves.
const LONGEST_HEALING: Duration = Duration::from_secs(60);

/// A pause of the trainers after a loss. New checkpoints would hide that nothing was repaired.
#[derive(Clone, Copy)]
pub struct Healing {
    /// The shard whose checkpoints must be on two disks again.
    shard: usize,
    deadline: Instant,
}

impl World {
    pub fn damage_file(&mut self, machine: usize) -> bool {
        let names = self.machines[machine].disk.lock().names();
        self.damage_one_of(machine, &names)
    }

    /// Damages one of the files that the first machine has written last.
    pub fn damage_newest_checkpoint(&mut self) -> bool {
        let mut names = self.machines[0].disk.lock().names();
        let newest = names.iter().filter_map(|name| name.strip_suffix(".checkpoint"));
        let Some(newest) = newest.filter(|name| !name.contains("copy-of")).max().map(String::from)
        else {
            return false;
        };
        names.retain(|name| name.starts_with(&newest));
        self.damage_one_of(0, &names)
    }

    fn damage_one_of(&mut self, machine: usize, names: &[String]) -> bool {
        let Some(index) = self.rng.pick(&Vec::from_iter(0..names.len())) else { return false };
        let damage_seed = self.rng.next_u64();
        let damage =
            |disk: &Disk| disk.lock().damage(&names[index], &mut SeededRng::new(damage_seed));
        let survives = match self.moves.is_unfinished {
            true => {
                let copy = self.machines[machine].disk.copy();
                damage(&copy);
                self.survives_in_move(machine, copy)
            }
            false => self.can_survive_a_loss(),
        };
        if !survives {
            return false;
        }
        self.log(format_args!("{} on machine {machine} is damaged", names[index]));
        self.note_damage(&names[index]);
        damage(&self.machines[machine].disk);
        self.machines[machine].has_lost_files = true;
        // Only a load may find the damage before the file is obsolete.
        self.plan.kinds.extend([Fault::KilledShard, Fault::KilledTrainer]);
        if self.rng.one_in(4) {
            self.kill_one(|role| role == Role::Shard(machine));
        } else if self.scenario.storage_config.pause_between_scrubs < LONGEST_HEALING {
            let owner = names[index].split('/').next().and_then(names::copied_shard);
            self.maybe_await_healing(owner.map_or(machine, |owner| owner as usize));
        }
        true
    }

    pub fn lose_disk(&mut self, machine: usize) -> bool {
        let survives = || match self.moves.is_unfinished {
            true => self.survives_in_move(machine, Disk::new("empty".as_ref())),
            false => self.can_survive_a_loss(),
        };
        if self.scenario.holder_of(machine).is_none() || !survives() {
            return false;
        }
        self.note_lost_disk(machine);
        self.kill_one(|role| role == Role::Shard(machine));
        self.machines[machine].lose_disk();
        self.plan.kinds.push(Fault::KilledShard);
        let shards = self.machines.len();
        self.maybe_await_healing((machine + shards - 1) % shards);
        true
    }

    /// Sometimes freezes the trainers until a shard has healed, if no earlier fault can prevent that.
    fn maybe_await_healing(&mut self, shard: usize) {
        let had_copy = self.pservers().any(|it| it.index == shard && it.report.is_copy_complete);
        if had_copy && self.plan.fired.is_empty() && self.rng.one_in(2) {
            let deadline = self.now + LONGEST_HEALING;
            self.plan.healing = Some(Healing { shard, deadline });
            self.freeze_trainers(deadline);
        }
    }

    /// Whether the trainers still wait for a shard to heal. Panics if that takes too long.
    pub fn is_awaiting_healing(&mut self) -> bool {
        let Some(Healing { shard, deadline }) = self.plan.healing else { return false };
        // Loading the checkpoints after every event would be slow.
        if self.now < deadline && !self.rng.one_in(16) {
            return true;
        }
        if self.is_healed(shard) {
            self.note_healing();
        } else if self.done.is_empty() {
            assert!(self.now < deadline, "a loss has not healed");
            return true;
        }
        self.plan.healing = None;
        self.freeze_trainers(self.now);
        false
    }

    fn freeze_trainers(&mut self, until: Instant) {
        let trainers =
            self.processes.values_mut().filter(|it| matches!(it.role(), Role::Worker(_)));
        trainers.for_each(|trainer| trainer.frozen_until = until);
    }

    /// Whether nothing has been lost yet, or every shard has healed.
    fn can_survive_a_loss(&self) -> bool {
        let is_whole = |shard: usize| {
            let (machine, newest) =
                (&self.machines[shard], |files: Arc<dyn Files>| versions_in(&*files).pop());
            !machine.disk.lock().has_damaged_file()
                && self.is_healed(shard)
                && newest(machine.own_folder()) == self.second_copy(shard).and_then(newest)
        };
        let has_lost_nothing = !self.plan.has_damaged() && !self.may_lack_copies_after_move();
        has_lost_nothing || (0..self.machines.len()).all(is_whole)
    }

    /// Whether each of a shard's checkpoints loads from its own folder, and from its second copy.
    fn is_healed(&self, shard: usize) -> bool {
        let (own, Some(copy)) = (&self.machines[shard], self.second_copy(shard)) else {
            return false;
        };
        // The holder may have more: it deletes old checkpoints only when it gets a new one, and it
        // gets a new one before the owner names it.
        let versions = versions_in(&*own.own_folder());
        !versions.is_empty()
            && own.durable_checkpoints.iter().eq(&versions)
            && versions.iter().all(|&it| loads(own.own_folder(), it) && loads(copy.clone(), it))
    }

    /// Where shard 0's job is safely stored.
    pub fn stored_job(&self) -> StoredJob {
        if self.moves.is_unfinished && self.moves.version.is_none() {
            StoredJob::OnlyInCopy
        } else if self.moves.is_unfinished || !self.machines[0].durable_checkpoints.is_empty() {
            StoredJob::InOwnFolder
        } else if self.scenario.shares_storage
            || self.second_copy(0).is_some_and(|copy| !versions_in(&*copy).is_empty())
        {
            StoredJob::OnlyInCopy
        } else {
            StoredJob::Nowhere
        }
    }

    fn second_copy(&self, shard: usize) -> Option<Arc<dyn Files>> {
        Some(self.machines[self.scenario.holder_of(shard)?].copy_of(shard))
    }

    /// Until something is lost, every checkpoint that a shard has listed must load from both copies.
    pub fn check_durable_checkpoints(&self) {
        if self.plan.has_damaged() || self.moves.is_unfinished {
            return;
        }
        // A replaced trainer may make the shards fetch old versions from the store, and then exit.
        let may_lack_copies = (self.bucket.is_some() && self.plan.has_fired(Fault::SecondProcess))
            || self.may_lack_copies_after_move();
        for (shard, machine) in self.machines.iter().enumerate() {
            for &version in &machine.durable_checkpoints {
                assert!(loads(machine.own_folder(), version), "a listed checkpoint does not load");
                assert!(
                    may_lack_copies
                        || self.second_copy(shard).is_none_or(|copy| loads(copy, version)),
                    "a listed checkpoint has no second copy"
                );
            }
        }
    }

    /// A shard's last checkpoint. After a loss, it may be only in the second copy or the store.
    pub fn last_store(&self, shard: usize) -> Store {
        let copy = self.second_copy(shard).filter(|_| self.plan.has_damaged());
        let bucket = self.bucket.as_ref().filter(|_| self.plan.needs_store());
        let stored = bucket.map(|bucket| bucket.folder_of(self.generation(), shard));
        let folders = [self.machines[shard].own_folder()].into_iter().chain(copy).chain(stored);
        let mut stores = folders.filter_map(|folder| machine::load(folder, u64::MAX));
        stores.find(|store| store.progress.is_last).expect("the last step is not on every disk")
    }
}

fn versions_in(folder: &dyn Files) -> Vec<u64> {
    folder.list().unwrap().files.keys().filter_map(|name| names::version_of(name)).collect()
}

pub fn loads(folder: Arc<dyn Files>, version: u64) -> bool {
    machine::load(folder, version).is_some_and(|store| store.version() == version)
}
