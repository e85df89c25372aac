//! A real shard and client, with a disk that the test holds up.

use std::io::{self, Read};
use std::time::Duration;

use outrigger_transport::TransportKind;

use super::*;
use crate::checkpoint::{DiskDone, DiskTask, Files, NewFile};
use crate::fixtures::MemoryFiles;
use crate::status::Stage;
use crate::store::{Allocator, KEY_LEN, key_of};
use crate::{Client, ClientOptions, Gradient, Init, Job, Optimizer, Period, SERVICE, Shape, Table};

/// Begins no row file while the gate is locked.
struct Gated {
    files: MemoryFiles,
    gate: Arc<Mutex<()>>,
}

impl Files for Gated {
    fn create(&self, name: &str) -> io::Result<Box<dyn NewFile>> {
        let _open = name.ends_with(".rows").then(|| self.gate.lock());
        self.files.create(name)
    }
    fn names(&self) -> io::Result<Vec<String>> {
        self.files.names()
    }
    fn open(&self, name: &str) -> io::Result<Box<dyn Read>> {
        self.files.open(name)
    }
    fn len(&self, name: &str) -> io::Result<u64> {
        self.files.len(name)
    }
    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        self.files.rename(from, to)
    }
    fn remove(&self, name: &str) -> io::Result<()> {
        self.files.remove(name)
    }
    fn sync(&self) -> io::Result<()> {
        self.files.sync()
    }
}

#[test]
fn keys_that_pour_in_during_a_slow_checkpoint_reach_neither_it_nor_past_the_memory_bound() {
    const WIDTH: usize = 512;
    const PERIOD: u64 = 100;
    const BATCH: u64 = 250;
    const ROW_BYTES: u64 = 4 * (KEY_LEN + 2 * WIDTH) as u64;

    let options = Options::new(TransportKind::Tcp.open().unwrap(), SERVICE);
    let (folder, files, gate) =
        (tempfile::tempdir().unwrap(), MemoryFiles::default(), Arc::default());
    let mut pserver =
        Pserver::bind(&"127.0.0.1:0".parse().unwrap(), 1, folder.path(), &options).unwrap();
    let gated = Gated { files: files.clone(), gate: Arc::clone(&gate) };
    pserver.shards[0].folder = CheckpointFolder::new(gated, "gated".into());
    let (shards, monitor) = (vec![pserver.addresses()[0].into()], pserver.monitors().remove(0));
    let mut client = Client::connect(&ClientOptions::new(shards, 0), &options).unwrap();
    let optimizer = Optimizer::Adagrad { rate: 2.0, epsilon: 1e-20, initial_accumulator: 3.0 };
    let shape = Shape::Sparse { width: WIDTH as u32, rows: None };
    let table = Table::new("e", shape, Init::Constant(0.0), optimizer);
    let job = Job { checkpoint_period: Period::Exactly(PERIOD), ..Job::new(1, vec![table]) };

    let closed = gate.lock().unwrap();
    let serving = thread::spawn(|| pserver.run());
    let training = thread::spawn(move || {
        client.join(&job).unwrap();
        for step in 0..2 * PERIOD - 1 {
            // From the last row down, so that each old one changes before it would have been copied.
            let old = (step >= PERIOD).then(|| 2 * PERIOD - 1 - step);
            let batches = old.into_iter().chain([step]);
            let keys: Vec<_> = batches.flat_map(|at| at * BATCH..(at + 1) * BATCH).collect();
            let gradient = client.pool().copy(&vec![1.0f32; WIDTH * keys.len()]).unwrap();
            let gradient = Gradient::Rows(0, client.route(&keys).unwrap(), gradient);
            client.push(vec![gradient], 1, Vec::new).unwrap();
            client.pull(&[]).unwrap();
        }
        client.finish(Vec::new).unwrap();
        client.goodbye();
    });
    let deadline = Instant::now() + Duration::from_secs(90);
    while monitor.latest().stage != Stage::Saving {
        assert!(Instant::now() < deadline, "{:?}", monitor.latest());
        thread::sleep(Duration::from_millis(5));
    }
    let status = monitor.latest();
    assert!(status.step > Some(PERIOD + 10), "steps did not go on: {status:?}");
    // 32 MiB of copies, and the buffers of a step. A second copy of the table would be 98.
    assert!(status.memory < status.rows[0].1 * ROW_BYTES + (48 << 20), "{status:?}");
    drop(closed);
    training.join().unwrap();
    assert_eq!(serving.join().unwrap().unwrap(), Outcome::Finished);

    let loaded = files.folder().perform(DiskTask::Load(PERIOD), &Allocator::default()).unwrap();
    let DiskDone::Loaded { store, .. } = loaded else { unreachable!() };
    let [rows, _] = store.sparse(0).unwrap().sets();
    let after_one_update = [[-1.0; WIDTH], [4.0; WIDTH]].concat();
    let mut keys: Vec<_> = (0..rows.len()).map(|row| key_of(rows.get(row))).collect();
    keys.sort_unstable();
    assert!(keys.into_iter().eq(0..PERIOD * BATCH));
    assert!((0..rows.len()).all(|row| rows.get(row)[KEY_LEN..] == after_one_update));
}
