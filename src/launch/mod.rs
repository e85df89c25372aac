//! `outrigger launch`: looks after one node of a job. A scheduler, or the user, places the nodes.
//!
//! [`place`] finds out which node this is, [`plan`] what it runs, and [`supervisor`] runs that. The
//! nodes of a job tell each other how they fare through the [`council`].

mod cause;
mod commands;
mod council;
mod folder;
mod given;
mod network;
mod place;
mod plan;
mod run;
mod supervisor;
mod token;
mod ward;

use std::num::{NonZeroU16, NonZeroU32, NonZeroUsize};
use std::path::PathBuf;
use std::sync::mpsc;
use std::thread;

use clap::Args;
use serde_json::{Value, json};

use crate::logging;
use crate::output::Output;
use crate::signals::{self, Interrupt};
use council::Council;
use given::Given;
use outrigger_cluster::Failure;
use outrigger_cluster::config::MAX_COUNT;
use place::Place;
use plan::Plan;
use supervisor::{Notice, Outcome, Supervisor};
use token::Token;

#[derive(Args)]
#[group(skip)]
#[command(next_help_heading = "Launch")]
pub struct Flags {
    /// How many pservers the job has [default: those of --pservers, or one for each node]
    #[arg(long, value_name = "N", value_parser = count)]
    num_pservers: Option<NonZeroUsize>,
    /// The job's hosts, one a line, each with Open MPI's slots=N or without
    #[arg(long, value_name = "FILE")]
    hostfile: Option<PathBuf>,
    /// Which node this is, from 0 [default: the scheduler's rank, or by this host's addresses]
    #[arg(long, value_name = "N")]
    node_rank: Option<usize>,
    /// How often each process may be restarted
    #[arg(long, value_name = "N", default_value = "10")]
    max_restarts: u32,
    /// Where the nodes meet, on the first pserver's host [default: the port after its pservers']
    #[arg(long, value_name = "PORT")]
    launch_port: Option<NonZeroU16>,
    #[command(flatten)]
    given: Given,
}

impl Flags {
    /// `None` if the user has not said.
    fn trainers(&self) -> Result<Option<NonZeroUsize>, Failure> {
        match self.given.value::<NonZeroU32>("num_trainers").map(|count| count.get() as usize) {
            Some(count) if count > MAX_COUNT => Err(Failure::usage(format_args!(
                "a job has at most {MAX_COUNT} trainers; check --num_trainers"
            ))),
            count => Ok(count.and_then(NonZeroUsize::new)),
        }
    }
}

fn count(text: &str) -> Result<NonZeroUsize, &'static str> {
    let count = text.parse::<NonZeroUsize>().ok().filter(|count| count.get() <= MAX_COUNT);
    count.ok_or("give a whole number from 1 to 65536")
}

pub fn run(flags: Flags, output: &Output) -> Result<(), Failure> {
    let (sender, notices) = mpsc::channel();
    let place = Place::find(&flags)?;
    logging::set_label(place.label());
    let keeps_quiet = place.shares_stdout && place.node > 0;
    if keeps_quiet {
        output.yield_object();
    }
    let plan = Plan::new(&flags, place)?;
    tracing::info!("{plan}");
    warn_if_pinned(&plan);

    // A job of one node draws new ports and has no council, so nothing else keeps out a second one.
    let is_alone = plan.place.nodes == 1;
    let _lock = if is_alone { folder::lock(&flags.given.pserver_dir(0))? } else { None };
    let token = Token::find(&flags.given, &plan)?;
    let signalled = sender.clone();
    Interrupt::catch_with(move |signal| drop(signalled.send(Notice::Signal(signal))))?;
    signals::keep_exit_statuses()?;
    let told = sender.clone();
    let tell = move |news| drop(told.send(Notice::Council(news)));
    let council = Council::join(&flags, &plan, &token, tell)?;
    let commands = commands::Commands::new(&flags.given, &plan, &token, output.is_json())?;
    let outcome = Supervisor::new(&flags, &plan, commands, council, sender).run(&notices)?;
    if plan.runs_first_pserver() {
        token.remove_file();
    }
    if keeps_quiet { Ok(()) } else { print(&outcome, output) }
}

/// mpirun gives a task one core unless it is told otherwise.
fn warn_if_pinned(plan: &Plan) {
    let has_one_core = thread::available_parallelism().is_ok_and(|cores| cores.get() == 1);
    if has_one_core && plan.place.shares_stdout && plan.processes().count() > 1 {
        tracing::warn!(
            "this node's processes share one core; pass --bind-to none to mpirun, or \
             --cpus-per-task to srun"
        );
    }
}

fn print(Outcome { stdout, restarts }: &Outcome, output: &Output) -> Result<(), Failure> {
    if output.is_json() {
        // A node without a trainer has no result.
        let result = serde_json::from_str(stdout).ok().filter(Value::is_object);
        let mut result = result.unwrap_or_else(|| json!({"finished": true}));
        result["process_restarts"] = json!(restarts);
        return output.json(&result);
    }
    stdout.lines().try_for_each(|line| output.text(line))?;
    match restarts {
        0 => Ok(()),
        1 => output.text("One process was restarted on the way."),
        _ => output.text(format_args!("Processes were restarted {restarts} times on the way.")),
    }
}
