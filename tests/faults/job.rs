//! Starts, watches and signals the processes of one job.
//!
//! Rank 0 logs each step into a small pipe that only the test empties. So the job is never more
//! than a few dozen steps past the last line read, and a fault cannot come too late.

#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicU8, Ordering};
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::{Duration, Instant};

use tempfile::TempDir;

/// How long any one wait may take before the test fails.
const TIMEOUT: Duration = Duration::from_secs(90);
pub const MODEL: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/ctr.toml");

/// Names one process of a test's job.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Role {
    Shard(usize),
    Rank(usize),
    /// A trainer whose rank another has taken.
    Replaced,
    /// A second process with shard 0's command.
    DuplicateShard,
    /// A process that is not part of the job. By default it is a second rank 0, with a folder of
    /// its own.
    Outsider,
}

/// The folder and the processes of one job. Dropping it kills the processes.
pub struct Job {
    folder: TempDir,
    /// A loopback address that no other test uses, so that its ports are free.
    host: String,
    pub shards: usize,
    trainers: usize,
    /// The flags of every trainer. They name the data, and override the usual ones.
    flags: String,
    /// The flags of every pserver and trainer.
    pub common_flags: String,
    /// The environment variables of every command.
    pub variables: Vec<(String, String)>,
    /// Each running process, and the path of its log file.
    processes: BTreeMap<Role, (Child, PathBuf)>,
    /// The number of processes started so far, which numbers their log files.
    started: usize,
    /// Rank 0's log lines, which come through the small pipe.
    rank_0_log: Option<Receiver<String>>,
    last_line: String,
}

impl Job {
    pub fn new(shards: usize, trainers: usize) -> Self {
        static JOBS: AtomicU8 = AtomicU8::new(1);
        let [low, high, ..] = std::process::id().to_le_bytes();
        let host = format!("127.{}.{low}.{}", high | 1, JOBS.fetch_add(1, Ordering::Relaxed));
        let (folder, processes) = (TempDir::new().unwrap(), BTreeMap::new());
        let job = Self {
            folder,
            host,
            shards,
            trainers,
            flags: "--train_data data.csv".into(),
            common_flags: String::new(),
            variables: Vec::new(),
            processes,
            started: 0,
            rank_0_log: None,
            last_line: String::new(),
        };
        let row = |row: u32| {
            format!("{},u{},i{},{}\n", row % 17, row * 7 % 101, row % 31, (row % 31 + row % 3) % 2)
        };
        fs::write(
            job.data(),
            format!("age,user,item,label\n{}", (0..2400).map(row).collect::<String>()),
        )
        .unwrap();
        job
    }

    pub fn started(shards: usize, trainers: usize) -> Self {
        let mut job = Self::new(shards, trainers);
        job.start_all();
        job
    }

    /// A job of two trainers, with `model` as the text of their model file.
    pub fn with_model(shards: usize, model: &str, flags: &str) -> Self {
        let mut job = Self::new(shards, 2);
        fs::write(job.folder.path().join("model.toml"), model).unwrap();
        job.flags = format!("--config model.toml {flags}");
        job
    }

    /// Starts a job of two trainers and two shards, with `model` as the text of its model file.
    pub fn started_with_model(model: &str, flags: &str) -> Self {
        let mut job = Self::with_model(2, model, flags);
        job.start_all();
        job
    }

    pub fn start_all(&mut self) {
        self.roles().into_iter().for_each(|role| self.start(role));
    }

    /// Starts the job again with one more shard. The new pserver starts last, since it would otherwise
    /// take a stopped one's folder.
    pub fn start_with_another_shard(&mut self) {
        for role in (0..self.shards).map(Role::Shard) {
            self.start(role);
            eventually(|| self.log(role).contains("this is shard").then_some(()));
        }
        self.shards += 1;
        self.start(Role::Shard(self.shards - 1));
        (0..self.trainers).for_each(|rank| self.start(Role::Rank(rank)));
    }

    pub fn roles(&self) -> Vec<Role> {
        (0..self.shards).map(Role::Shard).chain((0..self.trainers).map(Role::Rank)).collect()
    }

    pub fn address(&self, shard: usize) -> String {
        format!("{}:{}", self.host, 7164 + shard)
    }

    pub fn host(&self) -> &str {
        &self.host
    }

