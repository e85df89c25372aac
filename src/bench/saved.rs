//! `outrigger bench compare` and `bench report`, which work on saved results.

use std::path::PathBuf;

use clap::Args;
use outrigger_bench::report::files::read_and_draw;
use outrigger_bench::report::{self, FigureChange, Measurement, Results, TableRow, Thresholds};
use outrigger_bench::soak::Health;
use outrigger_transport::Severity;

use crate::flags;
use crate::output::Output;
use crate::results;
use outrigger_cluster::Failure;
use outrigger_text::colour::Colour;

// The flags of `outrigger bench compare`.
#[derive(Args)]
pub struct CompareFlags {
    /// The result to compare with, from --json, --save or --log
    old: PathBuf,
    /// A later result of the same command
    new: PathBuf,
    /// Exit 1 if a median or a rate is worse by more. Twice the time, or half the rate, is 100
    #[arg(long, value_name = "PERCENT", default_value = "10", value_parser = flags::percent)]
    threshold: f64,
    /// The same for the 99th percentile [default: it is only shown]
    #[arg(long, value_name = "PERCENT", value_parser = flags::percent)]
    tail_threshold: Option<f64>,
    /// Draw both on one web page
    #[arg(long, value_name = "FILE.html")]
    report: Option<PathBuf>,
}

// The flags of `outrigger bench report`.
#[derive(Args)]
pub struct ReportFlags {
    /// Results from --json or --save, and logs from `soak --log`
    #[arg(value_name = "FILE", required = true)]
    files: Vec<PathBuf>,
    /// Draw them all on one web page
    #[arg(long, value_name = "FILE.html")]
    report: Option<PathBuf>,
}

pub fn compare(flags: CompareFlags, output: &Output) -> Result<(), Failure> {
    let reports = read_and_draw(&[&flags.old, &flags.new], flags.report.as_deref())?;
    let thresholds = Thresholds { typical: flags.threshold, tail: flags.tail_threshold };
    let comparison = report::compare(&reports[0].1, &reports[1].1, thresholds)?;
    output.json(&comparison)?;
    for (age, (name, measurement)) in ["old", "new"].iter().zip(&reports) {
        let context = measurement.context();
        output.say(
            Colour::Plain,
            format_args!("{age}: {name}, from {}: {}", context.started, context.title()),
        )?;
    }
    for difference in &comparison.differences {
        output.say(Colour::Yellow, format_args!("note: {difference}"))?;
    }
    output.text("")?;
    results::print_headings::<FigureChange>(output)?;
    for changes in comparison.changes.chunk_by(|one, next| one.transport == next.transport) {
        if let Some(transport) = &changes[0].transport {
            output.say(Colour::Bold, format_args!("{transport}:"))?;
        }
        for change in changes {
            let colour = if change.is_regression { Colour::Red } else { Colour::Plain };
            results::print_row(change, colour, output)?;
        }
    }
    match &comparison.regressions[..] {
        [] => output.say(Colour::Green, format_args!("No regression beyond {}%.", flags.threshold)),
        [only] => Err(Failure::new(Severity::Transient, only)),
        [first, rest @ ..] => {
            Err(Failure::new(Severity::Transient, format_args!("{first}, and {} more", rest.len())))
        }
    }
}

pub fn report(flags: ReportFlags, output: &Output) -> Result<(), Failure> {
    let files: Vec<_> = flags.files.iter().map(PathBuf::as_path).collect();
    let reports = read_and_draw(&files, flags.report.as_deref())?;
    let reports: Vec<_> = reports.into_iter().map(|(_, report)| report).collect();
    match &reports[..] {
        [only] => output.json(only)?,
        _ => output.json(&serde_json::json!({"reports": reports}))?,
    }
    for (index, measurement) in reports.iter().enumerate() {
        if index > 0 {
            output.text("")?;
        }
        results::print_context(&measurement.context(), output)?;
        let report = match measurement {
            Measurement::Single(report) => report,
            Measurement::SideBySide(several) => {
                results::print_side_by_side(&several.table(), 0, output)?;
                continue;
            }
        };
        match &report.results {
            Results::Latency { results } => print_table(results, output)?,
            Results::Throughput { results } => print_table(results, output)?,
            Results::Step { results } => print_table(results, output)?,
            Results::Soak(result) => results::print_verdict(result, output)?,
            _ => {}
        }
    }
    for report in reports.iter().flat_map(Measurement::runs) {
        if let Results::Soak(result) = &report.results {
            results::judge(result, Health::Degraded)?;
        }
    }
    Ok(())
}

fn print_table<R: TableRow>(rows: &[R], output: &Output) -> Result<(), Failure> {
    results::print_headings::<R>(output)?;
    rows.iter().try_for_each(|row| results::print_row(row, Colour::Plain, output))
}
