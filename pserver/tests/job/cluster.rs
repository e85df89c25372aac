//! Pservers to start and stop, and shorthands for clients.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use outrigger_pserver::*;
use outrigger_transport::{Address, Options, TransportKind};
use tempfile::TempDir;

/// The shards of a test job. Each is a pserver on a thread, with its own save directory.
pub struct Cluster {
    /// The threads of each shard that is started from now on.
    pub threads: usize,
    /// Whether the shards that are started from now on keep second copies.
    pub keeps_second_copies: bool,
    pub options: Options,
    pub addresses: Vec<Address>,
    running: Vec<Option<RunningPserver>>,
    root: TempDir,
}

/// A pserver that has been started, and has not been waited for.
struct RunningPserver {
    stopper: Stopper,
    thread: JoinHandle<Result<Outcome, Error>>,
}

impl Cluster {
    pub fn start(shards: usize) -> Self {
        Self::with_timeout(shards, Duration::from_secs(60))
    }

    pub fn with_timeout(shards: usize, timeout: Duration) -> Self {
        let mut options = Options::new(TransportKind::Tcp.open().unwrap(), SERVICE);
        options.reconnect_timeout = timeout;
        // On a loopback address of its own, no other test can take a stopped shard's port.
        let [a, b, c, ..] = options.incarnation.to_le_bytes();
        let any_port = Address::new(format!("127.{}.{b}.{}", a | 1, c % 250 + 1), 0);
        let running = (0..shards).map(|_| None).collect();
        let mut cluster = Self {
            threads: 1,
            keeps_second_copies: true,
            options,
            addresses: vec![any_port; shards],
            running,
            root: TempDir::new().unwrap(),
        };
        (0..shards).for_each(|shard| cluster.restart(shard));
        cluster
    }

    /// Stops all shards, and starts this many. Each keeps the save directory of its index.
    pub fn resize(&mut self, shards: usize) {
        (0..self.running.len()).for_each(|shard| self.stop(shard));
        self.running.resize_with(shards, || None);
        self.addresses.resize(shards, Address::new(self.addresses[0].host(), 0));
        (0..shards).for_each(|shard| self.restart(shard));
    }

    pub fn save_dir(&self, shard: usize) -> PathBuf {
        self.root.path().join(shard.to_string())
    }

    pub fn folder(&self, shard: usize) -> PathBuf {
        self.save_dir(shard).read_dir().unwrap().next().unwrap().unwrap().path()
    }

    /// Deletes the second copies that the shards hold of each other.
    pub fn delete_copies(&self) {
        let shards = self.addresses.len();
        for shard in 0..shards {
            let copy = format!("copy-of-shard-{}", (shard + shards - 1) % shards);
            std::fs::remove_dir_all(self.folder(shard).join(copy)).unwrap();
        }
    }

    /// The files of this extension in a shard's folder, in order.
    pub fn files(&self, shard: usize, extension: &str) -> Vec<PathBuf> {
        let entries = self.folder(shard).read_dir().unwrap();
        let mut files: Vec<_> = entries.map(|entry| entry.unwrap().path()).collect();
        files.retain(|file| file.extension().is_some_and(|found| found == extension));
        files.sort();
        files
    }

    pub fn restart(&mut self, shard: usize) {
        self.stop(shard);
        // Each pserver stands for a process of its own.
        let mut options = self.options.clone();
        options.incarnation = Options::new(options.transport.clone(), SERVICE).incarnation;
        let mut pserver =
            Pserver::bind(&self.addresses[shard], 1, &self.save_dir(shard), &options).unwrap();
        if !self.keeps_second_copies {
            pserver.keep_no_second_copy();
        }
        pserver.use_threads(self.threads.try_into().unwrap());
        self.addresses[shard] = pserver.addresses()[0].into();
        self.running[shard] = Some(RunningPserver {
            stopper: pserver.stopper(),
            thread: thread::spawn(|| pserver.run()),
        });
    }

    pub fn stop(&mut self, shard: usize) {
        if let Some(running) = self.running[shard].take() {
            running.stopper.stop();
            let _ = running.thread.join().unwrap();
        }
    }

    pub fn wait(&mut self, shard: usize) -> Result<Outcome, Error> {
        self.running[shard].take().unwrap().thread.join().unwrap()
    }

    pub fn client(&self, rank: u32) -> Client {
        Client::connect(&ClientOptions::new(self.addresses.clone(), rank), &self.options).unwrap()
    }

