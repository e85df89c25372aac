//! Reads the command line, and holds the flags and kinds of value that commands share.

mod network;
mod nics;
mod pservers;
mod values;

use std::env;
use std::ffi::OsString;
use std::fmt::Display;
use std::path::Path;

use clap::error::ErrorKind;
use clap::{Arg, Command, Parser};

use crate::failure::Failure;
pub use network::{Connection, Listener, TOKEN_VARIABLE, every_address};
pub use nics::interface_addresses;
pub use pservers::{Pservers, Shards};
pub use values::{Sizes, bandwidth, bytes, count, list, percent, rate, seconds, threads};

/// Parses the process's arguments. Asked for help or the version, it prints that and exits.
pub fn parse<P: Parser>() -> Result<P, Failure> {
    let matches = with_paddle_spelling(P::command()).try_get_matches_from(env::args_os());
    matches.and_then(|matches| P::from_arg_matches(&matches)).map_err(|error| match error.kind() {
        ErrorKind::DisplayHelp
        | ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand
        | ErrorKind::DisplayVersion => error.exit(),
        _ => Failure::usage(one_line(&error)),
    })
}

/// A flag for a process that we start.
pub fn flag(name: &str, value: impl Display) -> OsString {
    format!("--{name}={value}").into()
}

pub fn path_flag(name: &str, path: &Path) -> OsString {
    let mut flag = flag(name, "");
    flag.push(path);
    flag
}

/// Every flag is shown with underscores and also taken with dashes, and its last use wins.
fn with_paddle_spelling(command: Command) -> Command {
    command.args_override_self(true).mut_args(respell).mut_subcommands(with_paddle_spelling)
}

fn respell(flag: Arg) -> Arg {
    let Some(name) = flag.get_long() else { return flag };
    let (underscores, dashes) = (name.replace('-', "_"), name.replace('_', "-"));
    // So that `-1` is refused as a bad value of its flag, and not as an unknown flag.
    let takes_values = flag.get_action().takes_values();
    let flag = flag.allow_negative_numbers(takes_values);
    if underscores == dashes { flag } else { flag.long(underscores).alias(dashes) }
}

/// Clap's complaint and tips, without the usage that follows them.
fn one_line(error: &clap::Error) -> String {
    let text = error.to_string();
    let parts: Vec<_> = text
        .trim_start_matches("error: ")
        .split("\n\n")
        .take_while(|part| !part.starts_with("Usage:") && !part.starts_with("For more information"))
        .map(|part| part.trim().trim_start_matches("tip: ").replace("\n  ", " "))
        .collect();
    format!("{}; see --help", parts.join("; "))
}
