//! A simulated job's object store, its shards' uploaders, and the faults that only a store covers.
//!
//! The shipped code writes, prunes and reads the objects. Only the uploader's thread is modelled. Reads
//! never fail, and the lease of a dead process is free at once, since the shipped code waits for both
//! on the real clock.

use std::cell::Cell;
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use outrigger_disk::{Files, RetryPolicy};

use super::machine;
use super::plan::Fault;
use super::rng::SeededRng;
use super::trainer::SimulatedTrainer;
use super::world::{Role, SILENCE_TIMEOUT, World};
use crate::fixtures::{MemoryFiles, MemoryStore};
use crate::generation::Generation;
use crate::shard::Shard;
use crate::storage::{CheckpointFolder, StoreLink};
use crate::upload::{
    JobPrefix, ShardStore, ShardWriter, Upload, UploadCommand, UploadError, UploadEvent,
    UploadQueue,
};

const RETRY_PAUSE: Duration = Duration::from_secs(1);

/// The objects of one job. Clones share them.
#[derive(Clone, Default)]
pub struct Bucket {
    objects: MemoryFiles,
    /// When the latest outage ends.
    down_until: Rc<Cell<Option<Instant>>>,
}

/// Stands for one pserver's upload thread.
pub struct SimulatedUploader {
    bucket: Bucket,
    store: MemoryStore,
    writer: ShardWriter,
    commands: Receiver<UploadCommand>,
    longest_attempt: Duration,
    /// The upload under way, and when its next attempt ends.
    running: Option<(Upload, Instant)>,
}

impl Bucket {
    /// A shard's objects as they are now. Changing them does not change the store.
    pub fn folder_of(&self, generation: Generation, shard: usize) -> Arc<dyn Files> {
        let copy = MemoryFiles::default();
        copy.lock().clone_from(&self.objects.lock());
        generation
            .folder_in(&(Arc::new(copy) as Arc<dyn Files>))
            .subfolder(&format!("shard-{shard}"))
    }

    fn prefix(&self, generation: Generation) -> JobPrefix {
        JobPrefix::new(Arc::new(MemoryStore::new(&self.objects)), generation)
    }

    /// Frees the leases of the processes that have run on a machine.
    pub fn free_leases(&self, machine: &Path) {
        let name = machine.as_os_str().as_encoded_bytes();
        let is_its =
            |lease: &[u8]| lease.windows(name.len() + 1).any(|it| it == [name, b"/"].concat());
        self.objects.lock().retain(|object, bytes| !(object.ends_with("lease") && is_its(bytes)));
    }
}

impl SimulatedUploader {
    /// Connects a new process's shard and folder to the store.
    pub fn start(
        bucket: &Bucket,
        longest_attempt: Duration,
        shard: &mut Shard,
        folder: &mut CheckpointFolder,
    ) -> Self {
        let store = MemoryStore::new(&bucket.objects);
        let policy = RetryPolicy::new(Duration::ZERO);
        let shard_store = Arc::new(ShardStore::new(Arc::new(store.clone()), policy));
        let (uploads, commands) = UploadQueue::new();
        shard.use_object_store("s3://bucket".into());
        folder.use_object_store(StoreLink { store: shard_store.clone(), uploads });
        let writer = ShardWriter::new(shard_store, format!("{}/", folder.path().display()));
        Self { bucket: bucket.clone(), store, writer, commands, longest_attempt, running: None }
    }

    pub fn wake_at(&self) -> Option<Instant> {
        self.running.as_ref().map(|(_, due)| *due)
    }

    /// Ends the attempt that is due, if any, and begins the next.
    pub fn run(&mut self, now: Instant, rng: &mut SeededRng) -> Option<UploadEvent> {
        let (mut event, mut unfinished) = (None, None);
        if let Some((upload, _)) = self.running.take_if(|(_, due)| now >= *due) {
            // An outage may begin in the middle of an attempt.
            let is_down = self.bucket.down_until.get().is_some_and(|until| now < until);
            self.store.fail_after(if is_down { rng.below(4) } else { usize::MAX });
            event = Some(self.attempt(&upload));
            if let Some(UploadEvent::Retrying(_)) = event {
                unfinished = Some((upload, now + RETRY_PAUSE));
            }
        }
        if self.running.is_none() {
            self.running = match self.commands.try_iter().last() {
                Some(UploadCommand::Upload(upload)) => {
                    Some((upload, now + rng.delay(self.longest_attempt)))
                }
                _ => unfinished,
            };
        }
        event
    }

