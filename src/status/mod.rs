//! `outrigger status`: where a live job stands, and what holds it up.

mod json;
mod lateness;
mod names;
mod shard;
mod table;
#[cfg(test)]
mod tests;
mod verdict;

use std::io::{self, ErrorKind, IsTerminal, Write};
use std::time::{Duration, Instant};

use clap::Args;
use outrigger_pserver::SERVICE;
use outrigger_pserver::status::{Observer, ShardStatus, Silence};
use outrigger_transport::{Address, Severity};

use crate::flags::{self, Connection, Pservers};
use crate::logging;
use crate::output::{self, Output};
use outrigger_cluster::Failure;
use shard::{Shard, has_ended, heard};
use verdict::{State, Verdict};

/// Moves the cursor home, and clears the screen from there.
const CLEAR: &str = "\x1b[H\x1b[J";

#[derive(Args)]
#[command(mut_arg("pservers", |flag| {
    flag.default_value("localhost").help("The pservers, as `train` takes them")
}))]
#[command(mut_arg("reconnect_timeout", |flag| flag.help("How long --watch goes on while no shard answers")))]
pub struct Flags {
    #[command(flatten)]
    pservers: Pservers,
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
    connection: Connection,
}

pub fn run(flags: Flags, output: &Output) -> Result<(), Failure> {
    let flags::Shards { dense, sparse } = flags.pservers.shards()?;
    let addresses = [dense, sparse].concat();
    let options = flags.connection.options(SERVICE)?;
    let mut observer = Observer::new(&addresses, &options, flags.timeout)?;
    let mut last_heard = Instant::now();
    loop {
        let next_look = Instant::now() + flags.interval;
        let shards = number(&addresses, observer.look()?);
        let verdict = Verdict::of(&shards, flags.stall);
        match show(&shards, &verdict, &flags, output) {
            Err(error) if error.kind() == ErrorKind::BrokenPipe => return judge(&verdict),
            shown => output::written(shown)?,
        }
        if heard(&shards).any(|(_, status)| !has_ended(status)) {
            last_heard = Instant::now();
        }
        let is_over = matches!(verdict.state, State::Finished | State::Aborted | State::Refused);
        if !flags.watch || is_over || last_heard.elapsed() >= options.reconnect_timeout {
            return judge(&verdict);
        }
        observer.pause(next_look)?;
    }
}

fn number(addresses: &[Address], statuses: Vec<Result<ShardStatus, Silence>>) -> Vec<Shard> {
    let shard = |(place, (address, status)): (usize, (&Address, Result<ShardStatus, _>))| {
        let own = status.as_ref().ok().and_then(|status| status.index);
        Shard { number: own.map_or(place, |own| own as usize), address: address.clone(), status }
    };
    addresses.iter().zip(statuses).enumerate().map(shard).collect()
}

fn show(shards: &[Shard], verdict: &Verdict, flags: &Flags, output: &Output) -> io::Result<()> {
    let mut stdout = output.stream();
    if output.is_json() {
        writeln!(stdout, "{}", json::report(shards, verdict))?;
        return stdout.flush();
    }
    if flags.watch {
        let start = if io::stdout().is_terminal() { CLEAR } else { "\n" };
        writeln!(stdout, "{start}{:.19}Z", logging::timestamp())?;
    }
    for (colour, line) in table::lines(shards, verdict, flags.all) {
        writeln!(stdout, "{}", output.palette.paint(colour, logging::escape(&line)))?;
    }
    stdout.flush()
}

fn judge(verdict: &Verdict) -> Result<(), Failure> {
    match verdict.state {
        State::Training | State::Waiting | State::Finished => Ok(()),
        State::Refused => Err(Failure::usage(&verdict.summary)),
        State::Stalled | State::Unreachable | State::Aborted => {
            Err(Failure::new(Severity::Transient, &verdict.summary))
        }
    }
}
