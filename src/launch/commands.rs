//! The command line of each process that `launch` starts.

use std::ffi::OsString;

use outrigger_cluster::Process;
use outrigger_cluster::launch::{LaunchConfig, Plan};
use outrigger_pserver::default_replay_memory;

use super::forwarded::ForwardedArgs;
use crate::flags::{flag, path_flag};
use crate::{pserver, train};

/// The flags that are not forwarded: their values differ from child to child, or travel in the
/// children's environment.
const REPLACED: [&str; 8] = [
    "save_dir",
    "port",
    "pservers",
    "num_pservers",
    "num_workers",
    "trainer_id",
    "metrics_port",
    "token_file",
];

/// All that goes into the children's command lines.
pub struct ChildCommands<'a> {
    pub forwarded: &'a ForwardedArgs,
    pub config: &'a LaunchConfig,
    pub plan: &'a Plan,
    /// The GPUs of each of this node's trainers. It is empty if they all get the user's `--gpu_id`.
    pub gpus: Vec<Vec<u32>>,
    pub is_json: bool,
}

impl ChildCommands<'_> {
    /// `pservers` is what trainers dial.
    pub fn arguments(&self, process: Process, pservers: &[String]) -> Vec<OsString> {
        let mut arguments = match process {
            Process::Pserver(index) => self.pserver(index),
            Process::Trainer(worker) => self.trainer(worker, pservers),
            Process::BenchServer(_) => unreachable!("a job has no bench server"),
        };
        let listener = &self.config.listener;
        if listener.host.is_none() && listener.nics.is_none() {
            arguments.extend(self.plan.listen_address(process).map(|host| flag("host", host)));
        }
        arguments.extend(self.plan.metrics_port(process).map(|port| flag("metrics_port", port)));
        arguments
    }

    fn pserver(&self, index: usize) -> Vec<OsString> {
        let mut arguments = vec![
            "pserver".into(),
            flag("port", self.plan.pservers[index].port()),
            path_flag("save_dir", &self.config.pserver_dir(index)),
            path_flag("job_dir", &self.config.save_dir),
            flag("num_pservers", self.plan.pservers.len()),
            "--await_trainers".into(),
        ];
        arguments.extend(self.forwarded.for_command::<pserver::Flags>(&REPLACED));
        arguments
    }

    fn trainer(&self, worker: usize, pservers: &[String]) -> Vec<OsString> {
        let mut arguments = vec![
            "train".into(),
            flag("trainer_id", worker),
            flag("num_workers", self.plan.trainers),
            flag("pservers", pservers.join(",")),
            path_flag("save_dir", &self.config.save_dir),
        ];
        if self.is_json {
            arguments.push("--json".into());
        }
        if self.forwarded.given::<u64>("replay_memory").is_none() {
            // The node's trainers share its cgroup.
            let bytes = default_replay_memory(self.plan.own_trainers.len());
            arguments.push(flag("replay_memory", bytes));
        }
        let mut except = [&REPLACED[..], &["memory_limit"]].concat();
        let mut dealt = self.plan.own_trainers.iter().zip(&self.gpus);
        if let Some((_, ids)) = dealt.find(|(own, _)| **own == worker) {
            let ids = Vec::from_iter(ids.iter().map(u32::to_string));
            arguments.push(flag("gpu_id", ids.join(",")));
            except.push("gpu_id");
        }
        arguments.extend(self.forwarded.for_command::<train::Flags>(&except));
        arguments
    }
}
