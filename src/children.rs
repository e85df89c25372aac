//! Runs more processes of this same binary, and reports what they log and how they end.
//!
//! None outlives this process, however it ends: dropping [`Children`] kills them, and if that never
//! happens the kernel does.

use std::ffi::OsStr;
use std::io::{self, BufRead, BufReader, Read};
use std::marker::PhantomData;
use std::os::unix::process::ExitStatusExt;
use std::process::{self, ExitStatus, Stdio};
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;
use std::time::{Duration, Instant};

use outrigger_transport::{Address, Secret, Severity};

use crate::flags::TOKEN_VARIABLE;
use crate::logging::{ChildLine, FILTER_VARIABLE, Format};
use crate::subprocess::{await_stop, own_binary, signal};
use outrigger_cluster::Failure;
use outrigger_cluster::threads;

/// Ample even on an emulated machine.
const START_TIMEOUT: Duration = Duration::from_secs(60);

/// Names one of the [`Children`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ChildId(usize);

/// What a child did. A child's lines all come before its end.
pub enum News {
    /// What it logged, without the time and the level, and when.
    Line { child: ChildId, text: String, at: Instant },
    /// It exited with status 0, or was killed by [`Children::kill`].
    Ended(ChildId),
}

enum Notice {
    Line(ChildId, String),
    Closed { child: ChildId, stdout: String },
    Interrupted,
}

/// Processes that share a token of their own.
pub struct Children {
    /// `None` if they have ours.
    token: Option<String>,
    children: Vec<Child>,
    sender: Sender<Notice>,
    notices: Receiver<Notice>,
    /// The kernel kills a child when the *thread* that started it ends, so this stays on one.
    not_send: PhantomData<*const ()>,
}

struct Child {
    name: String,
    process: process::Child,
    killed: bool,
    last_line: String,
    address: Option<Address>,
    /// Set when it has ended.
    stdout: Option<String>,
}

impl Children {
    pub fn new() -> Self {
        Self::with_token(Some(Secret::random_token()))
    }

    /// Processes that inherit this one's token variable, to reach the same peers.
    pub fn with_our_token() -> Self {
        Self::with_token(None)
    }

    fn with_token(token: Option<String>) -> Self {
        let (sender, notices) = mpsc::channel();
        Self { token, children: Vec::new(), sender, notices, not_send: PhantomData }
    }

    /// Their own token, if they have one.
    pub fn secret(&self) -> Option<Secret> {
        self.token.as_ref().map(Secret::new)
    }

    /// A function that makes [`next`](Self::next) fail, from any thread.
    pub fn interrupter(&self) -> impl FnOnce() + Send + use<> {
        let sender = self.sender.clone();
        move || drop(sender.send(Notice::Interrupted))
    }

    /// Starts `outrigger ARGUMENTS…`. Failures call it `name`.
    pub fn spawn(
        &mut self,
        name: &str,
        arguments: impl IntoIterator<Item: AsRef<OsStr>>,
    ) -> Result<ChildId, Failure> {
        let start = || {
            let mut command = own_binary();
            command.args(arguments).env(FILTER_VARIABLE, "info");
            command.envs(self.token.iter().map(|token| (TOKEN_VARIABLE, token)));
            command.stdout(Stdio::piped()).spawn()
        };
        let mut process = start().map_err(Failure::cannot(format_args!("start {name}")))?;
        let (stdout, stderr) = process.stdout.take().zip(process.stderr.take()).expect("piped");
        let (child, sender) = (ChildId(self.children.len()), self.sender.clone());
        let (name, last_line) = (name.to_owned(), "it logged nothing".to_owned());
        self.children.push(Child {
            name,
            process,
            killed: false,
            last_line,
            address: None,
            stdout: None,
        });
        threads::spawn("relay", move || forward(child, stdout, stderr, &sender))?;
        Ok(child)
    }

    /// Waits until `child` has logged where it listens. Other news is dropped meanwhile.
    pub fn address_of(&mut self, child: ChildId) -> Result<Address, Failure> {
        let deadline = Instant::now() + START_TIMEOUT;
        loop {
            if let Some(address) = &self.children[child.0].address {
                return Ok(address.clone());
            }
            self.next(child, deadline)?;
        }
    }

    /// Sends SIGKILL, waits until the process is gone, and says whether that is what ended it.
    pub fn kill(&mut self, child: ChildId) -> Result<bool, Failure> {
        let Child { name, process, killed, .. } = &mut self.children[child.0];
        let status = process.kill().and_then(|()| process.wait());
        let status = status.map_err(Failure::cannot(format_args!("kill {name}")))?;
        *killed = status.signal() == Some(libc::SIGKILL);
        Ok(*killed)
    }

