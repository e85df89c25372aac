//! `outrigger launch`: runs one node's pservers and trainers, and restarts those that die or freeze.

mod commands;
mod forwarded;
mod gpus;

use std::num::{NonZeroU16, NonZeroU32, NonZeroUsize};
use std::path::PathBuf;
use std::sync::Arc;

use clap::Args;
use outrigger_cluster::config::MAX_COUNT;
use outrigger_cluster::launch::{self, LaunchConfig, LaunchResult, Node, Plan, parse_count};
use outrigger_cluster::log::LogLabel;
use outrigger_cluster::{Failure, Process};
use serde_json::{Value, json};

use crate::output::Output;
use crate::{exit, logging};
use commands::ChildCommands;
use forwarded::ForwardedArgs;

// The flags of `outrigger launch`.
#[derive(Args)]
#[group(skip)]
#[command(next_help_heading = "Launch")]
pub struct Flags {
    /// How many pservers the job has [default: those of --pservers, or one for each node]
    #[arg(long, value_name = "N", value_parser = parse_count)]
    num_pservers: Option<NonZeroUsize>,
    /// The job's hosts, one a line, each with Open MPI's slots=N or without
    #[arg(long, value_name = "FILE")]
    hostfile: Option<PathBuf>,
    /// Which node this is, from 0 [default: the scheduler's rank, or by this host's addresses]
    #[arg(long, value_name = "N")]
    node_rank: Option<usize>,
    /// How often a process may be restarted in a row, without the job reaching a new step
    #[arg(long, value_name = "N", default_value = "10")]
    max_restarts: u32,
    /// Where the nodes meet, on the first pserver's host [default: the port after its pservers']
    #[arg(long, value_name = "PORT")]
    launch_port: Option<NonZeroU16>,
    #[command(flatten)]
    forwarded: ForwardedArgs,
    // `forwarded` passes these flags on to the pservers. It sees only the flags of later fields.
    #[command(flatten, next_help_heading = "Launch")]
    _shards: crate::flags::ShardFlags,
}

impl Flags {
    fn config(&self) -> Result<LaunchConfig, Failure> {
        let forwarded = &self.forwarded;
        let [trainers, workers] = ["num_trainers", "num_workers"]
            .map(|flag| forwarded.given::<NonZeroU32>(flag).map(|count| count.get() as usize));
        if trainers.max(workers).is_some_and(|count| count > MAX_COUNT) {
            return Err(Failure::usage(format_args!(
                "a job has at most {MAX_COUNT} trainers; check --num_trainers and --num_workers"
            )));
        }
        Ok(LaunchConfig {
            save_dir: forwarded.given("save_dir").expect("train requires it"),
            num_pservers: self.num_pservers,
            num_workers: workers.or(trainers).and_then(NonZeroUsize::new),
            pservers: forwarded.listed_pservers()?,
            shards_per_pserver: forwarded.pservers.config().ports.count(),
            hostfile: self.hostfile.clone(),
            node_rank: self.node_rank,
            trainer_id: forwarded.given::<u32>("trainer_id").map(|rank| rank as usize),
            port: forwarded.given("port"),
            launch_port: self.launch_port,
            metrics_port: forwarded.given("metrics_port"),
            max_restarts: self.max_restarts,
            listener: forwarded.listener.config(),
        })
    }
}

pub fn run(flags: Flags, output: &Output) -> Result<(), Failure> {
    let config = flags.config()?;
    exit::on_hung_disk(config.listener.connection.reconnect_timeout, output)?;
    let node = Node::find(&config)?;
    logging::set_label(node.label());
    // A scheduler joins the stdout of all nodes, so only the first prints a result.
    let is_quiet = node.is_scheduled && node.rank > 0;
    if is_quiet {
        output.suppress_object();
    }
    let host = node.host_name();
    let log = Arc::new(move |process: Process, record| {
        logging::write(
            &record,
            Some(&LogLabel { process: process.to_string(), host: host.clone() }),
        );
    });
    let plan = Plan::new(&config, node)?;
    let (forwarded, is_json) = (&flags.forwarded, output.is_json());
    let gpus = gpus::deal(forwarded, plan.own_trainers.len(), is_json)?;
    let commands = ChildCommands { forwarded, config: &config, plan: &plan, gpus, is_json };
    let command_lines = |process, pservers: &[String]| commands.arguments(process, pservers);
    let result = launch::run(&config, &plan, &command_lines, log)?;
    if is_quiet { Ok(()) } else { print(&result, output) }
}

fn print(result: &LaunchResult, output: &Output) -> Result<(), Failure> {
    if output.is_json() {
        // A node without a trainer has no report.
        let report = serde_json::from_str(&result.output.concat()).ok().filter(Value::is_object);
        let mut report = report.unwrap_or_else(|| json!({"finished": true}));
        report["process_restarts"] = json!(result.restarts);
        return output.json(&report);
    }
    for line in &result.output {
        output.text(line)?;
    }
    match result.restarts {
        0 => Ok(()),
        1 => output.text("One process was restarted on the way."),
        restarts => {
            output.text(format_args!("Processes were restarted {restarts} times on the way."))
        }
    }
}
