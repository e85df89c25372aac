//! The command line and the environment of each child.

use std::env;
use std::ffi::OsString;
use std::process::{Command, Stdio};

use outrigger_bench::drill::Process;

use super::given::Given;
use super::place::Share;
use super::plan::Plan;
use super::token::Token;
use crate::flags::{TOKEN_VARIABLE, flag, path_flag};
use crate::logging::{self, FILTER_VARIABLE, Format};
use crate::{pserver, subprocess, train};
use outrigger_cluster::Failure;

/// The flags whose values differ from child to child, or that the environment replaces.
const REPLACED: [&str; 7] =
    ["save_dir", "port", "pservers", "num_trainers", "trainer_id", "metrics_port", "token_file"];

pub struct Commands<'a> {
    given: &'a Given,
    plan: &'a Plan,
    token: &'a Token,
    is_json: bool,
}

impl<'a> Commands<'a> {
    pub fn new(
        given: &'a Given,
        plan: &'a Plan,
        token: &'a Token,
        is_json: bool,
    ) -> Result<Self, Failure> {
        let commands = Self { given, plan, token, is_json };
        let last_port = plan.processes().last().and_then(|last| commands.metrics_port(last));
        match last_port.filter(|&port| port > u16::MAX.into()) {
            Some(port) => Err(Failure::usage(format_args!(
                "this node's processes need the ports up to {port}; lower --metrics_port"
            ))),
            None => Ok(commands),
        }
    }

    /// `pservers` is what trainers dial.
    pub fn command(&self, process: Process, pservers: &[String]) -> Command {
        let mut command = subprocess::own_binary();
        command.args(match process {
            Process::Pserver(index) => self.pserver(index),
            Process::Trainer(rank) => self.trainer(rank, pservers),
        });
        command.arg(flag("num_trainers", self.plan.trainers));
        command.args(self.metrics_port(process).map(|port| flag("metrics_port", port)));
        command.args((logging::format() == Format::Json).then(|| flag("log_format", "json")));
        let has_result = self.plan.own_trainers.first().map(|&rank| Process::Trainer(rank));
        command.stdout(if has_result == Some(process) { Stdio::piped() } else { Stdio::null() });

        // They have become flags, and would be wrong for all children but one.
        let names = env::vars_os().map(|(name, _)| name);
        for name in names.filter(|name| name.as_encoded_bytes().starts_with(b"PADDLE_")) {
            command.env_remove(name);
        }
        command.envs(self.token.value.iter().map(|token| (TOKEN_VARIABLE, token)));
        command.env(FILTER_VARIABLE, logging::child_filter());
        command
    }

    fn pserver(&self, index: usize) -> Vec<OsString> {
        let folder = self.given.pserver_dir(index);
        let port = self.plan.pservers[index].port();
        let mut arguments =
            vec!["pserver".into(), flag("port", port), path_flag("save_dir", &folder)];
        arguments.extend(self.host_of(index));
        arguments.extend(self.given.for_command::<pserver::Flags>(&REPLACED));
        arguments
    }

    fn trainer(&self, rank: usize, pservers: &[String]) -> Vec<OsString> {
        let mut arguments = vec![
            "train".into(),
            flag("trainer_id", rank),
            flag("pservers", pservers.join(",")),
            path_flag("save_dir", &self.given.save_dir()),
        ];
        // Its metrics are served beside the pservers'.
        arguments.extend(self.plan.own_pservers.first().and_then(|own| self.host_of(own.index)));
        arguments.extend(self.is_json.then(|| "--json".into()));
        let except = [&REPLACED[..], &["memory_limit"]].concat();
        arguments.extend(self.given.for_command::<train::Flags>(&except));
        arguments
    }

    /// `None` where the user has chosen.
    fn host_of(&self, pserver: usize) -> Option<OsString> {
        let own = self.plan.own_pservers.iter().find(|own| own.index == pserver)?;
        let listener = &self.given.listener;
        (listener.host.is_none() && listener.nics.is_none()).then(|| flag("host", own.listen))
    }

    /// Counted through this node if it has the host to itself, and else through the job.
    fn metrics_port(&self, process: Process) -> Option<usize> {
        let first = usize::from(self.given.value::<u16>("metrics_port")?);
        let has_host =
            self.plan.place.of_host == Some(Share::WHOLE) && !self.plan.stays_on_loopback;
        Some(match process {
            _ if first == 0 => 0,
            _ if has_host => first + self.plan.processes().position(|own| own == process)?,
            Process::Pserver(index) => first + index,
            Process::Trainer(rank) => first + self.plan.pservers.len() + rank,
        })
    }
}
