//! `outrigger demo`: trains one job twice, kills a pserver in the second run, and compares the bits.

mod digits;
mod job;

use std::fmt::Display;
use std::path::Path;
use std::time::{Duration, Instant};
use std::{env, fs};

use clap::Args;
use outrigger_trainer::Report;
use outrigger_transport::{Severity, TransportKind};

use crate::children::Children;
use crate::failure::Failure;
use crate::flags;
use crate::output::{Colour, Output};
use crate::signals::Interrupt;
use job::{CHECKPOINT_PERIOD, Event, Job, LOG_PERIOD, PSERVERS, Settings, TRAINERS};

const MODEL: &str = include_str!("../../examples/mlp.toml");
const VICTIM: usize = 1;
/// Between two checkpoints, so that there is something to replay, and long before the end.
const KILL_STEP: u64 = CHECKPOINT_PERIOD + 2 * LOG_PERIOD;

#[derive(Args)]
pub struct Flags {
    /// The transport. There is no fall-back from one to the other
    #[arg(long, value_name = "tcp|rdma", default_value = "tcp")]
    rdma_tcp: TransportKind,
    /// How long a peer may stay away before it is given up
    #[arg(long, value_name = "SECONDS", default_value = "60", value_parser = flags::seconds)]
    reconnect_timeout: Duration,
}

/// What a run came to.
struct Run {
    report: Report,
    digest: blake3::Hash,
    kills: u32,
}

pub fn run(flags: Flags, output: &Output) -> Result<(), Failure> {
    let children = Children::new();
    let interrupt = Interrupt::catch(children.interrupter())?;
    let folder = tempfile::Builder::new().prefix("outrigger-demo-").tempdir().map_err(|cause| {
        Failure::usage(format_args!(
            "cannot make a folder in {:?}: {}; set TMPDIR to a writable one",
            env::temp_dir(),
            cause.kind()
        ))
    })?;
    // This ends the children, so none is still writing when the folder is removed.
    let result = demonstrate(&flags, children, folder.path(), output);
    interrupt.check().and(result)
}

fn demonstrate(
    flags: &Flags,
    mut children: Children,
    folder: &Path,
    output: &Output,
) -> Result<(), Failure> {
    let write = |name: &str, text: &str| {
        let path = folder.join(name);
        fs::write(&path, text).map_err(Failure::cannot(format_args!("write {path:?}")))?;
        Ok::<_, Failure>(path)
    };
    let [train, test] = digits::split();
    let settings = Settings {
        transport: flags.rdma_tcp,
        host: flags.rdma_tcp.open()?.local_host()?,
        reconnect_timeout: flags.reconnect_timeout,
        model: write("mlp.toml", MODEL)?,
        train_data: write("train.csv", &train.csv)?,
        test_data: write("test.csv", &test.csv)?,
    };
    output.text(format_args!(
        "A neural network learns to read handwritten digits.\n\
         {TRAINERS} trainers reach {PSERVERS} pservers over {}; each pserver holds one shard of the weights.\n\
         {} images to train on and {} to test, {}.",
        flags.rdma_tcp.to_string().to_uppercase(),
        train.rows,
        test.rows,
        digits::CREDIT
    ))?;

    let story = Story::begin("Run 1: undisturbed", output)?;
    let calm = train_once(Job::start(&mut children, &settings, &folder.join("1"))?, None, &story)?;
    let story = Story::begin("Run 2: with a crash", output)?;
    let crashed = train_once(
        Job::start(&mut children, &settings, &folder.join("2"))?,
        Some(KILL_STEP),
        &story,
    )?;
    compare(flags.rdma_tcp, &calm, &crashed, output)
}

fn train_once(mut job: Job, kill_step: Option<u64>, story: &Story) -> Result<Run, Failure> {
    let (mut kills, mut kill_due) = (0, kill_step);
    while let Some(event) = job.next_event()? {
        match event {
            Event::Reached { step } if kill_due.take_if(|due| step >= *due).is_some() => {
                if !job.kill_pserver(VICTIM)? {
                    return Err(kill_missed());
                }
                kills += 1;
                let killed = format_args!("killed pserver {VICTIM} with SIGKILL after step {step}");
                story.tell(story.output.palette.paint(Colour::Red, killed))?;
                job.restart_pserver(VICTIM)?;
                story.tell(format_args!("started pserver {VICTIM} again"))?;
            }
            Event::Reached { .. } => {}
            Event::Recovering { trainer, text } => {
                story.tell(format_args!("trainer {trainer}: {text}"))?
            }
        }
    }
    let report = job.report()?;
    if kill_step.is_some() && (kills == 0 || report.reconnects == 0 || report.replayed_steps == 0) {
        return Err(kill_missed());
    }
    let digest = job.finish()?;
    let accuracy = report.test.accuracy.ok_or_else(|| {
        Failure::new(Severity::Fatal, "trainer 0 reported no accuracy on the test images")
    })?;
    story.tell(format_args!(
        "finished {} steps, with a test accuracy of {:.1}%",
        report.steps,
        accuracy * 100.0
    ))?;
    Ok(Run { report, digest, kills })
}

fn kill_missed() -> Failure {
    let line = "the kill left nothing to replay, so this run shows nothing; run the demo again";
    Failure::new(Severity::Transient, line)
}

fn compare(
    transport: TransportKind,
    calm: &Run,
    crashed: &Run,
    output: &Output,
) -> Result<(), Failure> {
    let identical = calm.digest == crashed.digest;
    output.json(&serde_json::json!({
        "transport": transport.to_string(),
        "kills": crashed.kills,
        "identical": identical,
        "digest": crashed.digest.to_string(),
        "undisturbed_digest": calm.digest.to_string(),
        "steps": crashed.report.steps,
        "reconnects": crashed.report.reconnects,
        "replayed_steps": crashed.report.replayed_steps,
        "test": crashed.report.test,
    }))?;
    let heading = output.palette.paint(Colour::Bold, "BLAKE3 of model.safetensors");
    output.text(format_args!(
        "\n{heading}\n   run 1  {}\n   run 2  {}\n",
        calm.digest, crashed.digest
    ))?;
    if !identical {
        let line = "the crash changed the model, which it never should; report this as a bug";
        return Err(Failure::new(Severity::Fatal, line));
    }
    let verdict = "The models are identical, bit for bit: the crash changed nothing.";
    output.text(output.palette.paint(Colour::Green, verdict))
}

/// A run's heading, and its events with their times.
struct Story<'a> {
    output: &'a Output,
    start: Instant,
}

impl<'a> Story<'a> {
    fn begin(title: &str, output: &'a Output) -> Result<Self, Failure> {
        output.text(format_args!("\n{}", output.palette.paint(Colour::Bold, title)))?;
        Ok(Self { output, start: Instant::now() })
    }

    fn tell(&self, event: impl Display) -> Result<(), Failure> {
        let seconds = self.start.elapsed().as_secs_f64();
        let time = self.output.palette.paint(Colour::Dim, format_args!("{seconds:6.2} s"));
        self.output.text(format_args!("{time}  {event}"))
    }
}
