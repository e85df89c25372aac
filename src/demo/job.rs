//! One run of the demo's job, as real processes that a user could have started by hand.

use std::ffi::OsString;
use std::fmt::Display;
use std::fs;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use outrigger_trainer::Report;
use outrigger_transport::{Address, Severity, TransportKind};

use crate::children::{ChildId, Children, News};
use crate::failure::Failure;

pub const PSERVERS: usize = 2;
pub const TRAINERS: usize = 2;
pub const CHECKPOINT_PERIOD: u64 = 50;
pub const LOG_PERIOD: u64 = 10;
/// Few, so that the demo also suits an emulated machine. More add no accuracy.
const PASSES: u64 = 5;
const BATCH_SIZE: u64 = 16;
/// Beyond `reconnect_timeout`, so that a process that can name the cause gives up before we do.
const GRACE: Duration = Duration::from_secs(30);

/// What both runs share.
pub struct Settings {
    pub transport: TransportKind,
    pub host: IpAddr,
    pub reconnect_timeout: Duration,
    pub model: PathBuf,
    pub train_data: PathBuf,
    pub test_data: PathBuf,
}

/// What a trainer logged.
pub enum Event {
    Reached {
        step: u64,
    },
    /// It lost a pserver, or has it back and replays. The text is its own.
    Recovering {
        trainer: usize,
        text: String,
    },
}

pub struct Job<'a> {
    children: &'a mut Children,
    settings: &'a Settings,
    save_dir: &'a Path,
    pservers: Vec<ChildId>,
    addresses: Vec<Address>,
    trainers: Vec<ChildId>,
    /// Each step puts it off.
    deadline: Instant,
}

impl<'a> Job<'a> {
    pub fn start(
        children: &'a mut Children,
        settings: &'a Settings,
        save_dir: &'a Path,
    ) -> Result<Self, Failure> {
        let (pservers, addresses, trainers) = Default::default();
        let deadline = settings.deadline();
        let mut job =
            Self { children, settings, save_dir, pservers, addresses, trainers, deadline };
        for index in 0..PSERVERS {
            let pserver = job.spawn_pserver(index, 0)?;
            job.pservers.push(pserver);
        }
        for &pserver in &job.pservers {
            job.addresses.push(job.children.address_of(pserver)?);
        }
        for rank in 0..TRAINERS {
            let trainer = job.spawn_trainer(rank)?;
            job.trainers.push(trainer);
        }
        Ok(job)
    }

    /// The next event, or `None` once every trainer has finished.
    pub fn next_event(&mut self) -> Result<Option<Event>, Failure> {
        while let Some(&awaited) = self.trainers.iter().find(|&&id| !self.children.has_ended(id)) {
            let News::Line(speaker, text) = self.children.next(awaited, self.deadline)? else {
                continue;
            };
            let Some(trainer) = self.trainers.iter().position(|&id| id == speaker) else {
                continue;
            };
            if let Some(step) =
                text.split(' ').find_map(|word| word.strip_prefix("step=")?.parse().ok())
            {
                self.deadline = self.settings.deadline();
                return Ok(Some(Event::Reached { step }));
            }
            if text.contains("reconnecting") || text.contains("replaying") {
                return Ok(Some(Event::Recovering { trainer, text }));
            }
        }
        Ok(None)
    }

    /// Sends SIGKILL, and says whether that is what ended the pserver.
    pub fn kill_pserver(&mut self, index: usize) -> Result<bool, Failure> {
        self.children.kill(self.pservers[index])
    }

    /// Starts it again, with its port and folder.
    pub fn restart_pserver(&mut self, index: usize) -> Result<(), Failure> {
        self.pservers[index] = self.spawn_pserver(index, self.addresses[index].port())?;
        Ok(())
    }

    /// What trainer 0 reported. Call it once there are no more events.
    pub fn report(&self) -> Result<Report, Failure> {
        serde_json::from_str(self.children.stdout(self.trainers[0])).map_err(|cause| {
            Failure::new(Severity::Fatal, format_args!("cannot read trainer 0's report: {cause}"))
        })
    }

    /// Waits until the pservers have exited by themselves, and gives the model file's digest.
    pub fn finish(self) -> Result<blake3::Hash, Failure> {
        for &pserver in &self.pservers {
            while !self.children.has_ended(pserver) {
                self.children.next(pserver, self.deadline)?;
            }
        }
        let path = self.save_dir.join("trainer0/model.safetensors");
        let model = fs::read(&path).map_err(Failure::cannot(format_args!("read {path:?}")))?;
        Ok(blake3::hash(&model))
    }

    fn spawn_pserver(&mut self, index: usize, port: u16) -> Result<ChildId, Failure> {
        let mut arguments = self.command("pserver", &format!("pserver{index}"));
        arguments.extend([flag("host", self.settings.host), flag("port", port)]);
        self.children.spawn(&format!("pserver {index}"), arguments)
    }

    fn spawn_trainer(&mut self, rank: usize) -> Result<ChildId, Failure> {
        let pservers: Vec<_> = self.addresses.iter().map(Address::to_string).collect();
        let mut arguments = self.command("train", &format!("trainer{rank}"));
        arguments.extend([
            path_flag("config", &self.settings.model),
            path_flag("train_data", &self.settings.train_data),
            path_flag("test_data", &self.settings.test_data),
            flag("pservers", pservers.join(",")),
            flag("num_gradient_servers", TRAINERS),
            flag("trainer_id", rank),
            flag("num_passes", PASSES),
            flag("batch_size", BATCH_SIZE),
            flag("saving_period_by_batches", CHECKPOINT_PERIOD),
            flag("log_period", LOG_PERIOD),
            "--json".into(),
        ]);
        self.children.spawn(&format!("trainer {rank}"), arguments)
    }

    /// Each process has a folder of its own, as it would on a host of its own.
    fn command(&self, name: &str, folder: &str) -> Vec<OsString> {
        vec![
            name.into(),
            path_flag("save_dir", &self.save_dir.join(folder)),
            flag("rdma_tcp", self.settings.transport),
            flag("reconnect_timeout", self.settings.reconnect_timeout.as_secs_f64()),
        ]
    }
}

impl Settings {
    fn deadline(&self) -> Instant {
        Instant::now() + self.reconnect_timeout + GRACE
    }
}

fn flag(name: &str, value: impl Display) -> OsString {
    format!("--{name}={value}").into()
}

fn path_flag(name: &str, path: &Path) -> OsString {
    let mut flag = flag(name, "");
    flag.push(path);
    flag
}
