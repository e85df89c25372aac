//! `outrigger status`: where a live job stands, and what holds it up.

use std::io::{self, ErrorKind, IsTerminal, Write};
use std::time::{Duration, Instant};

use clap::Args;
use outrigger_pserver::SERVICE;
use outrigger_pserver::status::Observer;
use outrigger_transport::Severity;

use crate::flags::{self, ConnectionFlags, PserverListFlags};
use crate::logging;
use crate::output::{self, Output};
use outrigger_cluster::Failure;
use outrigger_cluster::diagnosis::{JobDiagnosis, JobState, ShardView, to_json, to_lines};

/// Moves the cursor home, and clears the screen from there.
const CLEAR: &str = "\x1b[H\x1b[J";

#[derive(Args)]
#[command(mut_arg("pservers", |flag| {
    flag.default_value("localhost").help("The pservers, as `train` takes them")
}))]
// The flags of `outrigger status`.
#[command(mut_arg("reconnect_timeout", |flag| flag.help("How long --watch goes on while no shard answers")))]
pub struct Flags {
    #[command(flatten)]
    pservers: PserverListFlags,
    /// Look again and again, until the job ends. With --json, each look is a line
    #[arg(long)]
    watch: bool,
    /// The time between two looks
    #[arg(long, value_name = "SECONDS", default_value = "1", value_parser = flags::seconds)]
    interval: Duration,
    /// How long a shard has to answer
    #[arg(long, value_name = "SECONDS", default_value = "2", value_parser = flags::seconds)]
    timeout: Duration,
    /// A longer wait counts as a stall, even if no process is missing
    #[arg(long, value_name = "SECONDS", default_value = "60", value_parser = flags::seconds)]
    stall: Duration,
    /// Give every shard a row, also in a large job
    #[arg(long)]
    all: bool,
    #[command(flatten)]
    connection: ConnectionFlags,
}

pub fn run(flags: Flags, output: &Output) -> Result<(), Failure> {
    let flags::Shards { dense, sparse, .. } = flags.pservers.shards()?;
    let addresses = [dense, sparse].concat();
    let options = flags.connection.options(SERVICE)?;
    let mut observer = Observer::new(&addresses, &options, flags.timeout)?;
    let mut last_heard = Instant::now();
    loop {
        let next_poll = Instant::now() + flags.interval;
        let shards = ShardView::all(&addresses, observer.look()?);
        let diagnosis = JobDiagnosis::of(&shards, flags.stall);
        match show(&shards, &diagnosis, &flags, output) {
            Err(error) if error.kind() == ErrorKind::BrokenPipe => return to_result(&diagnosis),
            shown => output::written(shown)?,
        }
        if shards.iter().any(ShardView::is_live) {
            last_heard = Instant::now();
        }
        let is_over =
            matches!(diagnosis.state, JobState::Finished | JobState::Aborted | JobState::Refused);
        if !flags.watch || is_over || last_heard.elapsed() >= options.reconnect_timeout {
            return to_result(&diagnosis);
        }
        observer.pause(next_poll)?;
    }
}

fn show(
    shards: &[ShardView],
    diagnosis: &JobDiagnosis,
    flags: &Flags,
    output: &Output,
) -> io::Result<()> {
    let mut stdout = output.stream();
    if output.is_json() {
        writeln!(stdout, "{}", to_json(shards, diagnosis, &logging::timestamp()))?;
        return stdout.flush();
    }
    if flags.watch {
        let start = if io::stdout().is_terminal() { CLEAR } else { "\n" };
        writeln!(stdout, "{start}{:.19}Z", logging::timestamp())?;
    }
    for (colour, line) in to_lines(shards, diagnosis, flags.all) {
        writeln!(stdout, "{}", output.palette.paint(colour, logging::escape(&line)))?;
    }
    stdout.flush()
}

/// Turns the diagnosis into the exit status.
fn to_result(diagnosis: &JobDiagnosis) -> Result<(), Failure> {
    match diagnosis.state {
        JobState::Training | JobState::Waiting | JobState::Finished => Ok(()),
        JobState::Refused => Err(Failure::usage(&diagnosis.summary)),
        JobState::Stalled | JobState::Unreachable | JobState::Aborted => {
            Err(Failure::new(Severity::Transient, &diagnosis.summary))
        }
    }
}
