//! `outrigger doctor`.

use std::num::NonZeroU16;
use std::path::PathBuf;

use clap::{ArgAction, Args};
use outrigger_bench::Machine;
use outrigger_bench::doctor::{self, Diagnosis, Finding, Level};
use outrigger_pserver::SERVICE;
use outrigger_transport::{Address, Severity, TransportKind};

use crate::flags;
use crate::output::Output;
use outrigger_cluster::Failure;
use outrigger_text::colour::Colour;

// The flags of `outrigger doctor`.
#[derive(Args)]
#[command(mut_arg("reconnect_timeout", |flag| flag.default_value("5").help("How long each stage of a path may take")))]
pub struct Flags {
    /// Also check the path to each of these running pservers. Their job is not disturbed
    #[arg(long, value_name = "HOST[:PORT],...", value_delimiter = ',', value_parser = flags::pserver_address)]
    #[arg(action = ArgAction::Set)]
    pservers: Vec<Address>,
    /// The shards of each pserver, on consecutive ports
    #[arg(long, value_name = "N", default_value = "1")]
    ports_num: NonZeroU16,
    /// Where the job would save
    #[arg(long, value_name = "DIR", default_value = ".")]
    save_dir: PathBuf,
    /// Where a pserver on this host would listen
    #[arg(long, default_value_t = flags::PSERVER_PORT)]
    port: u16,
    #[command(flatten)]
    connection: flags::ConnectionFlags,
}

pub fn run(flags: Flags, output: &Output) -> Result<(), Failure> {
    let mut shards = Vec::new();
    for first in &flags.pservers {
        let ports = first.consecutive(flags.ports_num.get().into());
        shards.extend(ports.map_err(|_| {
            Failure::usage("--ports_num reaches past port 65535; check --pservers")
        })?);
    }
    let (machine, transport) = (Machine::here(), flags.connection.transport.rdma_tcp);
    if transport != TransportKind::Rdma {
        flags.connection.transport.open()?;
    }
    let mut diagnosis = Diagnosis::default();
    let findings = doctor::host(
        transport,
        &flags.connection.transport.settings(),
        flags.port,
        &flags.save_dir,
    );
    print(&format!("This host, for {transport}: {machine}"), &findings, output)?;
    diagnosis.add(None, findings);

    // The host's findings already report it if RDMA does not open.
    if !shards.is_empty() && flags.connection.transport.open().is_ok() {
        let paths = doctor::paths(&shards, &flags.connection.options(SERVICE)?)?;
        for (shard, findings) in shards.iter().zip(paths) {
            print(&format!("The path to {shard}"), &findings, output)?;
            diagnosis.add(Some(shard.to_string()), findings);
        }
    } else if !shards.is_empty() {
        tracing::warn!("skipped the paths to the pservers, since {transport} does not work here");
    }

    let (failures, warnings) = (diagnosis.count(Level::Failure), diagnosis.count(Level::Warning));
    output.json(&serde_json::json!({
        "transport": transport.to_string(),
        "machine": machine,
        "failures": failures,
        "warnings": warnings,
        "findings": diagnosis.findings,
    }))?;
    output.text(format_args!("Failures: {failures}. Warnings: {warnings}."))?;
    match diagnosis.first_failure() {
        Some(line) => Err(Failure::new(Severity::Transient, line)),
        None => Ok(()),
    }
}

fn print(title: &str, findings: &[Finding], output: &Output) -> Result<(), Failure> {
    output.say(Colour::Bold, title)?;
    for Finding { level, check, text, remedy, .. } in findings {
        let (word, colour) = match level {
            Level::Ok => ("ok", Colour::Plain),
            Level::Note => ("note", Colour::Plain),
            Level::Warning => ("WARNING", Colour::Yellow),
            Level::Failure => ("FAILURE", Colour::Red),
        };
        output.say(colour, format_args!("  {word:<9}{check:<20}{text}"))?;
        if let Some(remedy) = remedy {
            output.say(Colour::Dim, format_args!("{:31}→ {remedy}", ""))?;
        }
    }
    output.text("")
}
