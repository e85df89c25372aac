//! `outrigger predict`: one line for each record, in the input's order.

use std::io::{self, Write};
use std::num::NonZeroUsize;
use std::path::PathBuf;

use clap::Args;
use outrigger_trainer::{
    Prediction, Predictions, Predictor, RecordOutput, ScoringOptions, TableOptions, Unseen,
};

use crate::output::{self, Output};
use crate::{flags, logging};
use outrigger_cluster::Failure;

/// The most columns that one log line about unseen values lists.
const COLUMNS_PER_LINE: usize = 30;

// The flags of `outrigger predict`.
#[derive(Args)]
pub struct Flags {
    /// A model.safetensors, or its folder
    #[arg(long, value_name = "FILE")]
    model: PathBuf,
    /// Files, folders or globs like the training data. They need no labels
    #[arg(long, value_name = "FILE", required = true, num_args = 1..)]
    data: Vec<PathBuf>,
    /// Columns to copy beside the scores, such as ids; the result is then CSV with a header
    #[arg(long, value_name = "COLUMN,...", value_delimiter = ',')]
    keep: Vec<String>,
    /// Write the scores to a .csv, .tsv or .parquet file
    #[arg(long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Columns whose values may all be new, as in a file of new users; alone, any column
    #[arg(long, value_name = "COLUMN,...", value_delimiter = ',')]
    #[arg(num_args = 0..=1, default_missing_value = "*")]
    allow_unseen: Vec<String>,
    /// With more than two classes, print the probability of each, not the most probable one's label
    #[arg(long)]
    probabilities: bool,
    /// Write this layer's vector for each record, not the score; the data needs only the columns that it reads
    #[arg(long, value_name = "NAME", conflicts_with = "probabilities")]
    layer: Option<String>,
    /// Threads that compute the layers
    #[arg(long, value_name = "N", default_value = "1", value_parser = flags::threads)]
    trainer_count: NonZeroUsize,
    #[command(flatten)]
    dialect: flags::DialectFlags,
}

/// Prints the scores to stdout: one line for each record, or one JSON object for all of them.
struct Printer<'a, W> {
    out: W,
    classes: &'a [String],
    /// What the records' outputs are called: `scores` or `vectors`.
    noun: &'static str,
    is_json: bool,
    prints_probabilities: bool,
}

pub fn run(flags: Flags, output: &Output) -> Result<(), Failure> {
    if output.is_json() && !flags.keep.is_empty() && flags.output.is_none() {
        return Err(Failure::usage(
            "--keep makes a table, which --json has no room for; add --output FILE",
        ));
    }
    let predictor = Predictor::open(&flags.model)?;
    let mut predictions = predictor.score(&ScoringOptions {
        data: flags.data,
        dialect: flags.dialect.options(),
        keep: flags.keep.clone(),
        layer: flags.layer.clone(),
        allow_unseen: flags.allow_unseen,
        threads: flags.trainer_count,
    })?;
    let classes = predictor.classes();
    let noun = if flags.layer.is_some() { "vectors" } else { "scores" };
    if flags.layer.is_none() {
        log_classes(classes, flags.probabilities);
    }
    let table = TableOptions { has_probabilities: flags.probabilities };
    if let Some(path) = &flags.output {
        predictions.write_file(path, table)?;
        let (rows, unseen) = (predictions.records(), predictions.unseen());
        output.json(&serde_json::json!({"classes": classes, "rows": rows, "unseen": unseen}))?;
        output.text(format_args!("Wrote {rows} {noun} to {path:?}."))?;
    } else if !flags.keep.is_empty() {
        output::written(predictions.write_delimited(output.stream(), b',', table)?)?;
    } else {
        let mut printer = Printer {
            out: output.stream(),
            classes,
            noun,
            is_json: output.is_json(),
            prints_probabilities: flags.probabilities,
        };
        match printer.print_all(&mut predictions) {
            Ok(scoring) => scoring?,
            Err(cause) => output::written(Err(cause))?,
        }
    }
    log_unseen(&predictions.unseen());
    Ok(())
}

