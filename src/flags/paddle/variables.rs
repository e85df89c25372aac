//! Takes flags from the variables of Paddle's cluster scripts, where the command line has none.

use std::collections::BTreeMap;
use std::ffi::OsString;

use outrigger_cluster::Failure;
use outrigger_cluster::config::environment::{
    PADDLE_INIT_PREFIX, PADDLE_WRAPPER_NAMES, PADDLE_WRAPPER_PREFIX,
};

use super::gflags::{FlagParser, FlagUse, last};
use super::names;

/// Adds a flag for each of Paddle's variables that is set, unless `flags` has that flag already.
pub fn add(
    flags: &mut Vec<FlagUse>,
    environment: impl Iterator<Item = (OsString, OsString)>,
    parser: &FlagParser<'_>,
    notices: &mut Vec<String>,
) -> Result<(), Failure> {
    let set = environment.filter(|(_, value)| !value.is_empty());
    let set: BTreeMap<_, _> =
        set.filter_map(|(name, value)| Some((name.into_string().ok()?, value))).collect();
    let init = set
        .keys()
        .filter_map(|variable| Some((variable, variable.strip_prefix(PADDLE_INIT_PREFIX)?)));
    let wrapper = set
        .keys()
        .filter_map(|variable| Some((variable, variable.strip_prefix(PADDLE_WRAPPER_PREFIX)?)))
        .filter(|(_, name)| PADDLE_WRAPPER_NAMES.contains(name));
    let mut used = Vec::new();
    for (variable, name) in init.chain(wrapper) {
        let name = names::native_name(&name.to_ascii_lowercase()).to_owned();
        // A node's pserver inherits its trainer's variables.
        let is_for_trainer = parser.command() == "pserver" && parser.own_flag(&name).is_none();
        if is_for_trainer || last(flags, &name).is_some() {
            continue;
        }
        let mut word = OsString::from(format!("--{name}="));
        word.push(&set[variable]);
        match parser.flag(&word, Some(variable.clone()))? {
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
