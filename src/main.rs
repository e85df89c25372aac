//! The `outrigger` command. Each subcommand is a module with its `Flags` and a `run`.

mod bench;
mod completions;
mod demo;
mod doctor;
mod drill;
mod evaluate;
mod exit;
mod export;
mod flags;
mod job;
mod launch;
mod logging;
mod output;
mod predict;
mod pserver;
mod results;
mod scratch;
mod serve;
mod soak;
mod status;
mod token;
mod train;

use std::process::ExitCode;

use clap::{Parser, Subcommand};
use outrigger_transport::Setting;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use output::Output;
use outrigger_cluster::{Failure, events, signals};

/// Parameter-server training over TCP or RDMA, in which a crash does not change the result
#[derive(Parser)]
#[command(version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Print the result as one JSON object
    #[arg(long, global = true, display_order = 900)]
    json: bool,
    /// The form of the log on stderr; json has one object a line
    #[arg(long, global = true, value_name = "FORMAT", default_value = "text", display_order = 901)]
    log_format: logging::LogFormat,
}

#[derive(Subcommand)]
#[allow(clippy::large_enum_variant, reason = "there is only ever one")]
enum Command {
    /// Train a small network, kill a pserver on the way, and see that the model is the same
    Demo(demo::Flags),
    /// Train under kills and network faults, and audit the result
    Drill(drill::Flags),
    /// One rank of the drill's own job, which `drill` starts
    #[command(hide = true)]
    DrillTrainer(drill::trainer::Flags),
    /// Run this node's pservers and trainers, and restart those that die or freeze
    Launch(launch::Flags),
    /// Train a model, as one trainer of a job
    Train(train::Flags),
    /// Hold a job's weights and apply its gradients, until the job has finished
    #[command(version)]
    Pserver(pserver::Flags),
    /// Show where a live job stands, which rank is slowest, and whom its step waits for
    Status(status::Flags),
    /// Print a new token for a job, or one that only reads its metrics or only calls `serve`
    Token(token::Flags),
    /// Score data with a saved model, a line for each record
    Predict(predict::Flags),
    /// Measure a saved model on labelled data: AUC, calibration, recall at K and more
    Evaluate(evaluate::Flags),
    /// Score JSON records with a saved model over HTTP, by KServe's V1 protocol
    Serve(serve::Flags),
    /// Write a model file, or a Python job's tables, from checkpoints, or convert a model for PaddlePaddle
    Export(export::Flags),
    /// Measure the network as training uses it
    #[command(subcommand)]
    Bench(bench::Flags),
    /// Send checked traffic for minutes or days, and name the link or host that fails
    Soak(soak::Flags),
    /// Check this host and the path to each pserver, and say how to mend what is wrong
    Doctor(doctor::Flags),
    /// Print a script with which a shell completes commands and flags
    Completions(completions::Flags),
}

fn main() -> ExitCode {
    Setting::spell_with(|name, formatter| write!(formatter, "--{name}"));
    let (cli, notices) = match events::connect().and_then(|()| flags::parse::<Cli>()) {
        Ok(parsed) => parsed,
        Err(failure) => return fail(&failure),
    };
    let output = Output::new(cli.json);
    let logging = logging::init(cli.log_format);
    notices.iter().for_each(|notice| tracing::info!("{notice}"));
    match logging.and_then(|()| run(cli.command, &output)) {
        Ok(()) => ExitCode::SUCCESS,
        Err(failure) => {
            output.failed(&failure);
            fail(&failure)
        }
    }
}

fn fail(failure: &Failure) -> ExitCode {
    logging::last_line(failure);
    ExitCode::from(failure.status())
}

/// Raises the limit on open files. The usual soft limit of 1,024 exists for programs that use
/// `select`, and a large job has more sockets and row files than that.
fn allow_more_open_files() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
}

fn run(command: Command, output: &Output) -> Result<(), Failure> {
    signals::survive_file_size_limit()?;
    allow_more_open_files();
    match command {
        Command::Completions(flags) => completions::run(flags, flags::program::<Cli>(), output),
        Command::Demo(flags) => demo::run(flags, output),
        Command::Drill(flags) => drill::run(flags, output),
        Command::DrillTrainer(flags) => drill::trainer::run(flags, output),
        Command::Launch(flags) => launch::run(flags, output),
        Command::Train(flags) => train::run(flags, output),
        Command::Pserver(flags) => pserver::run(flags, output),
        Command::Status(flags) => status::run(flags, output),
        Command::Token(flags) => token::run(flags, output),
        Command::Predict(flags) => predict::run(flags, output),
        Command::Evaluate(flags) => evaluate::run(flags, output),
        Command::Serve(flags) => serve::run(flags, output),
        Command::Export(flags) => export::run(flags, output),
        Command::Bench(flags) => bench::run(flags, output),
        Command::Soak(flags) => soak::run(flags, output),
        Command::Doctor(flags) => doctor::run(flags, output),
    }
}
