//! Everything that goes to stdout: text for people, or with `--json` exactly one object.

use std::cell::Cell;
use std::fmt::Display;
use std::io::{self, ErrorKind, IsTerminal, Write};

use serde::Serialize;

use crate::logging;
use outrigger_cluster::{Failure, events};
use outrigger_text::colour::{Colour, Palette};

/// Stdout. A command gives it both forms of its result, and it prints the one that was asked for.
pub struct Output {
    json: bool,
    object_printed: Cell<bool>,
    pub palette: Palette,
}

impl Output {
    pub fn new(json: bool) -> Self {
        let palette = Palette::new(io::stdout().is_terminal());
        Self { json, object_printed: Cell::new(false), palette }
    }

    pub fn is_json(&self) -> bool {
        self.json
    }

    /// Prints a line for people, unless `--json` was given.
    pub fn text(&self, line: impl Display) -> Result<(), Failure> {
        if self.json { Ok(()) } else { print(line) }
    }

    /// Like [`text`](Self::text), for a line that may hold a peer's or a file's text. Control
    /// characters are escaped.
    pub fn say(&self, colour: Colour, line: impl Display) -> Result<(), Failure> {
        self.text(self.palette.paint(colour, logging::escape(&line.to_string())))
    }

    /// Prints the command's one object, if `--json` was given.
    pub fn json(&self, object: &impl Serialize) -> Result<(), Failure> {
        if !self.json || self.object_printed.replace(true) {
            return Ok(());
        }
        print(serde_json::to_string(object).expect("reports have only names for keys"))
    }

    /// For a result that is too long to hold. With `--json`, the caller writes the one object.
    pub fn stream(&self) -> impl Write + use<> {
        self.object_printed.set(true);
        io::BufWriter::with_capacity(1 << 16, io::stdout().lock())
    }

    /// Leaves the one object to another process that shares this stdout.
    pub fn suppress_object(&self) {
        self.object_printed.set(true);
    }

    /// Makes the failure the one object, if the command printed none.
    pub fn failed(&self, failure: &Failure) {
        let object = serde_json::json!({"error": failure.to_string(), "status": failure.status()});
        // The first failure is the one to report.
        let _ = self.json(&object);
    }
}

/// Writes a line to stdout, or hands it to this process's supervisor if there is one.
fn print(line: impl Display) -> Result<(), Failure> {
    if let Some(supervisor) = events::reporter() {
        supervisor.output(line.to_string());
        return Ok(());
    }
    written(io::stdout().write_all(format!("{line}\n").as_bytes()))
}

/// Turns the result of a write to stdout into the command's.
pub fn written(result: io::Result<()>) -> Result<(), Failure> {
    match result {
        // The reader has all that it wants, as `head` does.
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        result => result.map_err(Failure::cannot("write to stdout")),
    }
}
