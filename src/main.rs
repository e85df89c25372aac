//! The `outrigger` command. Each subcommand is a module with its `Flags` and a `run`.

mod bench;
mod children;
mod failure;
mod flags;
mod logging;
mod output;
mod signals;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

use failure::Failure;
use output::Output;

/// Parameter-server training over TCP or RDMA, in which a crash does not change the result
#[derive(Parser)]
#[command(version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Print the result as one JSON object
    #[arg(long, global = true, display_order = 900)]
    json: bool,
}

#[derive(Subcommand)]
enum Command {
    /// Measure the network as training uses it
    #[command(subcommand)]
    Bench(bench::Flags),
}

fn main() -> ExitCode {
    let cli: Cli = match flags::parse() {
        Ok(cli) => cli,
        Err(failure) => return failure.report(),
    };
    let output = Output::new(cli.json);
    match logging::init().and_then(|()| run(cli.command, &output)) {
        Ok(()) => ExitCode::SUCCESS,
        Err(failure) => {
            output.failed(&failure);
            failure.report()
        }
    }
}

fn run(command: Command, output: &Output) -> Result<(), Failure> {
    match command {
        Command::Bench(flags) => bench::run(flags, output),
    }
}