/// Says which classes the scores are the probabilities of.
pub fn log_classes(classes: &[String], has_probabilities: bool) {
    match classes {
        [_, positive] => tracing::info!("each score is the probability of {positive:?}"),
        [_, _, _, ..] if has_probabilities => {
            tracing::info!("the probabilities are those of {classes:?}")
        }
        _ => {}
    }
}

pub fn log_unseen(columns: &[Unseen]) {
    let share = |Unseen { column, values, unseen }: &Unseen| match values {
        0 => format!("{column:?} has no values"),
        _ => format!("{column:?} {:.1}%", 100.0 * *unseen as f64 / *values as f64),
    };
    for columns in columns.chunks(COLUMNS_PER_LINE) {
        let shares: Vec<String> = columns.iter().map(share).collect();
        tracing::info!("values unseen in training: {}", shares.join(", "));
    }
}

impl<W: Write> Printer<'_, W> {
    /// Scores and prints every record. The outer error is a failure to write to stdout. The inner
    /// error is a failure to score, after which the JSON object is still closed properly.
    fn print_all(&mut self, predictions: &mut Predictions<'_>) -> io::Result<Result<(), Failure>> {
        if self.is_json {
            write!(
                self.out,
                r#"{{"classes":{},"{}":["#,
                serde_json::json!(self.classes),
                self.noun
            )?;
        }
        let mut separator = "";
        let outcome = loop {
            match predictions.next_record() {
                Ok(Some(record)) if self.is_json => {
                    self.out.write_all(separator.as_bytes())?;
                    separator = ",";
                    self.print_json(record)?;
                }
                Ok(Some(record)) => self.print_line(record)?,
                Ok(None) => break Ok(()),
                Err(error) => break Err(Failure::from(error)),
            }
        };
        if self.is_json {
            self.close_json(&outcome, &predictions.unseen())?;
        }
        self.out.flush()?;
        Ok(outcome)
    }

    /// Ends the list of scores, and adds the unseen values or the error.
    fn close_json(&mut self, outcome: &Result<(), Failure>, unseen: &[Unseen]) -> io::Result<()> {
        match outcome {
            Ok(()) if unseen.is_empty() => writeln!(self.out, "]}}"),
            Ok(()) => writeln!(self.out, r#"],"unseen":{}}}"#, serde_json::json!(unseen)),
            Err(failure) => {
                let (error, status) = (serde_json::json!(failure.to_string()), failure.status());
                writeln!(self.out, r#"],"error":{error},"status":{status}}}"#)
            }
        }
    }

    fn print_json(&mut self, record: RecordOutput<'_>) -> serde_json::Result<()> {
        let prediction = match record {
            RecordOutput::Prediction(prediction) => prediction,
            RecordOutput::Vector(vector) => return serde_json::to_writer(&mut self.out, vector),
        };
        match prediction {
            Prediction::Score(score) => serde_json::to_writer(&mut self.out, &score),
            Prediction::Class { probabilities, .. } if self.prints_probabilities => {
                serde_json::to_writer(&mut self.out, probabilities)
            }
            Prediction::Class { best, .. } => {
                serde_json::to_writer(&mut self.out, &self.classes[best])
            }
        }
    }

    fn print_line(&mut self, record: RecordOutput<'_>) -> io::Result<()> {
        let prediction = match record {
            RecordOutput::Prediction(prediction) => prediction,
            RecordOutput::Vector(vector) => return self.print_numbers(vector),
        };
        match prediction {
            Prediction::Score(score) => self.print_numbers(&[score]),
            Prediction::Class { probabilities, .. } if self.prints_probabilities => {
                self.print_numbers(probabilities)
            }
            Prediction::Class { best, .. } => {
                writeln!(self.out, "{}", logging::escape(&self.classes[best]))
            }
        }
    }

    fn print_numbers(&mut self, numbers: &[f32]) -> io::Result<()> {
        for (index, number) in numbers.iter().enumerate() {
            // `Debug` prints the shortest digits that give the same f32, and an exponent if tiny.
            write!(self.out, "{}{number:?}", if index > 0 { "\t" } else { "" })?;
        }
        writeln!(self.out)
    }
}
