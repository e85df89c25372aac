//! Runs the real binary, and finds the processes that it starts.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};
use std::{fs, io, thread};

use tempfile::TempDir;

/// How long any one wait may take before the test fails.
const TIMEOUT: Duration = Duration::from_secs(45);

/// A command that runs the built binary, without the developer's own token and log filter.
pub fn outrigger(arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_outrigger"));
    command.args(arguments.split(' ')).env_remove("OUTRIGGER_TOKEN").env_remove("OUTRIGGER_LOG");
    command.env("OUTRIGGER_TOKEN_DIR", env!("CARGO_TARGET_TMPDIR"));
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

/// A `TMPDIR` for `demo` or `drill`. Its name is on the command line of every process that they start.
pub struct Scratch(TempDir);

impl Scratch {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub fn outrigger(&self, arguments: &str) -> Command {
        let mut command = outrigger(arguments);
        command.env("TMPDIR", self.0.path());
        command
    }

    pub fn processes(&self, word: &str) -> Vec<u32> {
        processes_with(&[self.0.path().to_str().unwrap(), word])
    }

    #[track_caller]
    pub fn assert_clean(&self) {
        assert_eq!(self.processes(""), [0; 0]);
        assert_eq!(self.0.path().read_dir().unwrap().count(), 0);
    }
}

/// A process that is killed when the test ends.
pub struct Watched {
    pub process: Child,
    pub log: Receiver<String>,
}

/// The exit status and the output of a process that has ended.
pub struct Ending {
    pub status: Option<i32>,
    pub stdout: String,
    /// The lines that had not been read before.
    pub log: Vec<String>,
}

impl Watched {
    pub fn start(command: &mut Command) -> Self {
        let mut process = command.spawn().unwrap();
        let stderr = BufReader::new(process.stderr.take().unwrap());
        let (sender, log) = mpsc::channel();
        thread::spawn(move || stderr.lines().try_for_each(|line| sender.send(line.unwrap())));
        Self { process, log }
    }

    pub fn end(mut self) -> Ending {
        let status = eventually("the process to exit", || self.process.try_wait().unwrap()).code();
        let stdout = self.process.stdout.take().map(|pipe| io::read_to_string(pipe).unwrap());
        Ending { status, stdout: stdout.unwrap_or_default(), log: self.log.iter().collect() }
    }
}

impl Drop for Watched {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}

impl Ending {
    /// Asserts that the process succeeded, and parses its stdout.
    #[track_caller]
    pub fn json(&self) -> serde_json::Value {
        assert_eq!(self.status, Some(0), "{:?}", self.log);
        serde_json::from_str(&self.stdout).unwrap()
    }

    /// Asserts the exit status, and that the last log line is an error that holds `words`.
    #[track_caller]
    pub fn assert_failed(&self, status: i32, words: &str) {
        let last = self.log.last().map_or("", String::as_str);
        assert!(last.starts_with("error: ") && last.contains(words), "{:?}", self.log);
        assert_eq!(self.status, Some(status), "{last}");
    }
}

pub fn run(command: &mut Command) -> Ending {
    Watched::start(command).end()
}

/// Calls `check` until it returns a value. Panics after [`TIMEOUT`], and names `what` it waited
/// for.
#[track_caller]
pub fn eventually<T>(what: &str, mut check: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + TIMEOUT;
    while Instant::now() < deadline {
        if let Some(found) = check() {
            return found;
        }
        thread::sleep(Duration::from_millis(2));
    }
    panic!("gave up waiting for {what}");
}

/// The live processes whose command lines hold all of `words`. One must be unique to the test.
pub fn processes_with(words: &[&str]) -> Vec<u32> {
    let entries = fs::read_dir("/proc").unwrap().flatten();
    let ids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    let matches = |line: String| words.iter().all(|word| line.contains(word));
    ids.filter(|id| fs::read_to_string(format!("/proc/{id}/cmdline")).is_ok_and(matches)).collect()
}

/// Sends the signal `name` to process `id`, and returns whether the process was still there.
pub fn signal(name: &str, id: u32) -> bool {
    Command::new("sh").arg("-c").arg(format!("kill -{name} {id}")).status().unwrap().success()
}
