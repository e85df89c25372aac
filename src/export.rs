//! `outrigger export`: writes a model file from checkpoints, or from a saved model.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use clap::{ArgGroup, Args, ValueEnum};
use indicatif::HumanBytes;
use outrigger_trainer::{Export, ExportFormat};

use crate::output::Output;
use outrigger_cluster::Failure;
use outrigger_cluster::signals::Interrupt;
use outrigger_text::colour::Colour;

// The flags of `outrigger export`. A doc comment here would become help text.
#[derive(Args)]
#[command(group = ArgGroup::new("source").required(true))]
pub struct Flags {
    /// Every pserver's --save_dir, that of a trainer which ran alone, or the job's s3:// URL. The job may be running
    #[arg(long, value_name = "DIR", num_args = 1.., group = "source")]
    save_dir: Vec<PathBuf>,
    /// A model.safetensors to convert, or its folder, on a disk or as an s3:// URL
    #[arg(long, value_name = "FILE", group = "source")]
    model: Option<PathBuf>,
    /// The file to write. An earlier one stays until the new one is whole
    #[arg(long, value_name = "FILE")]
    output: PathBuf,
    /// [default: by the output's extension, .safetensors, .tar or .onnx]
    #[arg(long)]
    format: Option<FormatFlag>,
}
// The values of `--format`.

#[derive(Clone, Copy, ValueEnum)]
enum FormatFlag {
    /// As `train` saves it
    Safetensors,
    /// PaddlePaddle's tar, which needs tables of a declared size
    Paddle,
    /// A graph for ONNX Runtime, with the scaling of numbers and the tables
    Onnx,
}

impl Flags {
    fn format(&self) -> Result<ExportFormat, Failure> {
        match (self.format, self.output.extension().and_then(|extension| extension.to_str())) {
            (Some(FormatFlag::Safetensors), _) | (None, Some("safetensors")) => {
                Ok(ExportFormat::Safetensors)
            }
            (Some(FormatFlag::Paddle), _) | (None, Some("tar")) => Ok(ExportFormat::Paddle),
            (Some(FormatFlag::Onnx), _) | (None, Some("onnx")) => Ok(ExportFormat::Onnx),
            (None, _) => Err(Failure::usage(format_args!(
                "--output {:?} ends in none of .safetensors, .tar and .onnx; rename it, or pass --format",
                self.output
            ))),
        }
    }
}

pub fn run(flags: Flags, output: &Output) -> Result<(), Failure> {
    let format = flags.format()?;
    let export = match &flags.model {
        Some(model) => Export::from_model(model)?,
        None => Export::from_checkpoints(&flags.save_dir)?,
    };
    // Until here a signal may end the process outright, since there is no temporary file to remove.
    let stop = Arc::new(AtomicBool::new(false));
    let on_signal = stop.clone();
    let interrupt = Interrupt::catch(move || on_signal.store(true, Ordering::Relaxed))?;
    let exported = match export.write(&flags.output, format, &stop) {
        Ok(exported) => exported,
        Err(error) => {
            // A signal makes the write fail, and is then the real cause.
            interrupt.check().map_err(|stopped| stopped.with_remedy("--output is as it was"))?;
            return Err(error.into());
        }
    };

    let origin = match (exported.steps, exported.finished, exported.best_pass) {
        (Some(steps), _, Some(pass)) => {
            format!(", from the job's best pass, {pass}, at step {steps}")
        }
        (Some(steps), Some(true), _) => format!(", from the job's end at step {steps}"),
        (Some(steps), ..) => format!(", from step {steps} of an unfinished job"),
        (None, ..) => String::new(),
    };
    let (path, size) = (flags.output.display(), HumanBytes(exported.bytes));
    output.say(Colour::Plain, format_args!("wrote {path} ({size}){origin}"))?;
    output.json(&exported)
}
