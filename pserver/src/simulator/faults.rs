//! What goes wrong in a simulation.

use std::time::Duration;

use super::network::Pid;
use super::rng::SeededRng;
use super::world::{LONGEST_RUN, Program, Role, SILENCE, Setup, World};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    KilledShard,
    KilledTrainer,
    /// Any set of processes at once, up to the whole job.
    KilledSeveral,
    PowerLoss,
    Cut,
    Delay,
    FlippedBit,
    Freeze,
    FullDisk,
    DamagedCheckpoint,
    DamagedRowFile,
    SecondProcess,
}

#[derive(Default)]
pub struct Plan {
    /// A random few. With all kinds at once, the mild would drown the rare.
    kinds: Vec<Fault>,
    left: usize,
    /// No fault fires before a shard has reached this version.
    from_version: u64,
    mean_events_between: usize,
    pub fired: Vec<Fault>,
    pub doubled_ranks: Vec<u32>,
    /// Replaced processes that stay frozen until some trainer has exited.
    pub sleepers: Vec<Pid>,
    /// Woken sleepers that die as soon as they have taken a shard back.
    doomed: Vec<Pid>,
}

impl Fault {
    pub const ALL: [Self; 12] = [
        Self::KilledShard,
        Self::KilledTrainer,
        Self::KilledSeveral,
        Self::PowerLoss,
        Self::Cut,
        Self::Delay,
        Self::FlippedBit,
        Self::Freeze,
        Self::FullDisk,
        Self::DamagedCheckpoint,
        Self::DamagedRowFile,
        Self::SecondProcess,
    ];
}

impl Plan {
    pub fn new(rng: &mut SeededRng, setup: Setup) -> Self {
        let mut kinds: Vec<_> =
            (0..rng.within(1..=4)).filter_map(|_| rng.pick(&Fault::ALL)).collect();
        if rng.one_in(2) {
            kinds.push(Fault::KilledShard);
        }
        let steps = setup.workload.steps as usize;
        let starts = [0, rng.below(steps), rng.below(steps), rng.within(steps - 2..=steps + 1)];
        Self {
            kinds,
            left: rng.within(1..=10),
            from_version: rng.pick(&starts).unwrap() as u64,
            mean_events_between: rng.pick(&[5, 20, 60, 150]).unwrap(),
            ..Self::default()
        }
    }

    pub fn has_fired(&self, fault: Fault) -> bool {
        self.fired.contains(&fault)
    }

    pub fn has_damaged(&self) -> bool {
        self.has_fired(Fault::DamagedCheckpoint) || self.has_fired(Fault::DamagedRowFile)
    }
}

impl World {
    pub fn maybe_strike(&mut self) {
        if !self.plan.doomed.is_empty() && self.is_a_finished_shard_back() {
            let doomed = std::mem::take(&mut self.plan.doomed);
            for pid in doomed {
                if self.processes.contains_key(&pid) {
                    self.kill(pid);
                }
            }
        }
        let has_begun =
            self.machines.iter().any(|machine| machine.furthest >= self.plan.from_version);
        if self.plan.left == 0 || !has_begun || !self.rng.one_in(self.plan.mean_events_between) {
            return;
        }
        let fault = self.rng.pick(&self.plan.kinds).unwrap();
        if self.strike(fault).is_some() {
            self.log(format_args!("that was {fault:?}"));
            self.plan.left -= 1;
            self.last_fault = self.now;
            self.plan.fired.push(fault);
        }
    }