    /// Sends SIGSTOP, waits until the process has stopped or ended, and says which.
    pub fn stop(&mut self, child: ChildId) -> Result<bool, Failure> {
        let Child { name, process, .. } = &mut self.children[child.0];
        let stopped =
            signal(process, libc::SIGSTOP).and_then(|sent| Ok(sent && await_stop(process)?));
        stopped.map_err(Failure::cannot(format_args!("stop {name}")))
    }

    /// Sends SIGCONT.
    pub fn resume(&mut self, child: ChildId) -> Result<(), Failure> {
        let Child { name, process, .. } = &mut self.children[child.0];
        let sent = signal(process, libc::SIGCONT);
        sent.map(drop).map_err(Failure::cannot(format_args!("resume {name}")))
    }

    /// Whether [`next`](Self::next) has reported its end.
    pub fn has_ended(&self, child: ChildId) -> bool {
        self.children[child.0].stdout.is_some()
    }

    /// What the child printed. It is empty until the child has ended.
    pub fn stdout(&self, child: ChildId) -> &str {
        self.children[child.0].stdout.as_deref().unwrap_or_default()
    }

    /// The next news of any child. Fails if one has failed, or names `awaited` at the deadline.
    pub fn next(&mut self, awaited: ChildId, deadline: Instant) -> Result<News, Failure> {
        let news = if Instant::now() < deadline { self.poll(deadline)? } else { None };
        news.ok_or_else(|| self.overdue(awaited))
    }

    /// The same, but with `None` if there is no news by `until`.
    pub fn poll(&mut self, until: Instant) -> Result<Option<News>, Failure> {
        match self.notices.recv_timeout(until.saturating_duration_since(Instant::now())) {
            Ok(Notice::Line(id, line)) => {
                let child = &mut self.children[id.0];
                tracing::debug!("{}: {line}", child.name);
                let line = ChildLine::parse(&line, Format::Text);
                child.address = child.address.take().or_else(|| line.address());
                child.last_line.clone_from(&line.text);
                let at = line.written_at().unwrap_or_else(Instant::now);
                Ok(Some(News::Line { child: id, text: line.text, at }))
            }
            Ok(Notice::Closed { child, stdout }) => {
                self.children[child.0].reap(stdout).map(|()| Some(News::Ended(child)))
            }
            Ok(Notice::Interrupted) => Err(Failure::new(Severity::Transient, "interrupted")),
            Err(_) => Ok(None),
        }
    }

    /// The failure of having waited too long for `child`.
    pub fn overdue(&self, child: ChildId) -> Failure {
        let Child { name, last_line, .. } = &self.children[child.0];
        let line = format_args!("gave up waiting for {name}; its last line: {last_line}");
        Failure::new(Severity::Transient, line)
    }
}

impl Drop for Children {
    fn drop(&mut self) {
        for child in &mut self.children {
            // A child that was already reaped is not signalled, so its id cannot be another's.
            let _ = child.process.kill().and_then(|()| child.process.wait());
        }
    }
}

impl Child {
    /// Our commands close their pipes only by exiting, so this does not wait long.
    fn reap(&mut self, stdout: String) -> Result<(), Failure> {
        let Self { name, process, last_line, .. } = self;
        let status = process.wait().map_err(Failure::cannot(format_args!("wait for {name}")))?;
        if !status.success() && !self.killed {
            let line = format_args!("{name} ended with {status}; its last line: {last_line}");
            return Err(Failure::new(severity(status), line));
        }
        self.stdout = Some(stdout);
        Ok(())
    }
}

fn severity(status: ExitStatus) -> Severity {
    match status.code() {
        Some(2) => Severity::Usage,
        Some(3) => Severity::Fatal,
        _ => Severity::Transient,
    }
}

/// Reads both pipes to their ends, so that the child never blocks on a full one.
fn forward(child: ChildId, stdout: impl Read + Send, stderr: impl Read, sender: &Sender<Notice>) {
    let stdout = thread::scope(|scope| {
        let stdout = thread::Builder::new().spawn_scoped(scope, || io::read_to_string(stdout));
        for line in BufReader::new(stderr).split(b'\n').map_while(Result::ok) {
            let _ = sender.send(Notice::Line(child, String::from_utf8_lossy(&line).into()));
        }
        stdout.ok()?.join().ok()?.ok()
    });
    let _ = sender.send(Notice::Closed { child, stdout: stdout.unwrap_or_default() });
}