    pub fn id(&self, role: Role) -> u32 {
        self.processes[&role].0.id()
    }

    /// What any process but rank 0 has logged so far.
    pub fn log(&self, role: Role) -> String {
        fs::read_to_string(&self.processes[&role].1).unwrap()
    }

    /// A command in the job's folder.
    pub fn outrigger(&self, arguments: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_outrigger"));
        command.args(arguments.split_whitespace()).stdin(Stdio::null());
        command.current_dir(&self.folder).env_remove("OUTRIGGER_TOKEN").env_remove("OUTRIGGER_LOG");
        command.env("OUTRIGGER_TOKEN_DIR", env!("CARGO_TARGET_TMPDIR"));
        command.envs(self.variables.iter().cloned());
        command
    }

    pub fn pservers(&self) -> String {
        (0..self.shards).map(|shard| self.address(shard)).collect::<Vec<_>>().join(",")
    }

    pub fn data(&self) -> PathBuf {
        self.folder.path().join("data.csv")
    }

    pub fn shard_folder(&self, shard: usize) -> PathBuf {
        self.folder.path().join(format!("output/shard-{}-{}", self.host, 7164 + shard))
    }

    pub fn model(&self) -> Vec<u8> {
        fs::read(self.output("model.safetensors")).unwrap()
    }

    pub fn output(&self, name: &str) -> PathBuf {
        self.folder.path().join("output").join(name)
    }

    fn arguments(&self, role: Role) -> String {
        let pservers = self.pservers();
        let train = |rank, save_dir| {
            format!(
                "train --config {MODEL} --save_dir {save_dir} --pservers {pservers} --trainer_id {rank} \
                 --num_gradient_servers {} --num_passes 2 --batch_size 4 --saving_period_by_batches 50 --log_period 1 --json {}",
                self.trainers, self.flags
            )
        };
        match role {
            Role::Shard(shard) => {
                format!("pserver --host {} --port {} --save_dir output", self.host, 7164 + shard)
            }
            Role::Rank(rank) => train(rank, "output"),
            Role::Outsider => train(0, "elsewhere"),
            Role::DuplicateShard | Role::Replaced => self.arguments(Role::Shard(0)),
        }
    }

    pub fn start(&mut self, role: Role) {
        self.start_with(role, "");
    }

    /// Starts the process of `role` with more `flags`, which override the usual ones.
    pub fn start_with(&mut self, role: Role, flags: &str) {
        let arguments = format!("{} {} {flags}", self.arguments(role), self.common_flags);
        self.start_command(role, self.outrigger(&arguments));
    }

    pub fn start_command(&mut self, role: Role, mut command: Command) {
        self.started += 1;
        let log = self.folder.path().join(format!("{}.log", self.started));
        command.stdout(File::create(log.with_extension("json")).unwrap());
        command.stderr(File::create(&log).unwrap());
        if role == Role::Rank(0) {
            let (reader, writer) = std::io::pipe().unwrap();
            // SAFETY: the descriptor is open, and this command takes a number.
            assert!(unsafe { libc::fcntl(reader.as_raw_fd(), libc::F_SETPIPE_SZ, 4096) } > 0);
            let (sender, lines) = mpsc::sync_channel(0);
            thread::spawn(move || {
                BufReader::with_capacity(128, reader)
                    .lines()
                    .try_for_each(|line| sender.send(line.unwrap()))
            });
            self.rank_0_log = Some(lines);
            command.stderr(writer);
        }
        assert!(self.processes.insert(role, (command.spawn().unwrap(), log)).is_none());
    }

    pub fn rename(&mut self, from: Role, to: Role) {
        let process = self.processes.remove(&from).unwrap();
        self.processes.insert(to, process);
    }

    pub fn signal(&mut self, role: Role, signal: i32) {
        // SAFETY: the child has not been waited for, so the id is still its own.
        assert_eq!(unsafe { libc::kill(self.processes[&role].0.id() as i32, signal) }, 0);
    }

    pub fn kill(&mut self, role: Role) {
        let (mut process, _) = self.processes.remove(&role).unwrap();
        assert_eq!(process.try_wait().unwrap(), None, "{role:?} had exited");
        process.kill().and_then(|()| process.wait()).unwrap();
    }

