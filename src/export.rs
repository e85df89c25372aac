//! `outrigger export`: writes a model file from checkpoints, or from a saved model.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use clap::{ArgGroup, Args, ValueEnum};
use indicatif::HumanBytes;
use outrigger_trainer::{Export, ExportFormat, ExportPass, Exported, OtherPass};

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
    /// Which weights to take from the checkpoints [default: best if the job has a best pass, or else last]
    #[arg(long, conflicts_with = "model")]
    pass: Option<PassFlag>,
}

// The values of `--pass`.
#[derive(Clone, Copy, ValueEnum)]
enum PassFlag {
    /// The pass that keep_best has chosen so far
    Best,
    /// The newest step, which is what `serve --follow` serves
    Last,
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
    let pass = flags.pass.map(|pass| match pass {
        PassFlag::Best => ExportPass::Best,
        PassFlag::Last => ExportPass::Last,
    });
    let export = match &flags.model {
        Some(model) => Export::from_model(model)?,
        None => Export::from_checkpoints(&flags.save_dir, pass)?,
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

    let origin = origin(&exported);
    let (path, size) = (flags.output.display(), HumanBytes(exported.bytes));
    output.say(Colour::Plain, format_args!("wrote {path} ({size}){origin}"))?;
    output.json(&exported)
}

/// Says which pass or step was written, and how to get the other one. Empty for a converted model.
fn origin(exported: &Exported) -> String {
    let Some(steps) = exported.steps else { return String::new() };
    let written = match (exported.best_pass, exported.finished == Some(true)) {
        (Some(pass), true) => format!("the job's best pass, {pass}, at step {steps}"),
        (Some(pass), false) => {
            format!("an unfinished job's best pass so far, {pass}, at step {steps}")
        }
        (None, true) => format!("the job's end at step {steps}"),
        (None, false) => format!("step {steps} of an unfinished job"),
    };
    let other = match exported.other {
        Some(OtherPass::Last { steps }) => format!("; --pass last gives its newest step, {steps}"),
        Some(OtherPass::Best { best_pass, steps }) => {
            format!("; --pass best gives its best pass, {best_pass}, at step {steps}")
        }
        None if exported.best_pass.is_some() => ", which is also its newest step".into(),
        None => String::new(),
    };
    format!(", from {written}{other}")
}
