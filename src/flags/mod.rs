//! Reads the command line, and holds the flags and kinds of value that commands share.

mod data;
mod network;
mod paddle;
mod pservers;
mod rdma;
#[cfg(test)]
mod reference;
mod spelling;
mod transport_list;
mod values;

use std::env;

use clap::error::{ContextKind, ErrorKind};
use clap::{Command, Parser};
use outrigger_cluster::Failure;
use outrigger_cluster::config::values::check_no_key_in_url;
pub use outrigger_cluster::config::values::{bytes, seconds};
pub use outrigger_cluster::config::{PSERVER_PORT, Shards, every_address, pserver_address};
pub use outrigger_text::units::list;

pub use data::{DataFlags, DialectFlags};
pub use network::{ConnectionFlags, ListenerFlags, MetricsFlags, TransportFlags};
use paddle::Translation;
pub use pservers::{MemoryFlags, ObjectStoreFlags, PserverListFlags, ShardFlags};
pub use spelling::{flag, path_flag};
pub use transport_list::TransportListFlags;
pub use values::{Sizes, bandwidth, count, percent, rate, threads};

/// Parses the process's arguments, and also returns the lines to log about them. If help or the
/// version is asked for, it prints that and exits.
pub fn parse<P: Parser>() -> Result<(P, Vec<String>), Failure> {
    let program = program::<P>();
    let translation = Translation::new(&program, env::args_os().collect(), env::vars_os())?;
    for argument in &translation.arguments {
        check_no_key_in_url(&argument.to_string_lossy()).map_err(Failure::usage)?;
    }
    let matches = program.try_get_matches_from(&translation.arguments);
    match matches.and_then(|matches| P::from_arg_matches(&matches)) {
        Ok(parsed) => Ok((parsed, translation.notices)),
        Err(error) => Err(usage_failure(&error, &translation)),
    }
}

/// All commands and flags, as users spell them.
pub fn program<P: Parser>() -> Command {
    let mut program = spelling::with_underscores(P::command());
    program.build();
    program
}

/// Turns clap's error into one line, which names the flag file or variable that the flag came from.
fn usage_failure(error: &clap::Error, translation: &Translation) -> Failure {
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