    pub fn join(&self, job: &Job) -> Vec<Client> {
        let join = |rank| {
            let mut client = self.client(rank);
            client.join(job).unwrap();
            client
        };
        (0..job.trainers).map(join).collect()
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        (0..self.running.len()).for_each(|shard| self.stop(shard));
    }
}

/// With this optimizer a weight is its initial value minus the sum of its gradients.
pub const COUNTING: Optimizer = Optimizer::Sgd { rate: 1.0 };

pub fn dense(len: u64, initial: f32, optimizer: Optimizer) -> Table {
    Table::new("dense", Shape::Dense { len }, Init::Constant(initial), optimizer)
}

pub fn sparse(width: u32, initial: f32, optimizer: Optimizer) -> Table {
    Table::new("sparse", Shape::Sparse { width, rows: None }, Init::Constant(initial), optimizer)
}

/// Returns `value` after `change` has modified it.
pub fn with<T>(mut value: T, change: impl FnOnce(&mut T)) -> T {
    change(&mut value);
    value
}

pub fn dense_gradient(client: &Client, table: usize, values: &[f32]) -> Gradient {
    Gradient::Dense(table, client.pool().copy(values).unwrap())
}

/// Takes a row of `values` for each of `keys`, and adds up the rows of a repeated key.
pub fn rows_gradient(client: &Client, table: usize, keys: &[u64], values: &[f32]) -> Gradient {
    let (routed, width) = (client.route(keys).unwrap(), values.len() / keys.len());
    let mut sums = client.pool().take_zeroed(4 * width * routed.len()).unwrap();
    for (&slot, row) in routed.slots().iter().zip(values.chunks(width)) {
        sums.as_mut_slice::<f32>()[slot as usize * width..]
            .iter_mut()
            .zip(row)
            .for_each(|(sum, value)| *sum += value);
    }
    Gradient::Rows(table, routed, sums.freeze())
}

/// A write of `values` for each of `keys`, or for a whole dense table.
pub fn write(
    client: &Client,
    table: usize,
    keys: Option<&[u64]>,
    values: &[f32],
    content: Content,
) -> Write {
    Write::Values { values: client.arrange(table, keys, values).unwrap(), content, updates: None }
}

/// Pushes a step of this kind that has only writes.
pub fn push_writes(client: &mut Client, kind: StepKind, writes: Vec<Write>) -> Result<(), Error> {
    client.push_step(&with(Step::new(kind), |step| step.writes = writes), Vec::new)
}

pub fn pull_dense(client: &mut Client, table: usize) -> Vec<f32> {
    client.pull(&[Want::Dense(table)]).unwrap().values[0].as_slice().to_vec()
}

pub fn pull_rows(client: &mut Client, table: usize, keys: &[u64]) -> Vec<f32> {
    let routed = client.route(keys).unwrap();
    let pulled = client.pull(&[Want::Rows(table, &routed)]).unwrap();
    let rows = pulled.values[0].as_slice::<f32>();
    let width = rows.len() / routed.len();
    routed
        .slots()
        .iter()
        .flat_map(|&slot| &rows[slot as usize * width..][..width])
        .copied()
        .collect()
}

#[track_caller]
pub fn assert_fails<T: std::fmt::Debug>(
    result: Result<T, Error>,
    severity: Severity,
    words: &[&str],
) {
    let error = result.unwrap_err();
    let message = error.to_string();
    assert!(
        words.iter().all(|word| message.contains(word)) && !message.contains('\n'),
        "{message}"
    );
    assert_eq!(error.severity(), severity, "{message}");
}

#[track_caller]
pub fn kind_and_origin<T: std::fmt::Debug>(
    result: &Result<T, Error>,
) -> (FailureKind, Option<Origin>) {
    let error = result.as_ref().unwrap_err();
    (error.kind(), error.origin())
}

/// Every stored row of a sparse table.
pub fn scan(client: &mut Client, table: usize) -> BTreeMap<u64, Vec<f32>> {
    let mut rows = BTreeMap::new();
    loop {
        let page = client.scan(table, rows.keys().next_back().copied(), 10_000).unwrap();
        let Some(width) = page.values.len().checked_div(page.keys.len()) else { return rows };
        rows.extend(page.keys.into_iter().zip(page.values.chunks(width).map(Vec::from)));
    }
}
