//! The two threads that read a child's event pipe and its stderr.
//!
//! Log lines are passed on as they come, and nothing is queued: when the log is slow, the child waits.

use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::net::UnixStream;
use std::process::ChildStderr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use crate::events::ChildEvent;
use crate::log::{LogLevel, LogRecord, MAX_LINE_BYTES};

/// A panic takes two lines to say where and why it happened.
const QUOTED_LINES: usize = 2;
/// Lines on stderr that are less than this far apart are taken to be one message.
const MESSAGE_GAP: Duration = Duration::from_secs(5);

/// What the reading threads tell the supervisor. `Closed` comes last.
pub enum PipeMessage {
    /// Any event but a heartbeat or a log line.
    Event(ChildEvent),
    /// The child has closed both pipes, which it does only by exiting. The lines are the start of
    /// what it wrote to stderr just before, such as a panic's message.
    Closed { stderr: Vec<String> },
}

/// Tells the supervisor whether a child has been heard from.
#[derive(Default)]
pub struct Liveness {
    was_heard: AtomicBool,
    /// Set while a log line of the child is being written. If our log blocks, the child's
    /// heartbeats stay unread, and its silence is not its fault.
    is_logging: AtomicBool,
}

impl Liveness {
    /// Whether the child has shown a sign of life since the previous call.
    pub fn take(&self) -> bool {
        self.was_heard.swap(false, Ordering::Relaxed) || self.is_logging.load(Ordering::Relaxed)
    }
}

/// Reads both pipes to their ends, on new threads.
pub fn start_reading(
    events: Arc<UnixStream>,
    stderr: ChildStderr,
    log: impl Fn(LogRecord) + Clone + Send + 'static,
    send: impl Fn(PipeMessage) + Send + 'static,
) -> io::Result<Arc<Liveness>> {
    let log_stderr = log.clone();
    let stderr_reader = thread::Builder::new()
        .name("child stderr".into())
        .spawn(move || read_stderr(stderr, log_stderr))?;
    let liveness = Arc::new(Liveness::default());
    let shared = liveness.clone();
    thread::Builder::new().name("child events".into()).spawn(move || {
        read_events(&events, &shared, log, &send);
        send(PipeMessage::Closed { stderr: stderr_reader.join().unwrap_or_default() });
    })?;
    Ok(liveness)
}

fn read_events(
    pipe: &UnixStream,
    liveness: &Liveness,
    log: impl Fn(LogRecord),
    send: &impl Fn(PipeMessage),
) {
    for line in BufReader::new(pipe).split(b'\n').map_while(Result::ok) {
        liveness.was_heard.store(true, Ordering::Relaxed);
        match serde_json::from_slice(&line) {
            Ok(ChildEvent::Log(record)) => {
                liveness.is_logging.store(true, Ordering::Relaxed);
                log(record);
                liveness.is_logging.store(false, Ordering::Relaxed);
            }
            // A line fails to parse only if a kill has cut it short.
            Ok(ChildEvent::Heartbeat) | Err(_) => {}
            Ok(event) => send(PipeMessage::Event(event)),
        }
    }
}

/// Logs what panics and C libraries write, and returns the start of the last message if it is recent.
fn read_stderr(pipe: impl Read, log: impl Fn(LogRecord)) -> Vec<String> {
    let mut pipe = BufReader::new(pipe);
    let mut message = Vec::new();
    let mut last_line_at = Instant::now();
    loop {
        let line = next_line(&mut pipe);
        if last_line_at.elapsed() >= MESSAGE_GAP {
            message.clear();
        }
        let Some(line) = line else { return message };
        log(LogRecord::message(LogLevel::Warn, &line));
        last_line_at = Instant::now();
        if message.len() < QUOTED_LINES {
            message.push(line);
        }
    }
}

/// The next line that is not blank, even one that a kill has cut short.
fn next_line(pipe: &mut impl BufRead) -> Option<String> {
    let mut line = Vec::new();
    while line.trim_ascii().is_empty() {
        line.clear();
        let len = pipe.take(MAX_LINE_BYTES as u64).read_until(b'\n', &mut line).ok()?;
        if len == 0 {
            return None;
        }
        if line.ends_with(b"\n") {
            line.pop();
        } else if len == MAX_LINE_BYTES {
            pipe.skip_until(b'\n').ok()?;
            line.extend("…".bytes());
        }
    }
    Some(String::from_utf8_lossy(&line).into_owned())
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
