//! Damages files and takes disks away, and checks that the copies and the parity are what they claim.
//!
//! A job must survive one loss at a time. So a further loss strikes only once the last has healed.

use std::sync::Arc;

use outrigger_disk::Files;

use super::machine;
use super::plan::Fault;
use super::world::{Role, World};
use crate::checkpoint::names;
use crate::store::Store;

impl World {
    pub fn damage_file(&mut self, machine: usize) -> bool {
        let names = self.machines[machine].disk.lock().names();
        let Some(index) = self.rng.pick(&Vec::from_iter(0..names.len())) else { return false };
        if !self.can_survive_a_loss() {
            return false;
        }
        self.log(format_args!("{} on machine {machine} is damaged", names[index]));
        self.note_damage(&names[index]);
        self.machines[machine].disk.lock().damage(&names[index], &mut self.rng);
        self.machines[machine].has_lost_files = true;
        // Only a load may find the damage before the file is obsolete.
        self.plan.kinds.extend([Fault::KilledShard, Fault::KilledTrainer]);
        if self.rng.one_in(4) {
            self.kill_one(|role| role == Role::Shard(machine));
        }
        true
    }

    pub fn lose_disk(&mut self, machine: usize) -> bool {
        if self.scenario.holder_of(machine).is_none() || !self.can_survive_a_loss() {
            return false;
        }
        self.note_lost_disk(machine);
        self.kill_one(|role| role == Role::Shard(machine));
        self.machines[machine].disk = Default::default();
        self.machines[machine].has_lost_files = true;
        self.plan.kinds.push(Fault::KilledShard);
        true
    }

    /// Whether nothing has been lost yet, or every shard's checkpoints are on two disks again.
    fn can_survive_a_loss(&self) -> bool {
        let is_healed = |shard: usize| {
            let (own, Some(copy)) = (&self.machines[shard], self.second_copy(shard)) else {
                return false;
            };
            let versions = versions_in(&*copy);
            !own.disk.lock().has_damaged_file()
                && !versions.is_empty()
                && versions == versions_in(&*own.own_folder())
                && own.durable_checkpoints.iter().eq(&versions)
                && versions.iter().all(|&it| loads(own.own_folder(), it) && loads(copy.clone(), it))
        };
        !self.plan.has_damaged() || (0..self.machines.len()).all(is_healed)
    }

    fn second_copy(&self, shard: usize) -> Option<Arc<dyn Files>> {
        Some(self.machines[self.scenario.holder_of(shard)?].copy_of(shard))
    }

    /// Until something is lost, every checkpoint that a shard has listed must load from both copies.
    pub fn check_durable_checkpoints(&self) {
        if self.plan.has_damaged() {
            return;
        }
        for (shard, machine) in self.machines.iter().enumerate() {
            for &version in &machine.durable_checkpoints {
                assert!(loads(machine.own_folder(), version), "a listed checkpoint does not load");
                assert!(
                    self.second_copy(shard).is_none_or(|copy| loads(copy, version)),
                    "a listed checkpoint has no second copy"
                );
            }
        }
    }

    /// A shard's last checkpoint. After a loss, it may be only in the second copy.
    pub fn last_store(&self, shard: usize) -> Store {
        let copy = self.second_copy(shard).filter(|_| self.plan.has_damaged());
        let folders = [self.machines[shard].own_folder()].into_iter().chain(copy);
        let mut stores = folders.filter_map(|folder| machine::load(folder, u64::MAX));
        stores.find(|store| store.progress.is_last).expect("the last step is not on every disk")
    }
}

fn versions_in(folder: &dyn Files) -> Vec<u64> {
    folder.list().unwrap().files.keys().filter_map(|name| names::version_of(name)).collect()
}

fn loads(folder: Arc<dyn Files>, version: u64) -> bool {
    machine::load(folder, version).is_some_and(|store| store.version() == version)
}