    /// `None` if there is nothing for it to hit.
    fn strike(&mut self, fault: Fault) -> Option<()> {
        let machine = self.rng.below(self.machines.len());
        match fault {
            Fault::KilledShard => {
                self.pick(|role| role == Role::Shard(machine)).map(|pid| self.kill(pid))
            }
            Fault::KilledTrainer => {
                self.pick(|role| matches!(role, Role::Rank(_))).map(|pid| self.kill(pid))
            }
            Fault::KilledSeveral => {
                let spares_some = !self.rng.one_in(3);
                let mut victims: Vec<_> = self.processes.keys().copied().collect();
                victims.retain(|_| !(spares_some && self.rng.one_in(2)));
                victims.into_iter().map(|pid| self.kill(pid)).last()
            }
            Fault::PowerLoss => {
                self.pick(|role| role == Role::Shard(machine))
                    .into_iter()
                    .for_each(|pid| self.kill(pid));
                self.lose_power(machine);
                Some(())
            }
            Fault::Cut => self.network.lock().cut(2 * SILENCE).then_some(()),
            Fault::Delay => self.network.lock().delay(self.rng.delay(2 * SILENCE)).then_some(()),
            Fault::FlippedBit => self.network.lock().flip_a_bit().then_some(()),
            Fault::Freeze => self.pick(|_| true).map(|pid| self.freeze(pid)),
            Fault::FullDisk => {
                self.machines[machine].disk.lock().room_left = Some(self.rng.below(20));
                Some(())
            }
            // One a run, and neither the first nor the last: nothing could replace those.
            Fault::DamagedCheckpoint | Fault::DamagedRowFile if self.plan.has_damaged() => None,
            // Only the newest, and found at once: every later checkpoint would build on it.
            Fault::DamagedRowFile => {
                self.newest_row_file(machine)?;
                self.pick(|role| role == Role::Shard(machine)).map(|pid| self.kill(pid))?;
                // The dying process may have finished another.
                if let Some(name) = self.newest_row_file(machine) {
                    self.machines[machine].disk.lock().damage(&name, &mut self.rng);
                }
                Some(())
            }
            Fault::DamagedCheckpoint => {
                let mut disk = self.machines[machine].disk.lock();
                let mut versions = disk.versions(".checkpoint");
                versions.retain(|version| (1..=self.setup.workload.steps).contains(version));
                // The newer ones are those that get loaded.
                let version = self.rng.pick(&versions[versions.len().saturating_sub(2)..])?;
                disk.damage(&format!("{version:012}.checkpoint"), &mut self.rng);
                self.plan.kinds.extend([Fault::KilledShard, Fault::KilledTrainer]);
                Some(())
            }
            Fault::SecondProcess => {
                let pid = self.pick(|role| matches!(role, Role::Rank(_)))?;
                let role @ Role::Rank(rank) = self.processes[&pid].role() else { unreachable!() };
                self.plan.doubled_ranks.push(rank);
                match self.rng.below(3) {
                    0 => self.freeze(pid),
                    1 => {
                        self.processes.get_mut(&pid).unwrap().frozen_until = self.now + LONGEST_RUN;
                        self.plan.sleepers.push(pid);
                    }
                    _ => {}
                }
                self.spawn(role);
                Some(())
            }
        }
    }

    /// The worst moment for a replaced process to return: the job is over for one rank and not for
    /// the others, and a restarted shard has forgotten who replaced it.
    pub fn wake_sleepers(&mut self) {
        if self.plan.sleepers.is_empty() {
            return;
        }
        self.strike(Fault::KilledShard);
        if self.rng.one_in(2) {
            self.strike(Fault::Freeze);
        }
        for pid in std::mem::take(&mut self.plan.sleepers) {
            if let Some(process) = self.processes.get_mut(&pid) {
                process.frozen_until = self.now;
                self.plan.doomed.extend(self.rng.one_in(2).then_some(pid));
            }
        }
    }

    fn pick(&mut self, is_wanted: impl Fn(Role) -> bool) -> Option<Pid> {
        let wanted = self.processes.iter().filter(|(_, process)| is_wanted(process.role()));
        self.rng.pick(&wanted.map(|(&pid, _)| pid).collect::<Vec<_>>())
    }

    fn freeze(&mut self, pid: Pid) {
        let duration =
            Duration::from_millis(self.rng.below(3 * SILENCE.as_millis() as usize) as u64);
        self.log(format_args!("process {pid} is frozen for {duration:?}"));
        self.processes.get_mut(&pid).unwrap().frozen_until = self.now + duration;
    }

    /// That of the newest checkpoint, unless that is the job's last.
    fn newest_row_file(&self, machine: usize) -> Option<String> {
        let disk = self.machines[machine].disk.lock();
        let newest = disk.versions(".checkpoint").pop();
        let prefix = format!("{:012}-", newest.filter(|&it| it <= self.setup.workload.steps)?);
        disk.row_files().into_iter().rfind(|name| name.starts_with(&prefix))
    }

    fn kill(&mut self, pid: Pid) {
        self.note_kill(pid);
        let process = self.processes.remove(&pid).unwrap();
        let role = process.role();
        self.log(format_args!("{role:?}, process {pid}, is killed"));
        if let Program::Pserver(pserver) = process.program {
            let machine = &mut self.machines[pserver.index];
            pserver.kill(machine, &mut self.rng);
        }
        self.restart_later(role);
    }

    fn lose_power(&mut self, machine: usize) {
        self.machines[machine].disk.lock().lose_power(&mut self.rng);
        self.check_listed(machine);
    }
}
