//! A real client and pserver, with the fault proxy between them.

#[allow(dead_code, reason = "these tests start no processes")]
mod watched;

use std::net::{Ipv4Addr, SocketAddr};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use outrigger_bench::proxy::Direction::{ToClient, ToServer};
use outrigger_bench::proxy::{Direction, NetworkFault, Proxy};
use outrigger_pserver::{
    Client, ClientOptions, Error, Gradient, Init, Job, Optimizer, Pserver, SERVICE, Severity,
    Shape, Stats, Stopper, Table, Want,
};
use outrigger_transport::{Options, TransportKind};
use tempfile::TempDir;
use watched::eventually;

const HEADER_BYTES: u64 = 28;
const SILENCE_TIMEOUT: Duration = Duration::from_millis(500);
/// How soon a silent peer must be noticed. This allows for a busy machine, and is still well under
/// the default of ten seconds.
const NOTICED_WITHIN: Duration = Duration::from_secs(6);
/// The cells of a table of 16 MiB, which no pair of socket buffers holds.
const LARGE_CELLS: usize = 4 << 20;

/// A pserver that stops when this is dropped.
struct Shard {
    address: SocketAddr,
    stopper: Stopper,
    thread: Option<JoinHandle<()>>,
}

impl Shard {
    fn start(address: SocketAddr, folder: &TempDir, heartbeat: Duration) -> Self {
        let mut options = options();
        options.heartbeat = heartbeat;
        let pserver = Pserver::bind(&address.into(), 1, folder.path(), &options).unwrap();
        let (address, stopper) = (pserver.addresses()[0], pserver.stopper());
        let thread = thread::spawn(|| _ = pserver.run().unwrap());
        Self { address, stopper, thread: Some(thread) }
    }

    fn stop(&mut self) {
        self.stopper.stop();
        self.thread.take().map(JoinHandle::join);
    }
}

impl Drop for Shard {
    fn drop(&mut self) {
        self.stop();
    }
}

/// One rank, with a table that counts its pushes and one whose bits depend on all that it pulled.
struct Trainer {
    client: Client,
    steps: u32,
    cells: usize,
    weights: Vec<f32>,
}

impl Trainer {
    fn step(&mut self) -> Result<(), Error> {
        let real: Vec<_> = self.weights.iter().map(|weight| weight * weight - 0.3).collect();
        let copy = |values: &[f32]| self.client.pool().copy(values).unwrap();
        let gradients = vec![
            Gradient::Dense(0, copy(&vec![-1.0; self.cells])),
            Gradient::Dense(1, copy(&real)),
        ];
        self.client.push(gradients, 1, Vec::new)?;
        self.steps += 1;
        self.pull()
    }

    fn pull(&mut self) -> Result<(), Error> {
        let pulled = self.client.pull(&[Want::Dense(0), Want::Dense(1)])?;
        let counts = pulled.values[0].as_slice::<f32>();
        assert_eq!(counts.iter().find(|&&count| count != self.steps as f32), None);
        self.weights = pulled.values[1].as_slice().to_vec();
        Ok(())
    }

    /// Trains up to `steps` steps, and returns the bits of the weights.
    fn bits_after(&mut self, steps: u32) -> Vec<u32> {
        while self.steps < steps {
            self.step().unwrap();
        }
        self.weights.iter().map(|weight| weight.to_bits()).collect()
    }
}

/// A job that has taken its first step.
struct ProxiedJob {
    trainer: Trainer,
    proxy: Proxy,
    shard: Shard,
    folder: TempDir,
}

impl ProxiedJob {
    /// Starts a job whose heartbeats are rare, so that nearly every byte is part of a step.
    fn new() -> Self {
        Self::start(1, Duration::from_secs(2), options())
    }

    fn with_short_timeouts(cells: usize, reconnect_timeout: Duration) -> Self {
        let mut options = options();
        (options.silence_timeout, options.reconnect_timeout) = (SILENCE_TIMEOUT, reconnect_timeout);
        Self::start(cells, SILENCE_TIMEOUT / 10, options)
    }

