//! A job's folder, and its nodes.

use std::fs;
use std::io::{self, BufRead, BufReader};
use std::path::PathBuf;
use std::process::{Child, Command};
use std::sync::atomic::{AtomicU8, Ordering};
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, LazyLock, Mutex};
use std::thread::{self, JoinHandle};

use tempfile::TempDir;

use crate::watched::{self, Ending, eventually};

pub const MODEL: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/logistic.toml");
/// The step at which a [`Node`] usually stops reading its log. The step is past the second checkpoint.
const HELD_AT: u64 = 120;

/// The model of two trainers that nothing has disturbed.
pub static UNDISTURBED: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let job = Job::new();
    job.run("--num_trainers 2").json();
    job.model()
});

/// The folder and the loopback hosts of one job.
pub struct Job {
    folder: TempDir,
    /// Loopback addresses that no other test uses, so that their ports are free.
    pub hosts: [String; 2],
}

/// One `launch`, which is killed when the test ends.
///
/// Its log is not read past step 120 until it is released. The pipes then fill long before the last
/// step, so a fault cannot come too late.
pub struct Node {
    pub process: Child,
    log: Arc<Mutex<Vec<String>>>,
    /// Dropping this sender lets the reader go on past [`HELD_AT`].
    hold: Option<Sender<()>>,
    reader: Option<JoinHandle<()>>,
}

impl Job {
    pub fn new() -> Self {
        static HOSTS: AtomicU8 = AtomicU8::new(1);
        let [low, high, ..] = std::process::id().to_le_bytes();
        let host = |()| format!("127.{}.{low}.{}", high | 1, HOSTS.fetch_add(1, Ordering::Relaxed));
        let job = Self { folder: TempDir::new().unwrap(), hosts: [(); 2].map(host) };
        let row = |row: u32| format!("{},i{},{}\n", row % 17, row % 31, row % 31 % 2);
        job.write(
            "data.csv",
            &format!("age,item,label\n{}", (0..4000).map(row).collect::<String>()),
        );
        job.write("hosts", &job.hosts.join("\n"));
        job
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn write(&self, name: &str, text: &str) {
        fs::write(self.path(name), text).unwrap();
    }

    pub fn model(&self) -> Vec<u8> {
        fs::read(self.path("out/model.safetensors")).unwrap()
    }

    #[track_caller]
    pub fn assert_same_bits(&self) {
        assert!(self.model() == *UNDISTURBED, "the model differs from an undisturbed run's");
    }

    /// A `launch` command, which with two trainers takes 2,000 steps. `line` holds flags, and
    /// variables as `NAME=value`.
    pub fn command(&self, line: &str) -> Command {
        let mut command = watched::outrigger(
            "launch --train_data data.csv --num_passes 1 --batch_size 1 \
             --saving_period_by_batches 50 --log_period 1 --json",
        );
        command.args(["--config", MODEL, "--save_dir"]).arg(self.path("out"));
        command.current_dir(&self.folder).env_clear();
        command.env("OUTRIGGER_TOKEN_DIR", env!("CARGO_TARGET_TMPDIR"));
        for word in line.split_whitespace() {
            match word.split_once('=').filter(|_| !word.starts_with('-')) {
                Some((name, value)) => command.env(name, value),
                None => command.arg(word),
            };
        }
        command
    }

    pub fn start(&self, line: &str) -> Node {
        self.spawn(HELD_AT, line)
    }

    fn spawn(&self, held_at: u64, line: &str) -> Node {
        let mut process = self.command(line).spawn().unwrap();
        let lines = BufReader::new(process.stderr.take().unwrap()).lines().map(Result::unwrap);
        let (log, (hold, released)) = (Arc::new(Mutex::new(Vec::new())), mpsc::channel());
        let shared = log.clone();
        let reader = thread::spawn(move || {
            for line in lines {
                let is_held = shows_step(&line, held_at);
                shared.lock().unwrap().push(line);
                if is_held {
                    let _ = released.recv();
                }
            }
        });
        Node { process, log, hold: Some(hold), reader: Some(reader) }
    }

    /// Starts a node, and returns once it has logged step 120.
    pub fn start_held(&self, line: &str) -> Node {
        self.start_held_at(HELD_AT, line)
    }

    pub fn start_held_at(&self, step: u64, line: &str) -> Node {
        let node = self.spawn(step, line);
        node.await_line(|line| shows_step(line, step));
        node
    }

    pub fn run(&self, line: &str) -> Ending {
        self.start(line).end()
    }

    /// The job's live processes whose command lines hold `word`.
    pub fn processes(&self, word: &str) -> Vec<u32> {
        watched::processes_with(&[self.path("out").to_str().unwrap(), word])
    }

    #[track_caller]
    pub fn process(&self, word: &str) -> u32 {
        let found = self.processes(word);
        assert_eq!(found.len(), 1, "processes with {word}");
        found[0]
    }

    #[track_caller]
    pub fn signal(&self, name: &str, word: &str) {
        assert!(watched::signal(name, self.process(word)));
    }
}

fn shows_step(line: &str, step: u64) -> bool {
    line.contains(&format!("step={step} ")) || line.contains(&format!("\"step\":{step},"))
}

impl Node {
    #[track_caller]
    pub fn await_hold(&self) {
        self.await_line(|line| shows_step(line, HELD_AT));
    }

    #[track_caller]
    pub fn await_line(&self, is_wanted: impl Fn(&str) -> bool) -> String {
        eventually("a line", || {
            let has_ended = self.reader.as_ref().is_some_and(JoinHandle::is_finished);
            let log = self.log.lock().unwrap();
            let found = log.iter().find(|line| is_wanted(line)).cloned();
            assert!(found.is_some() || !has_ended, "the log ended with {:?}", log.last());
            found
        })
    }

    pub fn release(&mut self) {
        self.hold = None;
    }

    pub fn signal(&self, name: &str) {
        assert!(watched::signal(name, self.process.id()));
    }

    /// Waits for the node to exit. The result holds the whole log, including the lines already
    /// read.
    pub fn end(mut self) -> Ending {
        self.release();
        let status = eventually("launch to exit", || self.process.try_wait().unwrap()).code();
        let stdout = io::read_to_string(self.process.stdout.take().unwrap()).unwrap();
        self.reader.take().unwrap().join().unwrap();
        Ending { status, stdout, log: self.log.lock().unwrap().clone() }
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}

pub fn end_all<const N: usize>(mut nodes: [Node; N]) -> [Ending; N] {
    nodes.iter_mut().for_each(Node::release);
    nodes.map(Node::end)
}

/// The number of log lines that hold `words`.
pub fn count(ending: &Ending, words: &str) -> usize {
    ending.log.iter().filter(|line| line.contains(words)).count()
}
