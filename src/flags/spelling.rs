//! How flags are spelled: in help, on the command line, and for child processes.

use std::ffi::OsString;
use std::fmt::Display;
use std::path::Path;

use clap::{Arg, Command};

use super::paddle::RENAMED;

/// A flag for a child process.
pub fn flag(name: &str, value: impl Display) -> OsString {
    format!("--{name}={value}").into()
}

/// A flag for a child process whose value is a path, which need not be UTF-8.
pub fn path_flag(name: &str, path: &Path) -> OsString {
    let mut flag = flag(name, "");
    flag.push(path);
    flag
}

/// Shows every flag with underscores, also accepts it with dashes, and lets its last use win.
pub fn with_underscores(command: Command) -> Command {
    command.args_override_self(true).mut_args(respell).mut_subcommands(with_underscores)
}

fn respell(flag: Arg) -> Arg {
    let Some(name) = flag.get_long() else { return flag };
    let (underscores, dashes) = (name.replace('-', "_"), name.replace('_', "-"));
    // This makes clap refuse `-1` as a bad value of its flag, and not as an unknown flag.
    let takes_values = flag.get_action().takes_values();
    let mut flag = flag.allow_negative_numbers(takes_values);
    if let Some(&(paddle_name, _)) = RENAMED.iter().find(|(_, our_name)| *our_name == underscores) {
        flag = flag.visible_alias(paddle_name).alias(paddle_name.replace('_', "-"));
    }
    if underscores == dashes { flag } else { flag.long(underscores).alias(dashes) }
}
