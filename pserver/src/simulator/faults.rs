//! Injects the planned faults into a running simulation.

use std::mem;

use super::memory::MemoryPressure;
use super::network::Pid;
use super::plan::Fault;
use super::world::{LONGEST_RUN, Program, Role, SILENCE_TIMEOUT, World};

impl World {
    pub fn maybe_inject_fault(&mut self) {
        if !self.plan.kill_after_rollback.is_empty() && self.has_finished_shard_rolled_back() {
            for pid in mem::take(&mut self.plan.kill_after_rollback) {
                if self.processes.contains_key(&pid) {
                    self.kill(pid);
                }
            }
        }
        let has_begun =
            self.machines.iter().any(|machine| machine.furthest_version >= self.plan.from_version);
        if self.is_awaiting_healing()
            || self.plan.faults_left == 0
            || !has_begun
            || !self.rng.one_in(self.plan.mean_events_between)
        {
            return;
        }
        let fault = self.rng.pick(&self.plan.kinds).unwrap();
        if self.inject(fault) {
            self.log(format_args!("that was {fault:?}"));
            self.plan.faults_left -= 1;
            self.last_fault = self.now;
            self.plan.fired.push(fault);
        }
    }

    /// Injects a fault, and says whether it found a target.
    fn inject(&mut self, fault: Fault) -> bool {
        let machine = self.rng.below(self.machines.len());
        match fault {
            Fault::KilledShard => self.kill_one(|role| role == Role::Shard(machine)),
            Fault::KilledTrainer => self.kill_one(|role| matches!(role, Role::Worker(_))),
            Fault::KilledSeveral => self.kill_several(),
            Fault::PowerLoss => {
                self.kill_one(|role| role == Role::Shard(machine));
                self.machines[machine].disk.lock().lose_power(&mut self.rng);
                self.check_durable_checkpoints();
                true
            }
            Fault::Cut => self.network.lock().cut(2 * SILENCE_TIMEOUT),
            Fault::Delay => self.network.lock().delay(self.rng.delay(2 * SILENCE_TIMEOUT)),
            Fault::FlippedBit => self.network.lock().flip_a_bit(),
            Fault::Freeze => {
                let Some(pid) = self.pick_process(|_| true) else { return false };
                self.freeze(pid);
                true
            }
            Fault::FullDisk => {
                self.machines[machine].disk.lock().changes_until_full = Some(self.rng.below(20));
                true
            }
            // Only one disk hangs in a run, since waiting out the timeout takes many events.
            Fault::HungDisk => !self.plan.has_fired(fault) && self.hang_disk(machine),
            Fault::MemoryShortage => {
                let pressure =
                    self.rng.pick(&[MemoryPressure::Tight, MemoryPressure::Full]).unwrap();
                let until = self.now + self.rng.duration_below(SILENCE_TIMEOUT);
                self.machines[machine].memory_shortage = Some((pressure, until));
                true
            }
            Fault::DamagedFile => self.damage_file(machine),
            Fault::LostDisk => self.lose_disk(machine),
            Fault::OtherWorkers => self.change_workers(),
            Fault::OtherShards => self.change_shards(),
            Fault::SecondProcess => self.start_second_trainer(),
            Fault::StoreOutage => self.begin_store_outage(),
            Fault::LostSeveralDisks => self.lose_several_disks(),
            Fault::DamagedObject => self.damage_object(),
        }
    }

    pub fn kill_one(&mut self, is_wanted: impl Fn(Role) -> bool) -> bool {
        let Some(pid) = self.pick_process(is_wanted) else { return false };
        self.kill(pid);
        true
    }

    fn kill_several(&mut self) -> bool {
        let kills_all = self.rng.one_in(3);
        let mut victims: Vec<_> = self.processes.keys().copied().collect();
        victims.retain(|_| kills_all || self.rng.one_in(2));
        for &pid in &victims {
            self.kill(pid);
        }
        !victims.is_empty()
    }

    fn hang_disk(&mut self, machine: usize) -> bool {
        let Some(pid) = self.pick_process(|role| role == Role::Shard(machine)) else {
            return false;
        };
        let Program::Pserver(pserver) = &mut self.processes.get_mut(&pid).unwrap().program else {
            unreachable!()
        };
        pserver.hang_disk(self.now)
    }

    /// Replaces all trainers by another number of them, while the pservers run on.
    fn change_workers(&mut self) -> bool {
        let workers = Self::choose_workers(self.scenario.workload.trainers, &mut self.rng);
        if workers == self.workers || !self.done.is_empty() || !self.plan.doubled_workers.is_empty()
        {
            return false;
        }
        while self.kill_one(|role| matches!(role, Role::Worker(_))) {}
        self.starts.retain(|(_, role)| matches!(role, Role::Shard(_)));
        self.workers = workers;
        (0..workers.get()).for_each(|worker| self.restart_later(Role::Worker(worker)));
        true
    }

    /// Starts a second process for a worker. The first one goes on running, freezes
    /// for a while, or stays frozen until some process has finished.
    fn start_second_trainer(&mut self) -> bool {
        let Some(pid) = self.pick_process(|role| matches!(role, Role::Worker(_))) else {
            return false;
        };
        let role @ Role::Worker(worker) = self.processes[&pid].role() else { unreachable!() };
        self.plan.doubled_workers.push(worker);
        match self.rng.below(3) {
            0 => self.freeze(pid),
            1 => {
                self.processes.get_mut(&pid).unwrap().frozen_until = self.now + LONGEST_RUN;
                self.plan.suspended_trainers.push(pid);
            }
            _ => {}
        }
        self.spawn(role);
        true
    }

    /// Wakes the replaced trainers at the worst moment: the job is over for one rank and not for
    /// the others, and a restarted shard has forgotten who replaced them.
    pub fn wake_suspended_trainers(&mut self) {
        if self.plan.suspended_trainers.is_empty() {
            return;
        }
        self.inject(Fault::KilledShard);
        if self.rng.one_in(2) {
            self.inject(Fault::Freeze);
        }
        for pid in mem::take(&mut self.plan.suspended_trainers) {
            if let Some(process) = self.processes.get_mut(&pid) {
                process.frozen_until = self.now;
                if self.rng.one_in(2) {
                    self.plan.kill_after_rollback.push(pid);
                }
            }
        }
    }

    fn pick_process(&mut self, is_wanted: impl Fn(Role) -> bool) -> Option<Pid> {
        let wanted = self.processes.iter().filter(|(_, process)| is_wanted(process.role()));
        self.rng.pick(&wanted.map(|(&pid, _)| pid).collect::<Vec<_>>())
    }

    fn freeze(&mut self, pid: Pid) {
        let duration = self.rng.duration_below(3 * SILENCE_TIMEOUT);
        self.log(format_args!("process {pid} is frozen for {duration:?}"));
        self.processes.get_mut(&pid).unwrap().frozen_until = self.now + duration;
    }

    fn kill(&mut self, pid: Pid) {
        self.note_kill(pid);
        let process = self.processes.remove(&pid).unwrap();
        let role = process.role();
        self.log(format_args!("{role:?}, process {pid}, is killed"));
        if let Program::Pserver(pserver) = process.program {
            let machine = &mut self.machines[pserver.index];
            pserver.kill(self.now, machine, &mut self.rng);
        }
        self.restart_later(role);
    }
}
