//! Reads a saved result or a soak's log, including a log that a kill has cut short.

use std::fs::File;
use std::io::{self, BufRead, Read};
use std::path::Path;

use outrigger_text::{Charset, Decoder, Malformed};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::from_slice;

use super::results::{Measurement, Report, Results};
use crate::Error;
use crate::context::RunContext;
use crate::settings::{JSON, LOG, SAVE};
use crate::soak::{LogRecord, LogReplay};

/// The longest result, and the longest line of a log. A log may have any number of lines.
const MAX_BYTES: u64 = 64 << 20;

impl Measurement {
    /// Reads a result that was printed or saved as JSON, or a soak's log.
    pub fn read(path: &Path) -> Result<Self, Error> {
        let file = File::open(path).map_err(|cause| unreadable(path, cause))?;
        let mut file = Decoder::new(file, Charset::default());
        let mut first_line = Vec::new();
        read_line(&mut file, &mut first_line).map_err(|cause| unreadable(path, cause))?;
        match from_slice(&first_line) {
            Ok(LogRecord::Soak(context)) => read_log(path, file, context).map(Self::from),
            _ => read_result(path, file, first_line),
        }
    }
}

/// Reads the rest of a result. `bytes` holds its first line.
fn read_result(path: &Path, file: impl Read, mut bytes: Vec<u8>) -> Result<Measurement, Error> {
    let mut rest = file.take(MAX_BYTES + 1 - bytes.len() as u64);
    rest.read_to_end(&mut bytes).map_err(|cause| unreadable(path, cause))?;
    if bytes.len() as u64 > MAX_BYTES {
        return Err(too_long(path, 1));
    }
    if let Ok(FailedRun { error }) = from_slice(&bytes) {
        return Err(invalid(path, 1, &format!("that run failed, and has no result: {error}")));
    }
    let parsed = parse(&bytes).map_err(|error| malformed(path, 0, &error))?;
    parsed.ok_or_else(|| invalid(path, 1, "this is no result of `bench` or `soak`"))
}

/// Reads the rest of a soak's log. `context` came from its first line.
fn read_log(path: &Path, mut file: impl BufRead, context: RunContext) -> Result<Report, Error> {
    let (mut replay, mut line) = (LogReplay::default(), Vec::new());
    for number in 2.. {
        let len = read_line(&mut file, &mut line).map_err(|cause| unreadable(path, cause))?;
        if len == 0 {
            break;
        }
        if len as u64 > MAX_BYTES {
            return Err(too_long(path, number));
        }
        if line.trim_ascii().is_empty() {
            continue;
        }
        match from_slice(line.trim_ascii_end()) {
            Ok(record) => replay.add(record).map_err(|problem| invalid(path, number, problem))?,
            Err(_) if !line.ends_with(b"\n") => {
                tracing::warn!("{path:?}, line {number}: cut short, and left out")
            }
            Err(error) => return Err(malformed(path, number - 1, &error)),
        }
    }
    Ok(Report { context, results: Results::Soak(Box::new(replay.conclude())) })
}

/// Parses a result, or returns `None` if the JSON names no known command. Each part is parsed on
/// its own, because serde's errors lose their line number inside a flattened or tagged value.
fn parse(bytes: &[u8]) -> serde_json::Result<Option<Measurement>> {
    /// The keys that say what kind of result this is.
    #[derive(Deserialize)]
    struct Kind {
        command: Option<String>,
        runs: Option<IgnoredAny>,
    }
    /// The key of a benchmark's result that holds its rows.
    #[derive(Deserialize)]
    struct Rows<T> {
        results: Vec<T>,
    }
    let kind: Kind = from_slice(bytes)?;
    if kind.runs.is_some() {
        return Ok(Some(Measurement::SideBySide(from_slice(bytes)?)));
    }
    let results = match kind.command.as_deref() {
        Some("latency") => Results::Latency { results: from_slice::<Rows<_>>(bytes)?.results },
        Some("throughput") => {
            Results::Throughput { results: from_slice::<Rows<_>>(bytes)?.results }
        }
        Some("step") => Results::Step { results: from_slice::<Rows<_>>(bytes)?.results },
        Some("soak") => Results::Soak(from_slice(bytes)?),
        _ => return Ok(None),
    };
    Ok(Some(Report { context: from_slice(bytes)?, results }.into()))
}

/// The JSON that a command prints in place of a result when it fails.
#[derive(Deserialize)]
struct FailedRun {
    error: String,
}

/// Reads one line into `line`. If the file ends within a character, the line ends before that
/// character, like any other line that was cut short.
fn read_line(file: &mut impl BufRead, line: &mut Vec<u8>) -> io::Result<usize> {
    line.clear();
    match file.take(MAX_BYTES + 1).read_until(b'\n', line) {
        Err(error) if Malformed::cause_of(&error).is_some_and(|bytes| bytes.is_truncated) => {
            Ok(line.len())
        }
        outcome => outcome,
    }
}

fn invalid(path: &Path, line: usize, problem: &str) -> Error {
    Error::Invalid(format!("{path:?}, line {line}: {problem}"))
}

/// An error for a file that is probably no result at all.
fn wrong_file(path: &Path, line: usize, problem: &str) -> Error {
    invalid(path, line, &format!("{problem:.200}; give a file from {JSON}, {SAVE} or {LOG}"))
}

fn too_long(path: &Path, line: usize) -> Error {
    wrong_file(path, line, &format!("over {} MiB", MAX_BYTES >> 20))
}

/// An error for bad JSON that begins after `lines_before` lines of the file.
fn malformed(path: &Path, lines_before: usize, error: &serde_json::Error) -> Error {
    // serde_json always appends its own position, which is not the position in the file.
    let position = format!(" at line {} column {}", error.line(), error.column());
    let text = error.to_string();
    let problem = text.strip_suffix(&position).unwrap_or(&text);
    wrong_file(path, lines_before + error.line().max(1), problem)
}

fn unreadable(path: &Path, cause: io::Error) -> Error {
    match Malformed::cause_of(&cause) {
        Some(bytes) => {
            invalid(path, bytes.line as usize, &format!("{bytes}; save the file as UTF-8"))
        }
        None => Error::File { action: "read", path: path.into(), cause },
    }
}
