//! A whole job on this host, as real processes that a user could have started by hand. The demo,
//! the drill and the step benchmark run their jobs this way.

use std::ffi::OsString;
use std::fs::{self, File};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use outrigger_transport::Severity;
use serde::de::DeserializeOwned;

use crate::failure::Failure;
use crate::process::Process;
use crate::supervisor::{Notice, Supervisor};

/// The job may stand still for this much longer than `reconnect_timeout`. A process that can name
/// the cause then gives up first.
const STALL_MARGIN: Duration = Duration::from_secs(30);

/// Spells the command lines of a local job's processes.
pub trait JobCommands {
    /// One of `pservers`, with one shard. Port 0 stands for a free one. The pservers' save directories
    /// lie side by side.
    fn pserver(&self, port: u16, pservers: usize, save_dir: &Path) -> Vec<OsString>;

    /// The options that give a trainer its ranks, its pservers and its folder.
    fn trainer_options(
        &self,
        worker: usize,
        counts: TrainerCounts,
        pservers: &[SocketAddr],
        save_dir: &Path,
    ) -> Vec<OsString>;
}

/// How many ranks a job has, and how many processes compute them.
#[derive(Clone, Copy)]
pub struct TrainerCounts {
    pub ranks: usize,
    pub workers: usize,
}

/// One run of a job under a supervisor. Dropping it kills whatever still runs.
pub struct LocalJob<'a> {
    pub supervisor: &'a mut Supervisor,
    commands: &'a dyn JobCommands,
    save_dir: PathBuf,
    pservers: Vec<SocketAddr>,
    workers: usize,
    /// When a trainer last took a step, or else when the job started.
    stepped_at: Instant,
}

impl<'a> LocalJob<'a> {
    /// Starts the pservers, and waits until they listen.
    pub fn start(
        supervisor: &'a mut Supervisor,
        commands: &'a dyn JobCommands,
        pservers: usize,
        save_dir: PathBuf,
    ) -> Result<Self, Failure> {
        let mut job = Self {
            supervisor,
            commands,
            save_dir,
            pservers: Vec::new(),
            workers: 0,
            stepped_at: Instant::now(),
        };
        job.start_pservers(pservers)?;
        Ok(job)
    }

    /// Kills every process, and starts this many pservers on new ports.
    pub fn restart(&mut self, pservers: usize) -> Result<(), Failure> {
        self.supervisor.clear();
        (self.pservers, self.workers) = (Vec::new(), 0);
        self.start_pservers(pservers)
    }

    fn start_pservers(&mut self, count: usize) -> Result<(), Failure> {
        for pserver in (0..count).map(Process::Pserver) {
            self.supervisor.spawn(pserver, self.commands.pserver(0, count, &self.folder(pserver)));
        }
        for pserver in (0..count).map(Process::Pserver) {
            let address = self.supervisor.wait_for_address(pserver)?;
            // After a restart, the pserver must be where the trainers look for it.
            let arguments = self.commands.pserver(address.port(), count, &self.folder(pserver));
            self.supervisor.set_arguments(pserver, arguments);
            self.pservers.push(address);
        }
        Ok(())
    }

    /// The pservers, and then the trainers.
    pub fn processes(&self) -> impl Iterator<Item = Process> + use<> {
        let pservers = (0..self.pservers.len()).map(Process::Pserver);
        pservers.chain((0..self.workers).map(Process::Trainer))
    }

    /// The number of trainer processes.
    pub fn workers(&self) -> usize {
        self.workers
    }

    /// Where the pservers listen.
    pub fn pservers(&self) -> Vec<SocketAddr> {
        self.pservers.clone()
    }

    /// Runs `command` once for each worker. The trainers dial `pservers`, which may be proxies.
    pub fn start_trainers(
        &mut self,
        command: &[OsString],
        counts: TrainerCounts,
        pservers: &[SocketAddr],
    ) {
        self.workers = counts.workers;
        self.stepped_at = Instant::now();
        for worker in 0..counts.workers {
            let trainer = Process::Trainer(worker);
            let mut arguments = command.to_vec();
            let folder = self.folder(trainer);
            arguments.extend(self.commands.trainer_options(worker, counts, pservers, &folder));
            self.supervisor.spawn(trainer, arguments);
        }
    }

    /// Whether a trainer has yet to finish.
    pub fn is_training(&self) -> bool {
        (0..self.workers).any(|worker| !self.supervisor.has_finished(Process::Trainer(worker)))
    }

    /// Waits up to `timeout` for a notice. Fails if a process has, or if the job stands still.
    pub fn poll(&mut self, timeout: Duration) -> Result<Option<Notice>, Failure> {
        let notice = self.supervisor.poll_or_fail(timeout)?;
        if let Some(Notice::Step { process: Process::Trainer(_), .. }) = notice {
            self.stepped_at = Instant::now();
        }
        let waited = self.stepped_at.elapsed();
        if waited >= self.supervisor.reconnect_timeout().saturating_add(STALL_MARGIN) {
            return Err(Failure::timeout(format_args!(
                "the job has taken no step for {waited:.0?}; run it again with OUTRIGGER_LOG=debug \
                 to see its processes' lines"
            )));
        }
        Ok(notice)
    }

    /// The JSON result of a trainer that has finished.
    pub fn result<T: DeserializeOwned>(&self, rank: usize) -> Result<T, Failure> {
        let output = self.supervisor.output(Process::Trainer(rank)).concat();
        serde_json::from_str(&output).map_err(|cause| {
            let line = format_args!("cannot read trainer {rank}'s report: {cause}");
            Failure::new(Severity::Fatal, line)
        })
    }

    /// The BLAKE3 hash of the model file that trainer 0 has written.
    pub fn model_digest(&self) -> Result<blake3::Hash, Failure> {
        let path = self.folder(Process::Trainer(0)).join("model.safetensors");
        let digest = |file| Ok(blake3::Hasher::new().update_reader(file)?.finalize());
        File::open(&path).and_then(digest).map_err(Failure::cannot(format_args!("read {path:?}")))
    }

    /// The size of a pserver's newest checkpoint plus its row files. `None` before the first one.
    pub fn checkpoint_bytes(&self, index: usize) -> Option<u64> {
        let list = |folder: PathBuf| fs::read_dir(folder).into_iter().flatten().flatten();
        let shards = list(self.folder(Process::Pserver(index)));
        let mut files: Vec<_> = shards.flat_map(|shard| list(shard.path())).collect();
        // A job that has been resized keeps them one level deeper.
        let generations =
            files.iter().filter(|it| it.file_name().as_encoded_bytes().starts_with(b"generation-"));
        files.extend(Vec::from_iter(generations.flat_map(|folder| list(folder.path()))));
        // A checkpoint's name begins with its step, so the newest comes last.
        files.sort_by_key(|file| file.file_name());
        let (mut checkpoint, mut rows) = (None, 0);
        for file in files {
            let Ok(metadata) = file.metadata() else { continue };
            match file.path().extension().and_then(|extension| extension.to_str()) {
                Some("checkpoint") => checkpoint = Some(metadata.len()),
                Some("rows") => rows += metadata.len(),
                _ => {}
            }
        }
        Some(checkpoint? + rows)
    }

    /// Each process has a folder of its own, as it would on a host of its own.
    pub fn folder(&self, process: Process) -> PathBuf {
        self.save_dir.join(process.to_string().replace(' ', "-"))
    }
}

impl Drop for LocalJob<'_> {
    fn drop(&mut self) {
        self.supervisor.clear();
    }
}
