//! A pass before clap that lets `train`, `pserver` and `launch` take a PaddlePaddle job's flags and
//! variables.
//!
//! [`Translation::new`] is the only way in. It rewrites the arguments as `--name=value` words that
//! clap knows, so no command has to know of Paddle. The steps are:
//!
//! 1. [`gflags`] reads the words in every spelling that gflags allows.
//! 2. [`flagfile`] replaces each `--flagfile` with the flags in that file.
//! 3. [`variables`] adds flags from `PADDLE_*` variables.
//! 4. [`foreign`] translates, ignores or refuses the flags that only Paddle has.

mod flagfile;
mod foreign;
mod gflags;
mod names;
#[cfg(test)]
mod tests;
mod variables;

use std::collections::HashSet;
use std::ffi::OsString;

use clap::Command;
use outrigger_cluster::Failure;

use gflags::{FlagParser, FlagUse, Word};
pub use names::RENAMED;

const COMMANDS: [&str; 3] = ["train", "pserver", "launch"];

/// A command line that has been rewritten from Paddle's spelling into the one that clap takes.
#[derive(Debug, Default)]
pub struct Translation {
    pub arguments: Vec<OsString>,
    /// Lines for the log, about flags that were ignored or came from variables.
    pub notices: Vec<String>,
    /// The flags in `arguments`, each with the place where the user wrote it.
    flags: Vec<FlagUse>,
}

impl Translation {
    /// `program` must have been built, so that its subcommands have the global flags.
    pub fn new(
        program: &Command,
        mut arguments: Vec<OsString>,
        environment: impl Iterator<Item = (OsString, OsString)>,
    ) -> Result<Self, Failure> {
        let mut named = arguments.iter().enumerate().skip(1);
        let named = named.find_map(|(at, word)| Some((at, program.find_subcommand(word)?)));
        let Some((at, command)) = named.filter(|(_, found)| COMMANDS.contains(&found.get_name()))
        else {
            return Ok(Self { arguments, ..Self::default() });
        };
        let (parser, mut notices) = (FlagParser(command), Vec::new());
        let (mut flags, mut unknown) = (Vec::new(), Vec::new());
        for word in parser.read(arguments.split_off(at + 1))? {
            match word {
                Word::Flag(flag) => flags.push(flag),
                Word::Unknown(word) => unknown.push(word),
            }
        }
        let mut flags = flagfile::expand(flags, &parser, &mut notices)?;
        rename(&mut flags)?;
        drop_overridden(&mut flags);
        variables::add(&mut flags, environment, &parser, &mut notices)?;
        foreign::apply(&mut flags, &parser, &mut notices)?;

        // Unknown words go first, so that no flag takes one of them for its value.
        arguments.extend(unknown);
        arguments.extend(parser.for_clap(&flags));
        Ok(Self { arguments, notices, flags })
    }

    /// Where a flag that clap has refused was written, if not on the command line.
    pub fn origin(&self, name: &str, value: &str) -> Option<&str> {
        let uses = || self.flags.iter().filter(|flag| flag.name == name);
        // For a list, clap shows only the bad item, which may match no use's whole value.
        let refused_use = uses().find(|flag| flag.text() == value).or(uses().next_back())?;
        refused_use.origin.as_deref()
    }
}

/// Gives renamed flags our name. A user who types both names with different values takes them for
/// two flags, so that is refused.
fn rename(flags: &mut [FlagUse]) -> Result<(), Failure> {
    for (paddle_name, our_name) in RENAMED {
        let typed = |name| flags.iter().rfind(|flag| flag.name == name && flag.origin.is_none());
        if let (Some(one), Some(other)) = (typed(our_name), typed(paddle_name))
            && one.value != other.value
        {
            return Err(one.refuse(format_args!(
                "is {} and --{paddle_name} {}, but they are one flag; give only one",
                one.text(),
                other.text()
            )));
        }
    }
    for flag in flags {
        flag.name = names::native_name(&flag.name).to_owned();
    }
    Ok(())
}

/// Drops a flag file's uses of each flag that is typed later on the command line. Otherwise the uses
/// of a list flag would add up.
fn drop_overridden(flags: &mut Vec<FlagUse>) {
    let mut typed = HashSet::new();
    flags.reverse();
    flags.retain(|flag| match flag.origin {
        Some(_) => !typed.contains(&flag.name),
        None => {
            typed.insert(flag.name.clone());
            true
        }
    });
    flags.reverse();
}
