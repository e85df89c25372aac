//! Reads the command line, and holds the flags and kinds of value that commands share.

mod data;
mod network;
mod nics;
mod paddle;
mod pservers;
#[cfg(test)]
mod reference;
mod values;

use std::env;
use std::ffi::OsString;
use std::fmt::Display;
use std::path::Path;

use clap::error::{ContextKind, ErrorKind};
use clap::{Arg, Command, Parser};

pub use data::{DataFlags, DialectFlags};
pub use network::{Connection, Listener, TOKEN_VARIABLE, every_address, find_token};
pub use nics::interface_addresses;
use outrigger_cluster::Failure;
use paddle::Translation;
pub use pservers::{
    PSERVER_PORT, Pservers, Shards, pserver_address, require_ports, require_trainers,
};
pub use values::{Sizes, bandwidth, bytes, count, list, percent, rate, seconds, threads};

/// Parses the process's arguments, and gives what is to be logged about them. Asked for help or the
/// version, it prints that and exits.
pub fn parse<P: Parser>() -> Result<(P, Vec<String>), Failure> {
    let program = program::<P>();
    let translation = Translation::new(&program, env::args_os().collect(), env::vars_os())?;
    let matches = program.try_get_matches_from(&translation.arguments);
    match matches.and_then(|matches| P::from_arg_matches(&matches)) {
        Ok(parsed) => Ok((parsed, translation.notices)),
        Err(error) => Err(refusal(&error, &translation)),
    }
}

/// All commands and flags, as users spell them.
pub fn program<P: Parser>() -> Command {
    let mut program = with_paddle_spelling(P::command());
    program.build();
    program
}

fn refusal(error: &clap::Error, translation: &Translation) -> Failure {
    use ErrorKind::{DisplayHelp, DisplayHelpOnMissingArgumentOrSubcommand, DisplayVersion};
    if let DisplayHelp | DisplayHelpOnMissingArgumentOrSubcommand | DisplayVersion = error.kind() {
        error.exit();
    }
    let [flag, value] = [ContextKind::InvalidArg, ContextKind::InvalidValue]
        .map(|kind| error.get(kind).map(ToString::to_string).unwrap_or_default());
    let name = flag.trim_start_matches('-').split([' ', '=']).next().unwrap_or_default();
    let origin = translation.origin(name, &value).map(|origin| format!("{origin}: "));
    Failure::usage(origin.unwrap_or_default() + &one_line(error))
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
    let mut flag = flag.allow_negative_numbers(takes_values);
    if let Some(&(paddles, _)) = paddle::RENAMED.iter().find(|(_, ours)| *ours == underscores) {
        flag = flag.visible_alias(paddles).alias(paddles.replace('_', "-"));
    }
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
    let line =
        parts.join("; ").replace("number would be zero for non-zero type", "it must be 1 or more");
    format!("{line}; see --help")
}
