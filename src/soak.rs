//! `outrigger soak`.

use std::num::NonZeroU64;
use std::path::PathBuf;
use std::time::Duration;

use clap::{ArgAction, Args};
use outrigger_bench::report::{Report, Results, RunContext};
use outrigger_bench::soak::{Health, Interval, LinkEventKind, Soak, SoakLog, SoakPlan};
use outrigger_transport::Address;
use serde_json::json;

use crate::bench::serve::{self, Servers};
use crate::flags;
use crate::output::Output;
use crate::results::{self, OutputFlags};
use outrigger_cluster::Failure;
use outrigger_text::colour::Colour;

/// The table's headings are repeated after this many lines.
const LINES_PER_HEADING: usize = 40;
/// The most events that are logged for one interval.
const PRINTED_EVENTS: usize = 8;

// The flags of `outrigger soak`.
#[derive(Args)]
pub struct Flags {
    /// Where `bench serve` listens [default: a server process that this command starts]
    #[arg(long, value_name = "HOST[:PORT]", value_parser = serve::address)]
    peer: Option<Address>,
    /// Test every pair of these hosts, each of which runs `bench serve`
    #[arg(long, value_name = "HOST[:PORT],...", value_delimiter = ',', value_parser = serve::address)]
    #[arg(action = ArgAction::Set, conflicts_with = "peer")]
    hosts: Vec<Address>,
    /// How long to send. Ctrl-C ends it early, with a report
    #[arg(long, default_value = "60", value_parser = flags::seconds)]
    seconds: Duration,
    /// The time between two lines [default: 1 up to two minutes, 10 up to an hour, then 60]
    #[arg(long, value_name = "SECONDS", value_parser = flags::seconds)]
    interval: Option<Duration>,
    /// The largest message. Sizes are mixed, from 0 up [default: 4MiB, or a tenth of --bandwidth if less]
    #[arg(long, value_name = "BYTES", value_parser = flags::bytes)]
    size: Option<u64>,
    /// The most bytes a second on each link, each way, such as 100MB [default: no limit]
    #[arg(long, value_name = "BYTES", value_parser = flags::bandwidth)]
    bandwidth: Option<NonZeroU64>,
    /// A longer wait for an echo counts as a stall
    #[arg(long, value_name = "SECONDS", default_value = "1", value_parser = flags::seconds)]
    stall: Duration,
    /// A link that loses more of its packets is degraded
    #[arg(long, value_name = "PERCENT", default_value = "0.1", value_parser = flags::percent)]
    max_loss: f64,
    /// Exit 1 for a degraded link too: one with lost packets or stalls, or a slow one
    #[arg(long)]
    strict: bool,
    #[command(flatten)]
    output_files: OutputFlags,
    /// Write each interval to this new file at once. `bench report` judges it, also after a kill
    #[arg(long, value_name = "FILE")]
    log: Option<PathBuf>,
    #[command(flatten)]
    connection: flags::ConnectionFlags,
}

pub fn run(flags: Flags, output: &Output) -> Result<(), Failure> {
    flags.output_files.check(flags.log.as_deref())?;
    let has_external_peers = flags.peer.is_some() || !flags.hosts.is_empty();
    // A failure to print is reported only at the end, so that the result is still saved.
    let mut printed = Ok(());
    let ((context, result), interrupt) =
        Servers::with(&flags.connection, has_external_peers, flags.size(), |servers| {
            let log = flags.log.as_deref().map(SoakLog::create).transpose()?;
            let (mut soak, context) = flags.start(servers)?;
            log.map_or(Ok(()), |log| soak.log_to(log, &context))?;
            printed = results::print_context(&context, output);
            for line in 0.. {
                let Some(interval) = soak.next_interval()? else { break };
                log_events(&interval);
                if printed.is_ok() {
                    printed = print_interval(&interval, line, output);
                }
            }
            Ok((context, soak.finish()))
        })?;

    let judged =
        results::judge(&result, if flags.strict { Health::Clean } else { Health::Degraded });
    let printed = printed
        .and_then(|()| output.text(""))
        .and_then(|()| results::print_verdict(&result, output));
    let saved = flags
        .output_files
        .write(Report { context, results: Results::Soak(Box::new(result)) }, output);
    saved.and(judged).and(interrupt.check()).and(printed)
}

impl Flags {
    /// The size of the largest message. By default it takes at most a tenth of a second at
    /// `--bandwidth`, since the link is idle in the pause that follows a message.
    fn size(&self) -> u64 {
        let fitting = self.bandwidth.map_or(u64::MAX, |bandwidth| bandwidth.get() / 10);
        self.size.unwrap_or(fitting.min(SoakPlan::new(self.seconds).traffic.size))
    }

    fn start(&self, servers: &mut Servers<'_>) -> Result<(Soak, RunContext), Failure> {
        let mut plan = SoakPlan::new(self.seconds);
        plan.interval = self.interval.unwrap_or(plan.interval);
        plan.max_loss = self.max_loss / 100.0;
        plan.traffic.size = self.size();
        plan.traffic.bandwidth = self.bandwidth.map(u64::from);
        plan.traffic.stall = self.stall;
        let (soak, peers) = if self.hosts.is_empty() {
            let peer = servers.peer_or_start(self.peer.as_ref(), 1)?;
            (Soak::to_peer(&peer, plan, &servers.options, &servers.stopper)?, vec![peer])
        } else {
            (
                Soak::among(&self.hosts, plan, &servers.options, &servers.stopper)?,
                self.hosts.clone(),
            )
        };
        let settings = json!({
            "seconds": self.seconds.as_secs_f64(),
            "size": self.size(),
            "bandwidth": self.bandwidth,
            "stall": self.stall.as_secs_f64(),
            "max_loss": self.max_loss,
        });
        let measures = "checked messages of mixed sizes, and their round trip under load";
        let context =
            results::context(measures, &peers, settings, &self.connection, soak.far_ends().into());
        Ok((soak, context))
    }
}

fn log_events(interval: &Interval) {
    for event in interval.events.iter().take(PRINTED_EVENTS) {
        let line =
            format!("at {:.2} s, {} to {}: {}", event.seconds, event.from, event.to, event.text);
        if event.kind == LinkEventKind::Recovery {
            tracing::info!("{line}")
        } else {
            tracing::warn!("{line}")
        }
    }
    if interval.events.len() > PRINTED_EVENTS {
        tracing::warn!(
            "and {} more events, which --log and --report keep",
            interval.events.len() - PRINTED_EVENTS
        );
    }
}

fn print_interval(interval: &Interval, line: usize, output: &Output) -> Result<(), Failure> {
    if line.is_multiple_of(LINES_PER_HEADING) {
        results::print_headings::<Interval>(output)?;
    }
    let counts = interval.counts;
    let colour = match (counts.wrong | counts.crc_errors | counts.lost_connections, counts.stalls) {
        (0, 0) => Colour::Plain,
        (0, _) => Colour::Yellow,
        _ => Colour::Red,
    };
    results::print_row(interval, colour, output)
}
