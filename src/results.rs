//! Prints a measurement's context and table, and has the flags that save its result.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use clap::Args;
use outrigger_bench::Machine;
use outrigger_bench::report::files::OutputPaths;
use outrigger_bench::report::{
    Headline, Measurement, RunContext, SideBySideTable, TableRow, headline,
};
use outrigger_bench::soak::{Health, LinkResult, SoakResult};
use outrigger_transport::{Address, Encrypt, Severity, TransportKind};
use serde_json::Value;

use crate::output::Output;
use crate::{flags, logging};
use outrigger_cluster::Failure;
use outrigger_text::colour::Colour;

/// With more links than this, only the worst are listed.
const PRINTED_LINKS: usize = 20;

// The flags that write a result to files. A doc comment here would replace each command's summary.
#[derive(Args)]
#[command(next_help_heading = "Output")]
pub struct OutputFlags {
    /// Write the result as JSON, for `bench compare` and `bench report`
    #[arg(long, value_name = "FILE")]
    save: Option<PathBuf>,
    /// Write the result as one web page
    #[arg(long, value_name = "FILE.html")]
    report: Option<PathBuf>,
}

impl OutputFlags {
    fn paths(&self) -> OutputPaths<'_> {
        OutputPaths { json: self.save.as_deref(), page: self.report.as_deref() }
    }

    /// Checks the output paths, and a soak's `log`, before the run.
    pub fn check(&self, log: Option<&Path>) -> Result<(), Failure> {
        self.paths().check(log)
    }

    /// Prints the result as JSON if that was asked for, and writes the files even if printing fails.
    pub fn write(&self, result: impl Into<Measurement>, output: &Output) -> Result<(), Failure> {
        let measurement = result.into();
        let printed = output.json(&measurement);
        let written = self.paths().write(measurement);
        printed.and(written)
    }
}

/// Describes a run that starts now. `settings` is a JSON object of the command's own flags.
pub fn context(
    measures: &str,
    peers: &[Address],
    settings: Value,
    connection: &flags::ConnectionFlags,
    far_ends: Vec<Machine>,
) -> RunContext {
    let (transport, encrypt) =
        (connection.transport.rdma_tcp, encryption(&connection.transport, peers));
    let mut context = RunContext::over(transport, encrypt);
    context.measures = measures.into();
    context.peer =
        if peers.is_empty() { "pservers on this host".into() } else { flags::list(peers) };
    context.started = format!("{:.19}Z", logging::timestamp());
    let settings: BTreeMap<_, _> =
        serde_json::from_value(settings).expect("settings are an object");
    context.settings.extend(settings);
    context.settings.insert("spin_us".into(), connection.spin_us.into());
    context.machine = Machine::here();
    context.far_ends = far_ends;
    context
}

/// The value of `--encrypt`, except that `auto` counts as `on` where it encrypts. A result then never
/// passes for one without encryption.
fn encryption(transport: &flags::TransportFlags, peers: &[Address]) -> Encrypt {
    let mut addresses = peers.iter().filter_map(|peer| peer.resolve().ok()?.first().copied());
    let is_automatic =
        (transport.rdma_tcp, transport.encrypt) == (TransportKind::Tcp, Encrypt::Auto);
    if is_automatic && addresses.any(|address| !address.ip().to_canonical().is_loopback()) {
        Encrypt::On
    } else {
        transport.encrypt
    }
}

pub fn print_context(context: &RunContext, output: &Output) -> Result<(), Failure> {
    output.say(Colour::Bold, context.title())?;
    for (name, value) in context.details() {
        output.say(Colour::Dim, format_args!("{name:>10}: {value}"))?;
    }
    output.text("")
}

pub fn print_headings<R: TableRow>(output: &Output) -> Result<(), Failure> {
    output.say(Colour::Bold, R::heading_line())
}

pub fn print_row<R: TableRow>(row: &R, colour: Colour, output: &Output) -> Result<(), Failure> {
    output.say(colour, row.line())
}

/// Prints the rows of `table` from `first_row` on. The caption and the headings come before row 0.
pub fn print_side_by_side(
    table: &SideBySideTable,
    first_row: usize,
    output: &Output,
) -> Result<(), Failure> {
    if first_row == 0 {
        output.say(Colour::Plain, &table.caption)?;
        output.say(Colour::Bold, table.heading_line())?;
    }
    table.lines().skip(first_row).try_for_each(|line| output.say(Colour::Plain, line))
}

/// Prints a soak's links, its totals, its verdict and its suspects.
pub fn print_verdict(result: &SoakResult, output: &Output) -> Result<(), Failure> {
    let colour = |health| match health {
        Health::Clean => Colour::Green,
        Health::Degraded => Colour::Yellow,
        Health::Untested | Health::Failed => Colour::Red,
    };
    let mut links: Vec<_> = result.links.iter().collect();
    if links.len() > PRINTED_LINKS {
        links = result.worst_links(PRINTED_LINKS);
        output.text(format_args!("The worst {PRINTED_LINKS} of {} links:", result.links.len()))?;
    }
    print_headings::<LinkResult>(output)?;
    for link in links {
        let colour = if link.health == Health::Clean { Colour::Plain } else { colour(link.health) };
        print_row(link, colour, output)?;
    }
    let Headline { verdict, totals } = headline(result);
    output.text("")?;
    output.say(Colour::Plain, totals)?;
    output.say(colour(result.verdict), verdict)?;
    for suspect in result.suspects.iter().take(PRINTED_LINKS) {
        output.say(Colour::Plain, format_args!("  {}: {}", suspect.place(), suspect.evidence))?;
    }
    Ok(())
}

/// Fails if a soak's verdict is worse than `tolerated`.
pub fn judge(result: &SoakResult, tolerated: Health) -> Result<(), Failure> {
    if result.verdict > tolerated {
        return Err(Failure::new(Severity::Transient, headline(result).verdict));
    }
    Ok(())
}
