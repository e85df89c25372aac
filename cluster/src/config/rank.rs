//! The configuration of one trainer: the shards that it dials, and the pserver that it embeds if
//! its job names none.

use std::io::ErrorKind;
use std::num::{NonZeroU32, NonZeroUsize};
use std::panic::{self, AssertUnwindSafe};
use std::path::Path;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use outrigger_pserver::{Client, ClientOptions, Error, Pserver, SERVICE};
use outrigger_transport::{Address, InProcess, Options, Secret, Setting, TransportKind};

use super::background::BackgroundPserver;
use super::locked_memory;
use super::network::{Listener, add_default_token};
use super::shards::{Pservers, Shards, require_checkpoint_url, require_trainers};
use super::token::Token;
use crate::{Failure, threads};

const TRAINER_ID: Setting = Setting("trainer_id");
const NUM_TRAINERS: Setting = Setting("num_trainers");
const NUM_WORKERS: Setting = Setting("num_workers");
const PSERVERS: Setting = Setting("pservers");
const MEMORY_LIMIT: Setting = Setting("memory_limit");

/// One trainer's place in its job, and how it reaches the job's shards.
#[derive(Clone, Debug)]
pub struct RankConfig {
    /// This trainer's number, below `workers`.
    pub worker: u32,
    /// How many trainer processes the job has.
    pub workers: NonZeroU32,
    /// How many ranks the job has, unless that is left to its checkpoints.
    pub trainers: Option<NonZeroU32>,
    /// With no entries, rank 0 embeds a pserver.
    pub pservers: Pservers,
    /// If all ranks are known to share this host, a name that tells their job from others there.
    /// Only then can several ranks share an embedded pserver.
    pub single_host_job: Option<String>,
    /// The bytes of past pushes to hold for a restarted pserver.
    pub replay_memory: u64,
    /// See [`ClientOptions::io_threads`].
    pub io_threads: Option<NonZeroUsize>,
    /// The memory limit of an embedded pserver.
    pub memory_limit: Option<u64>,
    /// The job's prefix in an object store. An embedded pserver uploads to it, and other pservers
    /// must have been given the same.
    pub checkpoint_url: Option<String>,
    /// The rank's network options. Its `host` and `nics` only say where metrics are served.
    pub listener: Listener,
}

/// A pserver inside a trainer's process, bound but not yet running, and that trainer's client.
pub struct EmbeddedPserver {
    pub pserver: Pserver,
    pub client: Client,
}

impl RankConfig {
    /// Whether this rank runs the job's only pserver. If so call [`embed`](Self::embed), and
    /// otherwise [`connect`](Self::connect).
    pub fn embeds_pserver(&self) -> bool {
        self.pservers.entries.is_empty() && self.worker == 0
    }

    /// Whether this process is the whole job.
    fn is_alone(&self) -> bool {
        self.pservers.entries.is_empty() && self.workers.get() == 1
    }

    /// The bytes of past pushes that the client holds. A pserver that ends with its only trainer
    /// never needs a replay.
    pub fn replay_bytes(&self) -> u64 {
        if self.is_alone() { 0 } else { self.replay_memory }
    }

    /// Checks the configuration, opens the transport and finds the token.
    pub fn network(&self) -> Result<Options, Failure> {
        self.check()?;
        let mut network = self.listener.connection.options_without_default_token(SERVICE)?;
        network.insecure = self.listener.insecure;
        if !self.is_alone() {
            if self.pservers.entries.is_empty() && network.secret.is_none() {
                network.secret = Some(Token::user_default_as_explicit()?.secret());
            }
            add_default_token(&mut network)?;
            // Without a name, a rank could join another job that happens to have the port.
            if self.pservers.entries.is_empty() && network.job.is_empty() {
                network.job = self.single_host_job.clone().unwrap_or_default();
            }
        }
        self.pservers.ports.require(&mut network);
        if let Some(trainers) = self.trainers {
            require_trainers(&mut network, trainers);
        }
        require_checkpoint_url(&mut network, self.checkpoint_url.as_deref());
        Ok(network)
    }

    fn check(&self) -> Result<(), Failure> {
        let (worker, workers) = (self.worker, self.workers.get());
        let names_pservers = !self.pservers.entries.is_empty();
        if worker >= workers {
            let has_one_rank_each = self.trainers.map_or(1, NonZeroU32::get) == workers;
            let count = if has_one_rank_each { NUM_TRAINERS } else { NUM_WORKERS };
            return Err(Failure::usage(format_args!(
                "{TRAINER_ID} {worker} is not below {count} {workers}; number the trainers from 0"
            )));
        }
        if workers > 1 && !names_pservers && self.single_host_job.is_none() {
            return Err(Failure::usage(format_args!(
                "{workers} trainers need pservers to share; start `outrigger pserver`, and name it in {PSERVERS}, or compute all ranks here with {NUM_WORKERS} 1"
            )));
        }
        if self.memory_limit.is_some() && names_pservers {
            return Err(Failure::usage(format_args!(
                "{MEMORY_LIMIT} bounds a pserver, and this trainer runs none; give it to each `outrigger pserver`"
            )));
        }
        Ok(())
    }