    fn attempt(&mut self, upload: &Upload) -> UploadEvent {
        match self.writer.upload(upload) {
            Ok(()) => {
                // The next upload deletes what a failure leaves behind.
                let _ = self.writer.prune();
                UploadEvent::Stored(upload.identity.generation, upload.version)
            }
            Err(UploadError::Damaged(file)) => {
                UploadEvent::Damaged { version: upload.version, file }
            }
            Err(UploadError::Store(cause)) => UploadEvent::Retrying(cause.to_string()),
        }
    }

    /// Ends the uploader after a random number of the changes that its upload would make.
    pub fn kill(mut self, rng: &mut SeededRng) {
        if let Some((upload, _)) = self.running.take() {
            self.store.fail_after(rng.below(10));
            self.attempt(&upload);
        }
    }
}

impl World {
    /// The versions that every shard has uploaded, newest first.
    pub fn complete_versions(&self) -> Vec<u64> {
        let Some(bucket) = self.bucket.as_ref().filter(|_| !self.moves.is_unfinished) else {
            return Vec::new();
        };
        bucket
            .prefix(self.generation())
            .uploaded_versions()
            .unwrap()
            .complete(self.scenario.layout.position(0))
    }

    pub fn begin_store_outage(&mut self) -> bool {
        let Some(bucket) = &self.bucket else { return false };
        bucket.down_until.set(Some(self.now + self.rng.duration_below(3 * SILENCE_TIMEOUT)));
        true
    }

    /// Takes any set of disks away at once, if the store has a version of every shard.
    pub fn lose_several_disks(&mut self) -> bool {
        if self.complete_versions().is_empty() || !self.done.is_empty() {
            return false;
        }
        let (loses_all, first) = (self.rng.one_in(2), self.rng.below(self.machines.len()));
        for machine in 0..self.machines.len() {
            if loses_all || machine == first || self.rng.one_in(2) {
                self.log(format_args!("machine {machine} loses its disk"));
                self.kill_one(|role| role == Role::Shard(machine));
                self.machines[machine].lose_disk();
            }
        }
        self.plan.kinds.extend([Fault::KilledShard, Fault::KilledTrainer]);
        true
    }

    /// Damages or deletes any one object, and then loses disks, so that the store is read.
    pub fn damage_object(&mut self) -> bool {
        // The job may have to go back, so no trainer may be about to exit.
        let is_ending = self.records.iter().any(Option::is_some)
            || self.trainers().any(SimulatedTrainer::is_exporting);
        let can_survive = self.complete_versions().len() > 1 && !is_ending;
        if !can_survive || self.plan.has_fired(Fault::DamagedObject) {
            return false;
        }
        self.lose_several_disks();
        let objects = self.bucket.as_ref().unwrap().objects.clone();
        let mut objects = objects.lock();
        let names = Vec::from_iter(objects.keys().filter(|name| !name.ends_with("lease")));
        let name = self.rng.pick(&names).unwrap().clone();
        self.log(format_args!("the object {name} is damaged"));
        if self.rng.one_in(3) {
            objects.remove(&name);
        } else {
            let bytes = objects.get_mut(&name).unwrap();
            let at = self.rng.below(bytes.len());
            bytes[at] ^= 1 << self.rng.below(8);
        }
        true
    }

    /// A shard may exit with status 0 only once the store has its last version, and a trainer only
    /// once the store has that of every shard.
    pub fn check_stored_at_exit(&self, role: Role) {
        let Some(bucket) = &self.bucket else { return };
        if self.plan.has_fired(Fault::DamagedObject) {
            return;
        }
        let last = self.scenario.workload.steps + 1;
        let shards = (0..self.machines.len())
            .filter(|&shard| matches!(role, Role::Worker(_)) || role == Role::Shard(shard));
        for shard in shards {
            let stored = machine::load(bucket.folder_of(self.generation(), shard), last);
            assert!(
                stored.is_some_and(|store| store.version() == last),
                "a process exits before the last version is stored"
            );
        }
    }
}