    /// Kills every process that has not exited, and forgets them all.
    pub fn kill_remaining(&mut self) {
        while let Some((_, (mut process, _))) = self.processes.pop_first() {
            let _ = process.kill().and_then(|()| process.wait());
        }
    }

    /// Asks the process to stop, unless it has exited, and waits until it has.
    pub fn stop(&mut self, role: Role) {
        self.signal(role, libc::SIGTERM);
        if role == Role::Rank(0) {
            // Nobody reads its log any more, so its last line must not wait for room in the pipe.
            let lines = self.rank_0_log.take().unwrap();
            thread::spawn(move || lines.iter().count());
        }
        eventually(|| self.processes.get_mut(&role).unwrap().0.try_wait().unwrap());
        self.processes.remove(&role);
    }

    pub fn restart(&mut self, role: Role) {
        self.kill(role);
        self.start(role);
    }

    /// Reads rank 0's log until `find` returns a value for a line.
    #[track_caller]
    fn read_until<T>(&mut self, find: impl Fn(&str) -> Option<T>) -> T {
        let mut deadline = Instant::now() + TIMEOUT;
        loop {
            let time_left = deadline.saturating_duration_since(Instant::now());
            match self.rank_0_log.as_ref().unwrap().recv_timeout(time_left) {
                Ok(line) => self.last_line = line,
                Err(error) => panic!("rank 0's log: {error}, after {:?}", self.last_line),
            }
            deadline = deadline_after(&self.last_line, deadline);
            if let Some(found) = find(&self.last_line) {
                return found;
            }
        }
    }

    #[track_caller]
    pub fn wait_for(&mut self, words: &str) {
        self.read_until(|line| line.contains(words).then_some(()));
    }

    /// Waits until rank 0 logs `min_step` or a later step, and returns that step.
    #[track_caller]
    pub fn wait_for_step(&mut self, min_step: u64) -> u64 {
        self.read_until(|line| {
            line.split_once("step=")?
                .1
                .split(' ')
                .next()?
                .parse()
                .ok()
                .filter(|step| *step >= min_step)
        })
    }

    /// Waits for the process to exit, checks its status and its last log line, and returns its
    /// stdout.
    #[track_caller]
    pub fn assert_exit(&mut self, role: Role, status: i32, last_line_words: &str) -> String {
        let log = self.processes[&role].1.clone();
        if role == Role::Rank(0) {
            let lines = self.rank_0_log.take().unwrap();
            let mut deadline = Instant::now() + TIMEOUT;
            let next_line = || {
                let line =
                    lines.recv_timeout(deadline.saturating_duration_since(Instant::now())).ok()?;
                deadline = deadline_after(&line, deadline);
                Some(line)
            };
            let rest: Vec<_> = std::iter::from_fn(next_line).collect();
            fs::write(&log, rest.join("\n")).unwrap();
        }
        let found = eventually(|| self.processes.get_mut(&role).unwrap().0.try_wait().unwrap());
        self.processes.remove(&role);
        let lines = fs::read_to_string(&log).unwrap();
        let last = lines.lines().last().unwrap_or_default();
        assert!(
            found.code() == Some(status) && last.contains(last_line_words),
            "{role:?}: {found}: {last}"
        );
        fs::read_to_string(log.with_extension("json")).unwrap()
    }

    /// Waits for every process to exit 0 by itself, and gives rank 0's report.
    #[track_caller]
    pub fn finish(&mut self) -> serde_json::Value {
        let report = self.assert_exit(Role::Rank(0), 0, "");
        while let Some(&role) = self.processes.keys().next() {
            self.assert_exit(role, 0, "");
        }
        serde_json::from_str(&report).unwrap()
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        self.kill_remaining();
    }
}

/// Only a step extends a wait for rank 0, since a job that hangs keeps logging what it waits for.
fn deadline_after(line: &str, deadline: Instant) -> Instant {
    if line.contains("step=") { Instant::now() + TIMEOUT } else { deadline }
}

/// Calls `check` until it returns a value. Panics after [`TIMEOUT`].
#[track_caller]
pub fn eventually<T>(mut check: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + TIMEOUT;
    while Instant::now() < deadline {
        if let Some(found) = check() {
            return found;
        }
        thread::sleep(Duration::from_millis(2));
    }
    panic!("gave up waiting");
}