    fn start(cells: usize, heartbeat: Duration, options: Options) -> Self {
        // On a loopback address of its own, no other test can take a stopped shard's port.
        let [a, b, c, ..] = options.incarnation.to_le_bytes();
        let folder = TempDir::new().unwrap();
        let shard = Shard::start(([127, a | 1, b, c % 250 + 1], 0).into(), &folder, heartbeat);
        let proxy = Proxy::start((Ipv4Addr::LOCALHOST, 0).into(), shard.address).unwrap();

        let adam = Optimizer::Adam { rate: 0.1, beta1: 0.9, beta2: 0.99, epsilon: 1e-8 };
        let tables = [
            ("counts", cells as u64, Init::Constant(0.0), Optimizer::Sgd { rate: 1.0 }),
            ("weights", 2, Init::Uniform { bound: 1.0 }, adam),
        ]
        .map(|(name, len, init, optimizer)| {
            Table::new(name, Shape::Dense { len }, init, optimizer)
        });
        let shards = ClientOptions::new(vec![proxy.address().into()], 0);
        let mut client = Client::connect(&shards, &options).unwrap();
        client.join(&Job::new(1, tables.into())).unwrap();
        let mut trainer = Trainer { client, steps: 0, cells, weights: Vec::new() };
        trainer.pull().and_then(|()| trainer.step()).unwrap();
        Self { trainer, proxy, shard, folder }
    }

    /// The bytes that pass the proxy in `direction` during `work`.
    fn bytes_of(
        &mut self,
        direction: Direction,
        work: fn(&mut Trainer) -> Result<(), Error>,
    ) -> u64 {
        let before = self.proxy.forwarded(direction);
        work(&mut self.trainer).unwrap();
        self.proxy.forwarded(direction) - before
    }

    fn restart_shard(&mut self) {
        self.shard.stop();
        self.shard = Shard::start(self.shard.address, &self.folder, Duration::from_secs(2));
    }
}

fn options() -> Options {
    let mut options = Options::new(TransportKind::Tcp.open().unwrap(), SERVICE);
    options.reconnect_timeout = Duration::from_secs(30);
    options
}

fn undisturbed(steps: u32) -> Vec<u32> {
    ProxiedJob::new().trainer.bits_after(steps)
}

/// Flips a bit in each byte of a step in turn. Each flip gets a job of its own, since a link that
/// keeps breaking backs off.
fn flip_each_byte_of_a_step(direction: Direction) {
    let (bytes, expected) = (ProxiedJob::new().bytes_of(direction, Trainer::step), undisturbed(3));
    assert!(bytes > HEADER_BYTES + 12, "a frame with three weights, at the least");
    for after in 0..bytes {
        let mut job = ProxiedJob::new();
        let _flip = job.proxy.inject(NetworkFault::Flip { direction, after, bit: after as u8 });
        assert_eq!(job.trainer.bits_after(3), expected, "byte {after}");
        let Stats { damaged_frames, reconnects, .. } = job.trainer.client.stats();
        assert_eq!((damaged_frames, reconnects), (1, 1), "byte {after}");
    }
}

#[test]
fn a_flip_in_any_byte_to_a_shard_is_counted_and_never_applied() {
    flip_each_byte_of_a_step(ToServer);
}

#[test]
fn a_flip_in_any_byte_from_a_shard_is_counted_and_never_used() {
    flip_each_byte_of_a_step(ToClient);
}

#[test]
fn a_push_that_is_cut_off_or_cut_after_counts_once() {
    let mut job = ProxiedJob::new();
    let push = job.bytes_of(ToServer, Trainer::step) - job.bytes_of(ToServer, Trainer::pull);
    let expected = undisturbed(3);
    for after in [0, 1, HEADER_BYTES, push / 2, push - 1, push] {
        let mut job = ProxiedJob::new();
        let _cut = job.proxy.inject(NetworkFault::Cut { direction: ToServer, after });
        assert_eq!(job.trainer.bits_after(3), expected, "after {after} bytes");
        let Stats { reconnects, replayed_steps, damaged_frames, .. } = job.trainer.client.stats();
        assert_eq!((reconnects, damaged_frames), (1, 0), "after {after} bytes");
        assert!(replayed_steps == 1 || after == push, "after {after} bytes");
    }
}

