//! Measures each case of a benchmark over each transport, and prints the table as it grows.

use std::collections::HashSet;

use outrigger_bench::report::{Measurement, Report, Results, RunContext, SideBySide, TableRow};
use outrigger_cluster::Failure;
use outrigger_text::colour::Colour;

use crate::output::Output;
use crate::results::{self, OutputFlags};

/// A benchmark's cases over one or more transports. `R` is the result of one case.
pub struct Sweep<'a, R> {
    /// The context of each transport's run, and the run's rows so far.
    runs: Vec<(RunContext, Vec<R>)>,
    results: fn(Vec<R>) -> Results,
    output: &'a Output,
}

impl<'a, R: TableRow + Clone> Sweep<'a, R> {
    /// A sweep with one run for each of `contexts`.
    pub fn new(
        contexts: Vec<RunContext>,
        results: fn(Vec<R>) -> Results,
        output: &'a Output,
    ) -> Self {
        let runs = contexts.into_iter().map(|context| (context, Vec::new())).collect();
        Self { runs, results, output }
    }

    /// Calls `measure` with each run's index and each case, and writes the result. The transports take
    /// turns within a case, so that a change in the host's load affects them alike. After a failure,
    /// the earlier rows are still saved.
    pub fn run<C: Copy>(
        mut self,
        cases: impl IntoIterator<Item = C>,
        mut measure: impl FnMut(usize, C) -> Result<R, Failure>,
        files: &OutputFlags,
    ) -> Result<(), Failure> {
        self.check_labels_differ()?;
        let is_side_by_side = self.runs.len() > 1;
        let swept = cases.into_iter().enumerate().try_for_each(|(row, case)| {
            for (index, (context, rows)) in self.runs.iter_mut().enumerate() {
                let result = measure(index, case);
                rows.push(if is_side_by_side { name_transport(result, context)? } else { result? });
            }
            self.print_row(row)
        });
        if self.runs[0].1.is_empty() {
            return swept;
        }
        swept.and(files.write(self.measurement(), self.output))
    }

    /// Runs with different flags can still be alike, since `--encrypt=auto` depends on the address.
    fn check_labels_differ(&self) -> Result<(), Failure> {
        let mut seen = HashSet::new();
        for label in self.runs.iter().map(|(context, _)| context.label()) {
            if !seen.insert(label.clone()) {
                return Err(Failure::usage(format_args!(
                    "two runs would both measure {label}, since --encrypt=auto encrypts beyond \
                     loopback; to compare with and without encryption, give --encrypt=off,on"
                )));
            }
        }
        Ok(())
    }

    fn print_row(&self, row: usize) -> Result<(), Failure> {
        let measurement = self.measurement();
        if row == 0 {
            results::print_context(&measurement.context(), self.output)?;
        }
        if let Measurement::SideBySide(several) = measurement {
            return results::print_side_by_side(&several.table(), row, self.output);
        }
        if row == 0 {
            results::print_headings::<R>(self.output)?;
        }
        results::print_row(&self.runs[0].1[row], Colour::Plain, self.output)
    }

    /// All that has been measured so far.
    fn measurement(&self) -> Measurement {
        let runs = self.runs.iter().cloned();
        let mut reports: Vec<_> =
            runs.map(|(context, rows)| Report { context, results: (self.results)(rows) }).collect();
        if reports.len() == 1 {
            return reports.remove(0).into();
        }
        Measurement::SideBySide(SideBySide::new(reports).expect("each transport is listed once"))
    }
}

/// Adds the run's transport to the line of a failure.
fn name_transport<T>(result: Result<T, Failure>, context: &RunContext) -> Result<T, Failure> {
    result.map_err(|failure| {
        let line = format!("over {}: {failure}", context.label());
        failure.with_line(line)
    })
}
