//! Runs more processes of this same binary, and reports what they log and how they end.
//!
//! None outlives this process, however it ends: dropping [`Children`] kills them, and if that never
//! happens the kernel does.

use std::ffi::OsStr;
use std::io::{self, BufRead, BufReader, Read};
use std::marker::PhantomData;
use std::os::unix::process::{CommandExt, ExitStatusExt, parent_id};
use std::process::{self, Command, ExitStatus, Stdio};
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};
use std::{env, mem, thread};

use outrigger_transport::{Address, Secret, Severity};

use crate::failure::Failure;
use crate::flags::TOKEN_VARIABLE;
use crate::logging::{ChildLine, FILTER_VARIABLE, Format};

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
        thread::Builder::new()
            .spawn(move || forward(child, stdout, stderr, &sender))
            .map_err(Failure::cannot("start a thread"))?;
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
        let stopped = signal(process, libc::SIGSTOP).and_then(|sent| Ok(sent && stops(process)?));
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

/// This binary, with its stderr piped. It dies with the *thread* that starts it.
pub fn own_binary() -> Command {
    // Once the file has been replaced, only this link still leads to the same build.
    let path = env::current_exe().ok().filter(|path| path.exists());
    let mut command = Command::new(path.unwrap_or_else(|| "/proc/self/exe".into()));
    command.stdin(Stdio::null()).stderr(Stdio::piped());
    // In a group of its own it is spared Ctrl-C, so its end is never blamed for ours.
    die_with_parent(command.process_group(0));
    command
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

/// Says whether the process was still there.
#[allow(unsafe_code)]
pub fn signal(process: &mut process::Child, signal: libc::c_int) -> io::Result<bool> {
    if process.try_wait()?.is_some() {
        return Ok(false);
    }
    // SAFETY: it touches no memory. The child has not been reaped, so the id is still its own.
    match unsafe { libc::kill(process.id() as libc::pid_t, signal) } {
        0 => Ok(true),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Waits for a SIGSTOP to take effect, which nothing can refuse. An exit is left for `wait`.
#[allow(unsafe_code)]
fn stops(process: &process::Child) -> io::Result<bool> {
    let options = libc::WSTOPPED | libc::WEXITED | libc::WNOWAIT;
    // SAFETY: it holds only integers and raw pointers, for which zero is a value.
    let mut info: libc::siginfo_t = unsafe { mem::zeroed() };
    // SAFETY: `info` is valid for writing throughout the call.
    match unsafe { libc::waitid(libc::P_PID, process.id(), &mut info, options) } {
        0 => Ok(info.si_code == libc::CLD_STOPPED),
        _ => Err(io::Error::last_os_error()),
    }
}

#[allow(unsafe_code)]
fn die_with_parent(command: &mut Command) -> &mut Command {
    let parent = process::id();
    let arm = move || {
        // SAFETY: this option takes a signal's number, and touches no memory.
        if unsafe { libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL as libc::c_ulong) } != 0 {
            return Err(io::Error::last_os_error());
        }
        // The parent may have died just before that.
        if parent_id() == parent { Ok(()) } else { Err(io::Error::from_raw_os_error(libc::ESRCH)) }
    };
    // SAFETY: between fork and exec, `arm` makes two system calls, and neither allocates nor locks.
    unsafe { command.pre_exec(arm) }
}
