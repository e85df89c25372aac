//! Reads a saved result, or a soak's log, also one that a kill has cut short.

use std::fs::File;
use std::io::{self, BufRead, Read};
use std::path::Path;

use outrigger_text::{Charset, Decoder, Malformed};
use serde::Deserialize;
use serde_json::from_slice;

use super::{Report, Results};
use crate::Error;
use crate::soak::{Record, Replay};

/// The longest result, and the longest line of a log. A log may have any number of lines.
const MAX_BYTES: u64 = 64 << 20;
const REMEDY: &str = "give a file from --json, --save or --log";

impl Report {
    /// Reads what `--json` or `--save` wrote, or a soak's `--log`.
    pub fn read(path: &Path) -> Result<Self, Error> {
        let invalid = |line: usize, problem: &str| {
            Error::Invalid(format!("{path:?}, line {line}: {problem}"))
        };
        let unreadable = |cause| match Malformed::cause_of(&cause) {
            Some(bytes) => {
                invalid(bytes.line as usize, &format!("{bytes}; save the file as UTF-8"))
            }
            None => Error::File { action: "read", path: path.into(), cause },
        };
        let too_long = |line| invalid(line, &format!("over {} MiB; {REMEDY}", MAX_BYTES >> 20));
        let malformed = |lines_before: usize, error: serde_json::Error| {
            let text = error.to_string();
            let problem =
                text.rsplit_once(" at line ").map_or(text.as_str(), |(problem, _)| problem);
            invalid(lines_before + error.line().max(1), &format!("{problem:.200}; {REMEDY}"))
        };

        let mut file = Decoder::new(File::open(path).map_err(unreadable)?, Charset::default());
        let mut line = Vec::new();
        read_line(&mut file, &mut line).map_err(unreadable)?;
        let Ok(Record::Soak(context)) = from_slice(&line) else {
            file.take(MAX_BYTES + 1 - line.len() as u64)
                .read_to_end(&mut line)
                .map_err(unreadable)?;
            if line.len() as u64 > MAX_BYTES {
                return Err(too_long(1));
            }
            if let Ok(Failed { error }) = from_slice(&line) {
                return Err(invalid(1, &format!("that run failed, and has no result: {error}")));
            }
            let parsed = parse(&line).map_err(|error| malformed(0, error))?;
            return parsed.ok_or_else(|| invalid(1, "this is no result of `bench` or `soak`"));
        };

        let mut replay = Replay::default();
        for number in 2.. {
            match read_line(&mut file, &mut line).map_err(unreadable)? {
                0 => break,
                len if len as u64 > MAX_BYTES => return Err(too_long(number)),
                _ if line.trim_ascii().is_empty() => continue,
                _ => {}
            }
            match from_slice(line.trim_ascii_end()) {
                Ok(record) => replay.add(record).map_err(|problem| invalid(number, problem))?,
                Err(_) if !line.ends_with(b"\n") => {
                    tracing::warn!("{path:?}, line {number}: cut short, and left out")
                }
                Err(error) => return Err(malformed(number - 1, error)),
            }
        }
        Ok(Self { context, results: Results::Soak(Box::new(replay.conclude())) })
    }
}

/// Part by part, since serde loses track of lines inside a flattened or tagged value.
fn parse(bytes: &[u8]) -> serde_json::Result<Option<Report>> {
    #[derive(Deserialize)]
    struct Kind {
        command: Option<String>,
    }
    #[derive(Deserialize)]
    struct Rows<T> {
        results: Vec<T>,
    }
    let results = match from_slice::<Kind>(bytes)?.command.as_deref() {
        Some("latency") => Results::Latency { results: from_slice::<Rows<_>>(bytes)?.results },
        Some("throughput") => {
            Results::Throughput { results: from_slice::<Rows<_>>(bytes)?.results }
        }
        Some("step") => Results::Step { results: from_slice::<Rows<_>>(bytes)?.results },
        Some("soak") => Results::Soak(from_slice(bytes)?),
        _ => return Ok(None),
    };
    Ok(Some(Report { context: from_slice(bytes)?, results }))
}

/// What `--json` prints in place of a result.
#[derive(Deserialize)]
struct Failed {
    error: String,
}

/// A file that ends within a character is read up to that character, like any other cut line.
fn read_line(file: &mut impl BufRead, line: &mut Vec<u8>) -> io::Result<usize> {
    line.clear();
    match file.take(MAX_BYTES + 1).read_until(b'\n', line) {
        Err(error) if Malformed::cause_of(&error).is_some_and(|bytes| bytes.is_truncated) => {
            Ok(line.len())
        }
        outcome => outcome,
    }
}
