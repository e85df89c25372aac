//! One run of a job on this host, as real processes that a user could have started by hand.

use std::collections::HashMap;
use std::ffi::OsString;
use std::fs::{self, DirEntry};
use std::net::IpAddr;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use outrigger_bench::drill::{Killed, Process, Processes};
use outrigger_transport::{Address, Severity, TransportKind};
use serde::de::DeserializeOwned;

use crate::children::{ChildId, Children, News};
use crate::flags::{flag, path_flag};
use outrigger_cluster::Failure;

/// Beyond `reconnect_timeout`, so that a process that can name the cause gives up before we do.
const GRACE: Duration = Duration::from_secs(30);

/// What a job's processes share.
pub struct Settings {
    pub transport: TransportKind,
    pub host: IpAddr,
    pub reconnect_timeout: Duration,
    pub pservers: usize,
    pub trainers: usize,
}

/// What a process did, also one that has since been killed.
pub enum Event {
    Reached { trainer: usize, step: u64, at: Instant },
    Logged { process: Process, text: String },
    Ended { stdout: String },
}

pub struct Job<'a> {
    children: &'a mut Children,
    settings: &'a Settings,
    save_dir: PathBuf,
    /// The subcommand and the flags that all trainers have.
    trainer_command: Vec<OsString>,
    addresses: Vec<Address>,
    pservers: Vec<ChildId>,
    trainers: Vec<ChildId>,
    roles: HashMap<ChildId, Process>,
    /// Each step puts it off.
    deadline: Instant,
}

impl<'a> Job<'a> {
    /// Starts the pservers, and waits until they listen.
    pub fn start(
        children: &'a mut Children,
        settings: &'a Settings,
        save_dir: PathBuf,
    ) -> Result<Self, Failure> {
        let mut job = Self {
            children,
            settings,
            save_dir,
            trainer_command: Vec::new(),
            addresses: Vec::new(),
            pservers: Vec::new(),
            trainers: Vec::new(),
            roles: HashMap::new(),
            deadline: settings.deadline(),
        };
        for index in 0..settings.pservers {
            let pserver = job.spawn(Process::Pserver(index))?;
            job.pservers.push(pserver);
        }
        for &pserver in &job.pservers {
            job.addresses.push(job.children.address_of(pserver)?);
        }
        Ok(job)
    }

    /// Where the pservers listen.
    pub fn addresses(&self) -> Vec<Address> {
        self.addresses.clone()
    }

    /// Runs `command` for each rank, with `train`'s flags for its place in the job.
    pub fn start_trainers(
        &mut self,
        command: &[OsString],
        pservers: &[Address],
    ) -> Result<(), Failure> {
        let pservers: Vec<_> = pservers.iter().map(Address::to_string).collect();
        let cluster = [
            flag("pservers", pservers.join(",")),
            flag("num_trainers", self.settings.trainers),
            "--json".into(),
        ];
        self.trainer_command = [command, &cluster].concat();
        for rank in 0..self.settings.trainers {
            let trainer = self.spawn(Process::Trainer(rank))?;
            self.trainers.push(trainer);
        }
        Ok(())
    }

    /// Whether a trainer has yet to finish.
    pub fn is_running(&self) -> bool {
        self.unfinished_trainer().is_some()
    }

    /// The next event, if one comes within `patience`. Fails if training has stood still too long.
    pub fn poll(&mut self, patience: Duration) -> Result<Option<Event>, Failure> {
        let now = Instant::now();
        if let Some(awaited) = self.unfinished_trainer().filter(|_| now >= self.deadline) {
            return Err(self.children.overdue(awaited));
        }
        let until = now + patience.min(self.deadline.saturating_duration_since(now));
        let (child, text, at) = match self.children.poll(until)? {
            Some(News::Line { child, text, at }) => (child, text, at),
            Some(News::Ended(child)) if self.roles.contains_key(&child) => {
                return Ok(Some(Event::Ended { stdout: self.children.stdout(child).to_owned() }));
            }
            _ => return Ok(None),
        };
        let step = text.split(' ').find_map(|word| word.strip_prefix("step=")?.parse().ok());
        Ok(self.roles.get(&child).map(|&process| match (process, step) {
            (Process::Trainer(trainer), Some(step)) => {
                self.deadline = self.settings.deadline();
                Event::Reached { trainer, step, at }
            }
            _ => Event::Logged { process, text },
        }))
    }

