//! One run of one child, whose lines are passed on as they come.
//!
//! Nothing is queued: when stderr is slow, the child waits.

use std::ffi::c_int;
use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, ExitStatus};
use std::thread;
use std::time::Instant;

use crate::logging::{self, ChildLine, Kind, Label};
use crate::subprocess;

/// The rest of a longer line is dropped.
const MAX_LINE: u64 = 64 << 10;
const MAX_STDOUT: u64 = 1 << 20;
/// A panic takes two lines to say where and why.
const STRAY_LINES: usize = 2;

pub struct Run {
    process: Child,
    pub since: Instant,
}

pub enum News {
    Listening,
    /// It has closed its pipes, which our commands do only by exiting.
    Closed(Remains),
}

#[derive(Default)]
pub struct Remains {
    /// Its `error:` line, which has not been passed on.
    pub last_line: Option<ChildLine>,
    /// The first lines that came from no logger, since the last that did.
    pub stray: Vec<String>,
    pub stdout: String,
}

impl Run {
    /// The child dies with the calling thread.
    pub fn start(
        mut command: Command,
        label: Label,
        tell: impl Fn(News) + Send + 'static,
    ) -> io::Result<Self> {
        let mut process = command.spawn()?;
        let (stdout, stderr) = (process.stdout.take(), process.stderr.take().expect("piped"));
        let run = Self { process, since: Instant::now() };
        let watch = move || {
            let remains = thread::scope(|scope| {
                let reader = stdout.map(|pipe| scope.spawn(|| read_bounded(pipe)));
                let remains = relay(stderr, &label, &tell);
                let stdout = reader.and_then(|reader| reader.join().ok()).unwrap_or_default();
                Remains { stdout, ..remains }
            });
            tell(News::Closed(remains));
        };
        thread::Builder::new().name("relay".into()).spawn(watch)?;
        Ok(run)
    }

    pub fn id(&self) -> u32 {
        self.process.id()
    }

    pub fn signal(&mut self, signal: c_int) {
        // It can fail only for a process that is not ours.
        let _ = subprocess::signal(&mut self.process, signal);
    }

    /// Call it after [`News::Closed`].
    pub fn reap(mut self) -> ExitStatus {
        self.process.wait().unwrap_or_else(|_| ExitStatus::from_raw(1 << 8))
    }
}

impl Drop for Run {
    fn drop(&mut self) {
        // Without a wait, which a hung disk could make endless.
        let _ = self.process.kill();
    }
}

fn relay(stderr: impl Read, label: &Label, tell: &impl Fn(News)) -> Remains {
    let (mut stderr, mut remains) = (BufReader::new(stderr), Remains::default());
    while let Some(line) = next_line(&mut stderr) {
        let line = ChildLine::parse(&line, logging::format());
        if line.kind == Kind::Last {
            remains.last_line.replace(line).inspect(|earlier| earlier.relay(label));
            continue;
        }
        line.relay(label);
        match line.kind {
            Kind::Announcement => tell(News::Listening),
            Kind::Stray if remains.stray.len() < STRAY_LINES => remains.stray.push(line.text),
            Kind::Event => remains.stray.clear(),
            _ => {}
        }
    }
    remains
}

/// The next line that is not blank, also one that a kill has cut short.
fn next_line(pipe: &mut impl BufRead) -> Option<String> {
    let mut line = Vec::new();
    while line.trim_ascii().is_empty() {
        line.clear();
        let len = pipe.take(MAX_LINE).read_until(b'\n', &mut line).ok().filter(|&len| len > 0)?;
        if line.pop_if(|last| *last == b'\n').is_none() && len as u64 == MAX_LINE {
            pipe.skip_until(b'\n').ok()?;
            line.extend("…".bytes());
        }
    }
    Some(String::from_utf8_lossy(&line).into_owned())
}

fn read_bounded(mut pipe: impl Read) -> String {
    let mut bytes = Vec::new();
    let _ = pipe.by_ref().take(MAX_STDOUT).read_to_end(&mut bytes);
    let _ = io::copy(&mut pipe, &mut io::sink());
    String::from_utf8_lossy(&bytes).into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_endless_line_is_cut_and_the_next_is_whole() {
        let text = io::repeat(b'x').take(10 << 20).chain(&b"\n\nnext\ncut \xff"[..]);
        let mut pipe = BufReader::new(text);
        let lines: Vec<_> = std::iter::from_fn(|| next_line(&mut pipe)).collect();
        assert_eq!(lines, ["x".repeat(65_536) + "…", "next".into(), "cut \u{fffd}".into()]);
    }
}