    /// Starts to dial the listed pservers, or the one that rank 0 embeds, and returns at once.
    pub fn connect(&self, network: &Options) -> Result<Client, Failure> {
        let mut shards = self.pservers.shards()?;
        if self.pservers.entries.is_empty() {
            shards.add_pserver(self.addresses_on_this_host(network)?, self.pservers.ports);
        }
        self.client(shards, network)
    }

    /// Binds a pserver inside this process, and starts to dial it.
    ///
    /// While a port or a folder is in use, `should_retry` is asked whether to try again.
    pub fn embed(
        &self,
        save_dir: &Path,
        network: &Options,
        mut should_retry: impl FnMut() -> bool,
    ) -> Result<EmbeddedPserver, Failure> {
        let mut network = network.clone();
        let first = if self.is_alone() {
            network.secret = Some(Secret::random());
            // A user who asks for another transport wants to see it work, so only TCP is bypassed.
            if self.listener.connection.rdma_tcp == TransportKind::Tcp {
                network.transport = Arc::new(InProcess::default());
            }
            Address::new(network.transport.local_host()?.to_string(), 0)
        } else {
            self.addresses_on_this_host(&network)?.swap_remove(0)
        };

        let (folder, ports) = (save_dir.join("local-pserver"), self.pservers.ports);
        let mut pserver = loop {
            match Pserver::bind(&first, ports.count(), &folder, &network) {
                Err(error) if is_in_use(&error) && should_retry() => {}
                result => break result?,
            }
        };
        pserver.share_directory(save_dir);
        pserver.expect_shards(ports.count());
        if let Some(bytes) = self.memory_limit {
            pserver.limit_memory(bytes);
        }
        if let Some(url) = &self.checkpoint_url {
            pserver.upload_to(url)?;
        }
        let mut shards = Shards::default();
        shards.add_pserver(pserver.addresses().into_iter().map(Address::from).collect(), ports);
        Ok(EmbeddedPserver { pserver, client: self.client(shards, &network)? })
    }

    /// The shards' addresses when rank 0 embeds a pserver for several ranks on this host.
    fn addresses_on_this_host(&self, network: &Options) -> Result<Vec<Address>, Failure> {
        self.pservers.addresses_of(&network.transport.local_host()?.to_string())
    }

    fn client(&self, shards: Shards, network: &Options) -> Result<Client, Failure> {
        let mut options = ClientOptions::new(shards.dense, self.worker);
        options.workers = Some(self.workers);
        options.sparse_shards = shards.sparse;
        options.pservers = NonZeroUsize::new(shards.pservers);
        options.replay_memory = self.replay_bytes();
        options.io_threads = self.io_threads;
        if self.listener.connection.rdma_tcp == TransportKind::Rdma {
            locked_memory::warn_if_short(&options);
        }
        Ok(Client::connect(&options, network)?)
    }
}

impl EmbeddedPserver {
    /// Serves while `train` uses the client on another thread.
    ///
    /// Nothing would restart this pserver, so its failure is returned at once, without waiting for
    /// the trainer to give up.
    pub fn run_with<T: Send + 'static>(
        self,
        train: impl FnOnce(Client) -> Result<T, Failure> + Send + 'static,
    ) -> Result<T, Failure> {
        let Self { pserver, client } = self;
        let (trainer_ended, first_to_end) = mpsc::channel();
        let pserver_failed = trainer_ended.clone();
        // Only the first result is received, so a later one may find the channel closed.
        let pserver = BackgroundPserver::start(pserver, move |failure| {
            let _ = pserver_failed.send(Ok(Err(failure)));
        })?;
        threads::spawn("trainer", move || {
            let _ = trainer_ended.send(panic::catch_unwind(AssertUnwindSafe(|| train(client))));
        })?;

        let outcome = first_to_end.recv().expect("the trainer's thread always sends");
        pserver.stop();
        pserver.wait(Duration::MAX);
        outcome.unwrap_or_else(|payload| panic::resume_unwind(payload))
    }
}

/// Whether a bind failed because another process holds the port or the folder.
fn is_in_use(error: &Error) -> bool {
    match error {
        Error::Transport(outrigger_transport::Error::Listen { cause, .. }) => {
            cause.kind() == ErrorKind::AddrInUse
        }
        other => matches!(other, Error::Locked { .. }),
    }
}