    /// What a trainer printed. Call it once the job no longer runs.
    pub fn report<T: DeserializeOwned>(&self, rank: usize) -> Result<T, Failure> {
        serde_json::from_str(self.children.stdout(self.trainers[rank])).map_err(|cause| {
            let line = format_args!("cannot read trainer {rank}'s report: {cause}");
            Failure::new(Severity::Fatal, line)
        })
    }

    /// BLAKE3 of the model file that `train` has written.
    pub fn model_digest(&self) -> Result<blake3::Hash, Failure> {
        let path = self.folder(Process::Trainer(0)).join("model.safetensors");
        let digest = |file| Ok(blake3::Hasher::new().update_reader(file)?.finalize());
        let digest = fs::File::open(&path).and_then(digest);
        digest.map_err(Failure::cannot(format_args!("read {path:?}")))
    }

    /// The size of a pserver's newest checkpoint, and of the row files beside it.
    pub fn checkpoint_bytes(&self, index: usize) -> Option<u64> {
        let list = |folder: PathBuf| fs::read_dir(folder).into_iter().flatten().flatten();
        let files = list(self.folder(Process::Pserver(index))).flat_map(|shard| list(shard.path()));
        let files: Vec<_> = files.collect();
        let of_kind = |kind| files.iter().filter(move |it| it.path().extension() == Some(kind));
        let bytes = |file: &DirEntry| file.metadata().ok().map(|it| it.len());
        let newest = of_kind("checkpoint".as_ref()).max_by_key(|file| file.file_name())?;
        Some(bytes(newest)? + of_kind("rows".as_ref()).filter_map(bytes).sum::<u64>())
    }

    /// Waits until the pservers have exited by themselves.
    pub fn await_pservers(self) -> Result<(), Failure> {
        for &pserver in &self.pservers {
            while !self.children.has_ended(pserver) {
                self.children.next(pserver, self.deadline)?;
            }
        }
        Ok(())
    }

    /// Kills whatever still runs.
    pub fn halt(self) -> Result<(), Failure> {
        let mut everyone = self.trainers.iter().chain(&self.pservers);
        everyone.try_for_each(|&child| self.children.kill(child).map(drop))
    }

    fn unfinished_trainer(&self) -> Option<ChildId> {
        self.trainers.iter().copied().find(|&trainer| !self.children.has_ended(trainer))
    }

    fn child(&mut self, process: Process) -> &mut ChildId {
        match process {
            Process::Pserver(index) => &mut self.pservers[index],
            Process::Trainer(rank) => &mut self.trainers[rank],
        }
    }

    /// Each process has a folder of its own, as it would on a host of its own.
    fn folder(&self, process: Process) -> PathBuf {
        self.save_dir.join(process.to_string().replace(' ', ""))
    }

    fn spawn(&mut self, process: Process) -> Result<ChildId, Failure> {
        let mut arguments = match process {
            Process::Pserver(index) => vec![
                "pserver".into(),
                flag("host", self.settings.host),
                flag("port", self.addresses.get(index).map_or(0, Address::port)),
            ],
            Process::Trainer(rank) => {
                [&self.trainer_command[..], &[flag("trainer_id", rank)]].concat()
            }
        };
        arguments.extend([
            path_flag("save_dir", &self.folder(process)),
            flag("rdma_tcp", self.settings.transport),
            flag("reconnect_timeout", self.settings.reconnect_timeout.as_secs_f64()),
        ]);
        let child = self.children.spawn(&process.to_string(), arguments)?;
        self.roles.insert(child, process);
        Ok(child)
    }
}

impl Processes for Job<'_> {
    type Error = Failure;

    fn kill(&mut self, process: Process) -> Result<Option<Killed>, Failure> {
        let child = *self.child(process);
        Ok(self.children.kill(child)?.then(|| match process {
            Process::Pserver(index) => Killed { checkpoint_bytes: self.checkpoint_bytes(index) },
            Process::Trainer(_) => Killed { checkpoint_bytes: None },
        }))
    }

    fn restart(&mut self, process: Process) -> Result<(), Failure> {
        *self.child(process) = self.spawn(process)?;
        Ok(())
    }

    fn stop(&mut self, process: Process) -> Result<bool, Failure> {
        let child = *self.child(process);
        self.children.stop(child)
    }

    fn resume(&mut self, process: Process) -> Result<(), Failure> {
        let child = *self.child(process);
        self.children.resume(child)
    }
}

impl Settings {
    fn deadline(&self) -> Instant {
        Instant::now() + self.reconnect_timeout + GRACE
    }
}
