//! Colours for stdout and stderr.

use std::env;
use std::fmt::Display;

/// A colour or a weight of text. Each value is its ANSI code.
#[allow(missing_docs)]
#[derive(Clone, Copy)]
pub enum Colour {
    Plain = 0,
    Bold = 1,
    Dim = 2,
    Red = 31,
    Green = 32,
    Yellow = 33,
}

/// Colours text, on a terminal only, and never under `NO_COLOR`.
#[derive(Clone, Copy)]
pub struct Palette {
    enabled: bool,
}

impl Palette {
    /// `is_terminal` says whether the stream that gets the text is a terminal.
    pub fn new(is_terminal: bool) -> Self {
        let user_opted_out = env::var_os("NO_COLOR").is_some_and(|value| !value.is_empty())
            || env::var_os("TERM").is_some_and(|name| name == "dumb");
        Self { enabled: is_terminal && !user_opted_out }
    }

    /// Wraps `text` in the colour's escape codes, if colours are on.
    pub fn paint(self, colour: Colour, text: impl Display) -> String {
        if self.enabled { format!("\x1b[{}m{text}\x1b[0m", colour as u8) } else { text.to_string() }
    }
}