/// Injects `fault` until the trainer has dialled again, and checks that the weights are unaffected.
fn assert_recovers_from(fault: NetworkFault, cells: usize) {
    let ProxiedJob { trainer, proxy, .. } =
        &mut ProxiedJob::with_short_timeouts(cells, Duration::from_secs(30));
    let (injection, start) = (proxy.inject(fault), Instant::now());
    let connections = proxy.connections();
    let bits = thread::scope(|scope| {
        let training = scope.spawn(|| trainer.bits_after(3));
        eventually("a new connection", || (proxy.connections() > connections).then_some(()));
        assert!(start.elapsed() < NOTICED_WITHIN, "{:?}", start.elapsed());
        eventually("the fault to fire", || injection.fired_at());
        assert!(!training.is_finished());
        drop(injection);
        training.join().unwrap()
    });
    assert_eq!(bits, undisturbed(3));
}

#[test]
fn swallowed_bytes_are_noticed_and_sent_again() {
    assert_recovers_from(NetworkFault::Swallow, 1);
}

#[test]
fn silence_is_noticed_during_a_blocked_write() {
    assert_recovers_from(NetworkFault::Stall, LARGE_CELLS);
}

#[test]
fn a_shard_that_stays_silent_is_named_in_an_error() {
    for (fault, cells) in [(NetworkFault::Swallow, 1), (NetworkFault::Stall, LARGE_CELLS)] {
        let reconnect_timeout = Duration::from_secs(2);
        let mut job = ProxiedJob::with_short_timeouts(cells, reconnect_timeout);
        let (_injection, start) = (job.proxy.inject(fault), Instant::now());
        let error = job.trainer.step().unwrap_err();
        assert!(start.elapsed() < reconnect_timeout + NOTICED_WITHIN, "{:?}", start.elapsed());
        let (line, shard) = (error.to_string(), format!("shard 0 ({})", job.proxy.address()));
        assert!(line.starts_with(&shard) && line.contains("silent for"), "{line}");
        assert_eq!(error.severity(), Severity::Transient);
    }
}

#[test]
fn a_delay_slows_both_directions_and_breaks_nothing() {
    let (mut job, delay) = (ProxiedJob::new(), Duration::from_millis(50));
    let (_delay, start) = (job.proxy.inject(NetworkFault::Delay(delay)), Instant::now());
    job.trainer.pull().unwrap();
    assert!(start.elapsed() >= 2 * delay);
    assert_eq!(job.trainer.client.stats(), Stats::default());
}

#[test]
fn a_fault_that_meets_no_byte_has_not_fired() {
    let mut job = ProxiedJob::new();
    let flip = job.proxy.inject(NetworkFault::Flip { direction: ToServer, after: 1 << 20, bit: 0 });
    job.trainer.step().unwrap();
    assert_eq!(flip.fired_at(), None);
}

#[test]
fn the_counters_show_two_restarts_and_a_damaged_frame_and_otherwise_nothing() {
    let mut clean = ProxiedJob::new();
    let expected = clean.trainer.bits_after(7);
    assert_eq!(clean.trainer.client.stats(), Stats::default());

    let (mut job, start) = (ProxiedJob::new(), Instant::now());
    for steps in [3, 5] {
        job.trainer.bits_after(steps);
        job.restart_shard();
        job.trainer.pull().unwrap();
    }
    let _flip = job.proxy.inject(NetworkFault::Flip { direction: ToClient, after: 0, bit: 0 });
    job.trainer.pull().unwrap();
    assert_eq!(job.trainer.bits_after(7), expected);

    let stats = job.trainer.client.stats();
    assert_eq!((stats.shard_restarts, stats.damaged_frames, stats.reconnects), (2, 1, 3));
    // The only checkpoint is that of step 0.
    assert_eq!((stats.replayed_steps, stats.restarts), (3 + 5, 0));
    // A link waits at least 5 ms before it dials again.
    assert!((Duration::from_millis(15)..start.elapsed()).contains(&stats.time_lost), "{stats:?}");
}
