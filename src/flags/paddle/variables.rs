//! Takes flags from the variables of Paddle's cluster scripts, where the command line has none.

use std::collections::BTreeMap;
use std::ffi::OsString;

use super::names;
use super::spelling::{Flag, Vocabulary, last};
use outrigger_cluster::Failure;

/// Any flag may follow this.
const INIT_PREFIX: &str = "PADDLE_INIT_";
const WRAPPER_PREFIX: &str = "PADDLE_";
/// What Paddle's MPI wrapper exported. Other variables with its prefix are not meant for us.
const WRAPPER_FLAGS: [&str; 7] = [
    "TRAINER_COUNT",
    "PORT",
    "PORTS_NUM",
    "PORTS_NUM_FOR_SPARSE",
    "NUM_GRADIENT_SERVERS",
    "TRAINER_ID",
    "PSERVERS",
];

pub fn add(
    flags: &mut Vec<Flag>,
    environment: impl Iterator<Item = (OsString, OsString)>,
    vocabulary: &Vocabulary<'_>,
    notices: &mut Vec<String>,
) -> Result<(), Failure> {
    let set = environment.filter(|(_, value)| !value.is_empty());
    let set: BTreeMap<_, _> =
        set.filter_map(|(name, value)| Some((name.into_string().ok()?, value))).collect();
    let init =
        set.keys().filter_map(|variable| Some((variable, variable.strip_prefix(INIT_PREFIX)?)));
    let wrapper = set.keys().filter_map(|variable| {
        Some((
            variable,
            variable.strip_prefix(WRAPPER_PREFIX).filter(|name| WRAPPER_FLAGS.contains(name))?,
        ))
    });
    let mut used = Vec::new();
    for (variable, name) in init.chain(wrapper) {
        let name = names::ours(&name.to_ascii_lowercase()).to_owned();
        // A node's pserver inherits its trainer's variables.
        let is_for_another = vocabulary.command() == "pserver" && vocabulary.own(&name).is_none();
        if is_for_another || last(flags, &name).is_some() {
            continue;
        }
        let mut word = OsString::from(format!("--{name}="));
        word.push(&set[variable]);
        match vocabulary.flag(&word, Some(variable.clone()))? {
            Some(flag) if flag.name != "flagfile" => flags.push(flag),
            _ => {
                let line =
                    format_args!("{variable} stands for no flag that a variable can set; unset it");
                return Err(Failure::usage(line));
            }
        }
        used.push(variable.as_str());
    }
    if !used.is_empty() {
        notices.push(format!("taking flags from {}", used.join(", ")));
    }
    Ok(())
}
