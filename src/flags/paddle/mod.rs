//! Lets `train`, `pserver` and `launch` take a PaddlePaddle job's flags and variables.
//!
//! It rewrites the arguments into what clap knows, so no command has to know of Paddle.

mod flagfile;
mod meaning;
mod names;
mod spelling;
#[cfg(test)]
mod tests;
mod variables;

use std::collections::HashSet;
use std::ffi::OsString;

use clap::Command;

pub use names::RENAMED;
use outrigger_cluster::Failure;
use spelling::{Flag, Vocabulary, Word};

const COMMANDS: [&str; 3] = ["train", "pserver", "launch"];
const GUIDE: &str = "docs/from-paddle.md";

/// A command line as clap takes it.
#[derive(Debug, Default)]
pub struct Translation {
    pub arguments: Vec<OsString>,
    /// To be logged.
    pub notices: Vec<String>,
    flags: Vec<Flag>,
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
        let (vocabulary, mut notices) = (Vocabulary(command), Vec::new());
        let (mut flags, mut unknown) = (Vec::new(), Vec::new());
        for word in vocabulary.read(arguments.split_off(at + 1))? {
            match word {
                Word::Flag(flag) => flags.push(flag),
                Word::Unknown(word) => unknown.push(word),
            }
        }
        let mut flags = flagfile::expand(flags, &vocabulary, &mut notices)?;
        rename(&mut flags)?;
        drop_overridden(&mut flags);
        variables::add(&mut flags, environment, &vocabulary, &mut notices)?;
        meaning::apply(&mut flags, &vocabulary, &mut notices)?;

        // First, so that no flag takes one for its value.
        arguments.extend(unknown);
        arguments.extend(vocabulary.for_clap(&flags));
        Ok(Self { arguments, notices, flags })
    }

    /// Where a flag that clap has refused was written, if not on the command line.
    pub fn origin(&self, name: &str, value: &str) -> Option<&str> {
        let uses = || self.flags.iter().filter(|flag| flag.name == name);
        // Of a list, clap shows only the bad item.
        let culprit = uses().find(|flag| flag.text() == value).or(uses().next_back())?;
        culprit.origin.as_deref()
    }
}

/// Whoever types both names with two values takes them for two flags, so neither wins.
fn rename(flags: &mut [Flag]) -> Result<(), Failure> {
    for (paddles, ours) in RENAMED {
        let typed = |name| flags.iter().rfind(|flag| flag.name == name && flag.origin.is_none());
        if let (Some(one), Some(other)) = (typed(ours), typed(paddles))
            && one.value != other.value
        {
            return Err(one.refuse(format_args!(
                "is {} and --{paddles} {}, but they are one flag; give only one",
                one.text(),
                other.text()
            )));
        }
    }
    flags.iter_mut().for_each(|flag| flag.name = names::ours(&flag.name).to_owned());
    Ok(())
}

/// A list's uses add up within the command line, but there they replace an earlier flag file's.
fn drop_overridden(flags: &mut Vec<Flag>) {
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
