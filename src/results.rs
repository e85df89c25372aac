//! How a measurement is shown and kept: its context, its table, and the files that were asked for.

use std::fs::{self, OpenOptions};
use std::io::{ErrorKind, Read};
use std::path::{Path, PathBuf};

use clap::Args;
use outrigger_bench::Machine;
use outrigger_bench::report::{self, Context, Report, Results, Row, headline};
use outrigger_bench::soak::{Health, LinkResult, SoakResult};
use outrigger_transport::Severity;
use serde_json::Value;

use crate::colour::Colour;
use crate::output::Output;
use crate::{flags, logging};
use outrigger_cluster::Failure;

/// With more links than this, only the worst are listed.
const PRINTED_LINKS: usize = 20;
const RESULT_START: &str = "{\n  \"measures\"";
pub const PAGE_START: &str = "<!DOCTYPE html>";

#[derive(Args)]
#[command(next_help_heading = "Output")]
pub struct Keep {
    /// Write the result as JSON, for `bench compare` and `bench report`
    #[arg(long, value_name = "FILE")]
    save: Option<PathBuf>,
    /// Write the result as one web page
    #[arg(long, value_name = "FILE.html")]
    report: Option<PathBuf>,
}

impl Keep {
    /// Before a run, so that a wrong path does not cost the result.
    pub fn check(&self, log: Option<&Path>) -> Result<(), Failure> {
        let mut named = Vec::new();
        for (path, start) in
            [(log, ""), (self.save.as_deref(), RESULT_START), (self.report.as_deref(), PAGE_START)]
        {
            if let Some(path) = path {
                check_writable(path, start, &named)?;
                named.push(path);
            }
        }
        Ok(())
    }

    /// Measures each case in turn, and prints its row at once. A failure keeps the rows before it.
    pub fn sweep<C, R: Row>(
        &self,
        context: Context,
        cases: impl IntoIterator<Item = C>,
        mut measure: impl FnMut(C) -> Result<R, Failure>,
        results: fn(Vec<R>) -> Results,
        output: &Output,
    ) -> Result<(), Failure> {
        let mut rows = Vec::new();
        let swept = cases.into_iter().try_for_each(|case| {
            rows.push(measure(case)?);
            if rows.len() == 1 {
                print_context(&context, output)?;
                print_headings::<R>(output)?;
            }
            print_row(&rows[rows.len() - 1], Colour::Plain, output)
        });
        if rows.is_empty() {
            return swept;
        }
        swept.and(self.write(Report { context, results: results(rows) }, output))
    }

    /// Tries each form, also after one has failed.
    pub fn write(&self, report: Report, output: &Output) -> Result<(), Failure> {
        let printed = output.json(&report);
        let json =
            || serde_json::to_string_pretty(&report).expect("there are only names for keys") + "\n";
        let saved = self.save.as_deref().map_or(Ok(()), |path| write(path, &json()));
        let named = [(report.results.command().to_owned(), report)];
        let drawn =
            self.report.as_deref().map_or(Ok(()), |path| write(path, &report::page(&named)));
        printed.and(saved).and(drawn)
    }
}

/// It leaves the file as it is. An existing one may be replaced only if it has this `start`, and
/// `others` are in use for something else.
pub fn check_writable(path: &Path, start: &str, others: &[&Path]) -> Result<(), Failure> {
    let place = |path: &Path| path.canonicalize().or_else(|_| std::path::absolute(path)).ok();
    if others.iter().any(|other| place(other) == place(path)) {
        return Err(Failure::usage(format_args!(
            "{path:?} is named twice; give each file a name of its own"
        )));
    }
    let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty());
    let trial = match fs::metadata(path) {
        // Opening a pipe would wait for its reader, and closing it would end that.
        Ok(found) if !found.is_file() && !found.is_dir() => return Ok(()),
        Ok(_) => OpenOptions::new().read(true).append(true).open(path),
        Err(_) => tempfile::tempfile_in(folder.unwrap_or(Path::new("."))),
    };
    let mut found = Vec::new();
    let problem = match trial.and_then(|file| file.take(start.len() as u64).read_to_end(&mut found))
    {
        Ok(_) if found.is_empty() || found == start.as_bytes() => return Ok(()),
        Ok(_) => "it holds something else".into(),
        Err(cause) if cause.kind() == ErrorKind::NotFound => "its folder is missing".into(),
        Err(cause) => cause.kind().to_string(),
    };
    Err(Failure::usage(format_args!("cannot write {path:?}: {problem}; choose another file")))
}

pub fn write(path: &Path, text: &str) -> Result<(), Failure> {
    fs::write(path, text).map_err(Failure::cannot(format_args!("write {path:?}")))?;
    tracing::info!("wrote {path:?}");
    Ok(())
}

/// `settings` is an object of the command's own flags.
pub fn context(
    measures: &str,
    peer: String,
    settings: Value,
    connection: &flags::Connection,
    far_ends: Vec<Machine>,
) -> Context {
    let mut context = Context::default();
    context.measures = measures.into();
    context.transport = connection.rdma_tcp.to_string();
    context.peer = peer;
    context.started = format!("{:.19}Z", logging::timestamp());
    context.settings = serde_json::from_value(settings).expect("settings are an object");
    context.settings.insert("spin_us".into(), connection.spin_us.into());
    context.machine = Machine::here();
    context.far_ends = far_ends;
    context
}

pub fn print_context(context: &Context, output: &Output) -> Result<(), Failure> {
    output.say(Colour::Bold, context.title())?;
    for (name, value) in context.details() {
        output.say(Colour::Dim, format_args!("{name:>10}: {value}"))?;
    }
    output.text("")
}

pub fn print_headings<R: Row>(output: &Output) -> Result<(), Failure> {
    output.say(Colour::Bold, line::<R>(R::COLUMNS.iter().map(|(heading, _)| heading.to_string())))
}

pub fn print_row<R: Row>(row: &R, colour: Colour, output: &Output) -> Result<(), Failure> {
    output.say(colour, line::<R>(row.cells()))
}

fn line<R: Row>(cells: impl IntoIterator<Item = String>) -> String {
    let pad = |(cell, (heading, width)): (String, &(&str, usize))| {
        format!("{cell:>0$}", heading.len().max(*width))
    };
    let cells: Vec<_> = cells.into_iter().zip(R::COLUMNS).map(pad).collect();
    cells.join("  ").trim_end().into()
}

/// A soak's links, its totals, and where to look.
pub fn print_verdict(result: &SoakResult, output: &Output) -> Result<(), Failure> {
    let colour = |health| match health {
        Health::Clean => Colour::Green,
        Health::Degraded => Colour::Yellow,
        Health::Untested | Health::Failed => Colour::Red,
    };
    let mut links: Vec<_> = result.links.iter().collect();
    if links.len() > PRINTED_LINKS {
        links.sort_by(|a, b| {
            b.health.cmp(&a.health).then(a.bytes_per_second.total_cmp(&b.bytes_per_second))
        });
        links.truncate(PRINTED_LINKS);
        output.text(format_args!("The worst {PRINTED_LINKS} of {} links:", result.links.len()))?;
    }
    print_headings::<LinkResult>(output)?;
    for link in links {
        print_row(
            link,
            if link.health == Health::Clean { Colour::Plain } else { colour(link.health) },
            output,
        )?;
    }
    let [verdict, totals] = headline(result);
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
    let [verdict, _] = headline(result);
    if result.verdict > tolerated {
        Err(Failure::new(Severity::Transient, verdict))
    } else {
        Ok(())
    }
}
