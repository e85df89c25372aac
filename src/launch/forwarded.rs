//! The flags of `train` as the user gave them, so that each reaches the children without a list here.

use std::any::Any;
use std::collections::HashSet;
use std::ffi::{OsStr, OsString};

use clap::parser::ValueSource;
use clap::{Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches};
use outrigger_transport::Address;

use crate::flags::{ListenerFlags, PserverListFlags, Shards};
use crate::train;
use outrigger_cluster::Failure;

/// The flags that `launch` shares with `train`, and passes on to its children.
pub struct ForwardedArgs {
    pub pservers: PserverListFlags,
    pub listener: ListenerFlags,
    pub gpu: train::GpuFlags,
    matches: ArgMatches,
}

impl ForwardedArgs {
    /// A flag's value, if the user has given one.
    pub fn given<T: Any + Clone + Send + Sync>(&self, id: &str) -> Option<T> {
        let value = self.matches.try_get_one::<T>(id).ok()??;
        self.is_given(id).then(|| value.clone())
    }

    /// The first shard of each of `--pservers`.
    pub fn listed_pservers(&self) -> Result<Vec<Address>, Failure> {
        let (Shards { dense, sparse, .. }, mut seen) = (self.pservers.shards()?, HashSet::new());
        if let Some(duplicate) = dense.iter().chain(&sparse).find(|&shard| !seen.insert(shard)) {
            return Err(Failure::usage(format_args!(
                "--pservers puts two shards at {duplicate}; give the pservers of one host ports of their own"
            )));
        }
        Ok(dense.into_iter().step_by(self.pservers.ports_num.get().into()).collect())
    }

    /// The given flags that the command `A` has too, without the ones in `except`.
    pub fn for_command<A: Args>(&self, except: &[&str]) -> Vec<OsString> {
        let command = A::augment_args(Command::new(""));
        let is_wanted = |flag: &&Arg| {
            let id = flag.get_id().as_str();
            self.is_given(id) && !except.contains(&id)
        };
        command.get_arguments().filter(is_wanted).flat_map(|flag| self.spell(flag)).collect()
    }

    fn is_given(&self, id: &str) -> bool {
        self.matches.ids().any(|known| known == id)
            && self.matches.value_source(id) == Some(ValueSource::CommandLine)
    }

    /// Writes a flag as `--name=value`, so that no value can pass for a flag.
    fn spell(&self, flag: &Arg) -> Vec<OsString> {
        let name = format!("--{}", flag.get_long().unwrap_or_default().replace('-', "_"));
        if !flag.get_action().takes_values() {
            return vec![name.into()];
        }
        let with_value = |value: &OsStr| [name.as_ref(), value].join(OsStr::new("="));
        let values = self.matches.get_raw(flag.get_id().as_str()).into_iter().flatten();
        match (flag.get_action(), flag.get_value_delimiter()) {
            (ArgAction::Set, Some(delimiter)) => {
                let delimiter = delimiter.to_string();
                vec![with_value(&values.collect::<Vec<_>>().join(delimiter.as_ref() as &OsStr))]
            }
            _ => values.map(with_value).collect(),
        }
    }
}

impl FromArgMatches for ForwardedArgs {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        Ok(Self {
            pservers: PserverListFlags::from_arg_matches(matches)?,
            listener: ListenerFlags::from_arg_matches(matches)?,
            gpu: train::GpuFlags::from_arg_matches(matches)?,
            matches: matches.clone(),
        })
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|given| *self = given)
    }
}

impl Args for ForwardedArgs {
    fn augment_args(command: Command) -> Command {
        // `mut_args` keeps the order of the help, where `mut_arg` would move a flag to the end.
        let reword = |flag: Arg| {
            let help = match flag.get_id().as_str() {
                "pservers" => "The job's pservers [default: on the hosts that the job has]",
                "num_trainers" => {
                    "How many ranks share the data, which decides the model [default: a resumed job's, or one for each worker]"
                }
                "num_workers" => {
                    "How many trainer processes compute the ranks [default: --num_trainers, or one for each node or slot of --hostfile]"
                }
                "trainer_id" => "The same as --node_rank, in a job with a trainer on each node",
                "gpu_id" => {
                    "The first GPU of each node, or a list of all. Each trainer takes the next --trainer_count of them [default: 0]"
                }
                "port" => "The first port on each host [default: 7164; on one node, free ones]",
                "host" => "The address to listen on [default: that of this node's pservers]",
                "nics" => "The interfaces that carry the job's traffic",
                "metrics_port" => {
                    "Serve Prometheus metrics, on a port for each process from this one on"
                }
                "replay_memory" => {
                    "Each trainer's memory for past pushes [default: 1GiB, or its part of a quarter of the node's memory]"
                }
                "token_file" => {
                    "A file with the job's token [default: $OUTRIGGER_TOKEN, or beyond loopback a new one in --save_dir]"
                }
                _ => return flag,
            };
            flag.help(help).hide_default_value(true)
        };
        train::Flags::augment_args(command.next_help_heading("Training")).mut_args(reword)
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}
