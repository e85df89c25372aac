//! A real shard and client, with a disk that the test holds up.

use std::io;
use std::sync::Mutex;
use std::time::Duration;

use outrigger_disk::{Files, Listing, NewFile, StoredFile};
use outrigger_transport::TransportKind;

use super::disk::DiskThread;
use super::*;
use crate::fixtures::{MemoryFiles, initial_store, job};
use crate::status::Stage;
use crate::storage::{CheckpointFolder, DiskDone, DiskTask};
use crate::store::{Allocator, KEY_LEN, SavedRows, key_of};
use crate::{
    Client, ClientOptions, FailureKind, Gradient, Init, Job, Optimizer, Origin, Period, SERVICE,
    Severity, Shape, Table,
};

/// A folder in memory that calls a hook before it creates a file. The hook may block or fail.
struct HookedFiles<Hook> {
    files: MemoryFiles,
    before_create: Hook,
}

fn options() -> Options {
    Options::new(TransportKind::Tcp.open().unwrap(), SERVICE)
}

/// A pserver with one shard whose folder is `files`, and a client for its rank 0.
fn pserver_on(files: impl Files + 'static, options: &Options) -> (Pserver, Client) {
    let unused = tempfile::tempdir().unwrap();
    let mut pserver =
        Pserver::bind(&"127.0.0.1:0".parse().unwrap(), 1, unused.path(), options).unwrap();
    pserver.shards[0].files = Arc::new(files);
    let client_options = ClientOptions::new(vec![pserver.addresses()[0].into()], 0);
    (pserver, Client::connect(&client_options, options).unwrap())
}

impl<Hook: Fn(&str) -> io::Result<()> + Send + Sync> Files for HookedFiles<Hook> {
    fn create(&self, name: &str) -> io::Result<Box<dyn NewFile>> {
        (self.before_create)(name)?;
        self.files.create(name)
    }
    fn path(&self) -> &Path {
        Path::new("hooked")
    }
    fn list(&self) -> io::Result<Listing> {
        self.files.list()
    }
    fn subfolder(&self, name: &str) -> Arc<dyn Files> {
        self.files.subfolder(name)
    }
    fn open(&self, name: &str) -> io::Result<Arc<dyn StoredFile>> {
        self.files.open(name)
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

    let (files, gate) = (MemoryFiles::default(), Arc::new(Mutex::new(())));
    let disk_gate = gate.clone();
    let before_create = move |name: &str| {
        if name.ends_with(".rows") {
            let _passed = disk_gate.lock();
        }
        Ok(())
    };
    let (mut pserver, mut client) =
        pserver_on(HookedFiles { files: files.clone(), before_create }, &options());
    let monitor = pserver.monitors().remove(0);
    let optimizer = Optimizer::Adagrad { rate: 2.0, epsilon: 1e-20, initial_accumulator: 3.0 };
    let shape = Shape::Sparse { width: WIDTH as u32, rows: None };
    let table = Table::new("e", shape, Init::Constant(0.0), optimizer);
    let job = Job { checkpoint_period: Period::Exactly(PERIOD), ..Job::new(1, vec![table]) };

    let closed = gate.lock().unwrap();
    let serving = thread::spawn(|| pserver.run());
    let training = thread::spawn(move || {
        client.join(&job).unwrap();
        for step in 0..2 * PERIOD - 1 {
            // Old rows are pushed from the last one down, so each changes before its turn to be copied.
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
    assert!(status.step.is_some_and(|step| step > PERIOD + 10), "steps did not go on: {status:?}");
    // This allows 32 MiB of copies and the buffers of a step. A copy of the table would take 98 MiB.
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

#[test]
fn a_hung_disk_ends_the_pserver_and_its_trainer_although_its_thread_never_returns() {
    let mut options = options();
    options.reconnect_timeout = Duration::from_secs(2);
    let (release, released) = mpsc::channel::<()>();
    let released = Mutex::new(released);
    let before_create = move |_: &str| released.lock().unwrap().recv().map_err(io::Error::other);
    let files = HookedFiles { files: MemoryFiles::default(), before_create };
    let (pserver, mut client) = pserver_on(files, &options);
    let serving = thread::spawn(|| pserver.run());

    let heard = client.join(&job()).unwrap_err();
    let own = serving.join().unwrap().unwrap_err();
    assert_eq!((heard.kind(), heard.origin()), (FailureKind::Timeout, Some(Origin::Shard(0))));
    assert_eq!((own.kind(), own.origin()), (FailureKind::Timeout, None));
    assert!(own.to_string().contains("\"hooked\": its disk has not answered for 2s"), "{own}");
    assert_eq!(heard.to_string(), own.to_string());
    drop(release);
}

#[test]
fn a_panic_in_one_shard_ends_the_whole_pserver() {
    let (folder, options) = (tempfile::tempdir().unwrap(), options());
    let mut pserver =
        Pserver::bind(&"127.0.0.1:0".parse().unwrap(), 2, folder.path(), &options).unwrap();
    let before_create = |_: &str| -> io::Result<()> { panic!("a planted bug") };
    let files = HookedFiles { files: MemoryFiles::default(), before_create };
    pserver.shards[1].files = Arc::new(files);
    let shards = pserver.addresses().into_iter().map(Into::into).collect();
    let mut client = Client::connect(&ClientOptions::new(shards, 0), &options).unwrap();
    // The client keeps shard 0 alive, and waits for shard 1 for longer than this test does.
    thread::spawn(move || client.join(&job()));
    let (sender, has_panicked) = mpsc::channel();
    thread::spawn(move || {
        sender.send(panic::catch_unwind(AssertUnwindSafe(|| pserver.run())).is_err())
    });
    assert_eq!(has_panicked.recv_timeout(Duration::from_secs(45)), Ok(true));
}

#[test]
fn after_a_failed_append_the_disk_writes_no_checkpoint_that_would_lack_rows() {
    let has_failed = AtomicBool::new(false);
    let fail_once = move |_: &str| match has_failed.swap(true, Ordering::Relaxed) {
        false => Err(io::ErrorKind::StorageFull.into()),
        true => Ok(()),
    };
    let files = MemoryFiles::default();
    let hooked = HookedFiles { files: files.clone(), before_create: fail_once };
    let folder = CheckpointFolder::new(
        crate::storage::VisibleFolders::alone(Arc::new(hooked)),
        Default::default(),
        0,
    );
    let waker = Poller::new().unwrap().waker();
    let disk = DiskThread::for_own_folder(folder, Allocator::default(), options(), waker).unwrap();

    let mut snapshot = initial_store().snapshot().unwrap();
    snapshot.rows = SavedRows::InFiles(1);
    disk.submit(DiskTask::Append { version: 0, groups: Vec::new() });
    disk.submit(DiskTask::Write(snapshot));
    disk.finish(&CallClock::default(), || Duration::MAX);
    assert!(files.lock().is_empty());
}

#[test]
fn a_pserver_reports_its_own_first_failure_rather_than_one_that_it_heard_of() {
    let failure = |cause: &str, origin| {
        let (severity, kind) = (Severity::Fatal, FailureKind::Other);
        Err(Error::Aborted { cause: cause.into(), severity, kind, origin })
    };
    let heard = failure("heard", Some(Origin::Rank(0)));
    let results = [heard, Ok(Outcome::Stopped), failure("first", None), failure("second", None)];
    assert_eq!(combine_results(results.into_iter()).unwrap_err().to_string(), "first");
}
