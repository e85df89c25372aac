//! `outrigger predict`: one line for each record, in the input's order.

use std::io::{self, Write};
use std::num::NonZeroUsize;
use std::path::PathBuf;

use clap::Args;
use outrigger_trainer::{Prediction, Predictions, Predictor};

use crate::failure::Failure;
use crate::output::{self, Output};
use crate::{flags, logging};

#[derive(Args)]
pub struct Flags {
    /// A model.safetensors, or its folder
    #[arg(long, value_name = "FILE")]
    model: PathBuf,
    /// Files, folders or globs like the training data. They need no labels
    #[arg(long, value_name = "FILE", required = true, num_args = 1..)]
    data: Vec<PathBuf>,
    /// With more than two classes, print the probability of each, not the most probable one's label
    #[arg(long)]
    probabilities: bool,
    /// Threads that compute the layers
    #[arg(long, value_name = "N", default_value = "1", value_parser = flags::threads)]
    trainer_count: NonZeroUsize,
    #[command(flatten)]
    dialect: flags::DialectFlags,
}

struct Printer<'a, W> {
    out: W,
    classes: &'a [String],
    is_json: bool,
    prints_probabilities: bool,
}

pub fn run(flags: Flags, output: &Output) -> Result<(), Failure> {
    let predictor = Predictor::open(&flags.model)?;
    let predictions =
        predictor.score(&flags.data, &flags.dialect.options(), flags.trainer_count)?;
    let classes = predictor.classes();
    match classes {
        [_, positive] => tracing::info!("each score is the probability of {positive:?}"),
        [_, _, _, ..] if flags.probabilities => {
            tracing::info!("the probabilities are those of {classes:?}")
        }
        _ => {}
    }
    let mut printer = Printer {
        out: output.stream(),
        classes,
        is_json: output.is_json(),
        prints_probabilities: flags.probabilities,
    };
    printer.print_all(predictions).unwrap_or_else(|cause| output::written(Err(cause)))
}

impl<W: Write> Printer<'_, W> {
    /// The outer error is stdout's. After the inner one, the JSON object is still whole.
    fn print_all(&mut self, mut predictions: Predictions<'_>) -> io::Result<Result<(), Failure>> {
        if self.is_json {
            write!(self.out, r#"{{"classes":{},"scores":["#, serde_json::json!(self.classes))?;
        }
        let mut separator = "";
        let outcome = loop {
            match predictions.next_record() {
                Ok(Some(prediction)) if self.is_json => {
                    self.out.write_all(std::mem::replace(&mut separator, ",").as_bytes())?;
                    self.print_json(prediction)?;
                }
                Ok(Some(prediction)) => self.print_line(prediction)?,
                Ok(None) => break Ok(()),
                Err(error) => break Err(Failure::from(error)),
            }
        };
        match &outcome {
            _ if !self.is_json => {}
            Ok(()) => writeln!(self.out, "]}}")?,
            Err(failure) => {
                let (error, status) = (serde_json::json!(failure.to_string()), failure.status());
                writeln!(self.out, r#"],"error":{error},"status":{status}}}"#)?;
            }
        }
        self.out.flush().map(|()| outcome)
    }

    fn print_json(&mut self, prediction: Prediction<'_>) -> serde_json::Result<()> {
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

    fn print_line(&mut self, prediction: Prediction<'_>) -> io::Result<()> {
        let numbers = match &prediction {
            Prediction::Score(score) => std::slice::from_ref(score),
            Prediction::Class { probabilities, .. } if self.prints_probabilities => probabilities,
            Prediction::Class { best, .. } => {
                return writeln!(self.out, "{}", logging::escape(&self.classes[*best]));
            }
        };
        for (index, number) in numbers.iter().enumerate() {
            // The shortest digits that give the same f32, with an exponent for a tiny one.
            write!(self.out, "{}{number:?}", if index > 0 { "\t" } else { "" })?;
        }
        writeln!(self.out)
    }
}
