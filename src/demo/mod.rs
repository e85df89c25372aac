//! `outrigger demo`: trains one job twice, kills a pserver in the second run, and compares the bits.

mod digits;

use std::ffi::OsString;
use std::fmt::Display;
use std::fs;
use std::path::Path;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};

use clap::Args;
use outrigger_cluster::local_job::{LocalJob, TrainerCounts};
use outrigger_cluster::supervisor::{Notice, Supervisor, SupervisorOptions};
use outrigger_cluster::{Failure, Process};
use outrigger_text::colour::Colour;
use outrigger_trainer::TrainingReport;
use outrigger_transport::{Secret, Severity, TransportKind};

use crate::flags::{flag, path_flag};
use crate::job::LocalCommands;
use crate::output::Output;
use crate::{flags, logging, scratch};

const MODEL: &str = include_str!("../../examples/mlp.toml");
const PSERVERS: usize = 2;
const TRAINERS: usize = 2;
const CHECKPOINT_PERIOD: u64 = 50;
const TRAIN_ROWS: usize = 1440;
const TEST_ROWS: usize = 360;
/// The passes over the data. They are few, so that the demo also suits an emulated machine.
const PASSES: u64 = 5;
const BATCH_SIZE: u64 = 16;
const VICTIM: Process = Process::Pserver(1);
/// The step after which the pserver is killed. It lies between two checkpoints, so that there is
/// something to replay, and long before the end.
const KILL_STEP: u64 = CHECKPOINT_PERIOD + 20;
const TICK: Duration = Duration::from_millis(5);

// The flags of `outrigger demo`.
#[derive(Args)]
pub struct Flags {
    #[command(flatten)]
    transport: flags::TransportFlags,
    /// How long a peer may stay away before it is given up
    #[arg(long, value_name = "SECONDS", default_value = "60", value_parser = flags::seconds)]
    reconnect_timeout: Duration,
}

/// The outcome of one of the two runs.
struct RunResult {
    report: TrainingReport,
    digest: blake3::Hash,
    kills: u32,
}

pub fn run(flags: Flags, output: &Output) -> Result<(), Failure> {
    let token = Secret::random_token();
    let mut options = SupervisorOptions::for_helpers(flags.reconnect_timeout, Some(&token));
    // The demo shows what the trainers' clients log, which is how they recover.
    let filter = "outrigger_pserver=info".into();
    options.environment.push((logging::FILTER_VARIABLE.into(), Some(filter)));
    let (sender, trainer_lines) = mpsc::channel();
    options.log = Arc::new(move |process, record| {
        if process.is_trainer() {
            let _ = sender.send(format!("{process}: {}", record.text));
        }
    });
    scratch::with_supervisor("demo", options, |supervisor, folder| {
        demonstrate(&flags, supervisor, &trainer_lines, folder, output)
    })
}

fn demonstrate(
    flags: &Flags,
    supervisor: &mut Supervisor,
    trainer_lines: &Receiver<String>,
    folder: &Path,
    output: &Output,
) -> Result<(), Failure> {
    let write = |name: &str, text: &str| {
        let path = folder.join(name);
        fs::write(&path, text).map_err(Failure::cannot(format_args!("write {path:?}")))?;
        Ok::<_, Failure>(path)
    };
    let commands = LocalCommands::new(&flags.transport, flags.reconnect_timeout)?;
    let command = [
        "train".into(),
        path_flag("config", &write("mlp.toml", MODEL)?),
        path_flag("train_data", &write("train.csv", &digits::csv(TRAIN_ROWS, "train"))?),
        path_flag("test_data", &write("test.csv", &digits::csv(TEST_ROWS, "test"))?),
        flag("num_passes", PASSES),
        flag("batch_size", BATCH_SIZE),
        flag("saving_period_by_batches", CHECKPOINT_PERIOD),
    ];
    output.text(format_args!(
        "A neural network learns to read noisy pictures of digits.\n\
         {TRAINERS} trainers reach {PSERVERS} pservers over {}; each pserver holds one shard of the weights.\n\
         {TRAIN_ROWS} generated images to train on and {TEST_ROWS} to test.",
        flags.transport.rdma_tcp.to_string().to_uppercase(),
    ))?;

    let printer = EventPrinter::begin("Run 1: undisturbed", trainer_lines, output)?;
    let job = LocalJob::start(supervisor, &commands, PSERVERS, folder.join("1"))?;
    let undisturbed = train_once(job, &command, None, &printer)?;
    let printer = EventPrinter::begin("Run 2: with a crash", trainer_lines, output)?;
    let job = LocalJob::start(supervisor, &commands, PSERVERS, folder.join("2"))?;
    let crashed = train_once(job, &command, Some(KILL_STEP), &printer)?;
    compare(flags.transport.rdma_tcp, &undisturbed, &crashed, output)
}

/// Runs the job to its end, and kills one pserver after `kill_step` if that is given.
fn train_once(
    mut job: LocalJob<'_>,
    command: &[OsString],
    kill_step: Option<u64>,
    printer: &EventPrinter<'_>,
) -> Result<RunResult, Failure> {
    job.start_trainers(
        command,
        TrainerCounts { ranks: TRAINERS, workers: TRAINERS },
        &job.pservers(),
    );
    let mut kills = 0;
    while job.is_training() {
        match job.poll(TICK)? {
            Some(Notice::Step { step, .. })
                if kills == 0 && kill_step.is_some_and(|due| step >= due) =>
            {
                if !job.supervisor.kill(VICTIM) {
                    return Err(kill_missed());
                }
                kills += 1;
                let killed = format_args!("killed {VICTIM} with SIGKILL after step {step}");
                printer.show(printer.output.palette.paint(Colour::Red, killed))?;
            }
            Some(Notice::Restarted(process)) => {
                printer.show(format_args!("started {process} again"))?;
            }
            _ => {}
        }
        for line in printer.trainer_lines.try_iter() {
            if kills > 0 {
                printer.show(logging::escape(&line))?;
            }
        }
    }
    let report: TrainingReport = job.result(0)?;
    if kill_step.is_some() && (kills == 0 || report.reconnects == 0 || report.replayed_steps == 0) {
        return Err(kill_missed());
    }
    let digest = job.model_digest()?;
    let accuracy = report.test.accuracy.ok_or_else(|| {
        Failure::new(Severity::Fatal, "trainer 0 reported no accuracy on the test images")
    })?;
    printer.show(format_args!(
        "finished {} steps, with a test accuracy of {:.1}%",
        report.steps,
        accuracy * 100.0
    ))?;
    Ok(RunResult { report, digest, kills })
}

fn kill_missed() -> Failure {
    let line = "the kill left nothing to replay, so this run shows nothing; run the demo again";
    Failure::new(Severity::Transient, line)
}

/// Prints both runs' digests, and fails if they differ.
fn compare(
    transport: TransportKind,
    undisturbed: &RunResult,
    crashed: &RunResult,
    output: &Output,
) -> Result<(), Failure> {
    let identical = undisturbed.digest == crashed.digest;
    output.json(&serde_json::json!({
        "transport": transport.to_string(),
        "kills": crashed.kills,
        "identical": identical,
        "digest": crashed.digest.to_string(),
        "undisturbed_digest": undisturbed.digest.to_string(),
        "steps": crashed.report.steps,
        "reconnects": crashed.report.reconnects,
        "replayed_steps": crashed.report.replayed_steps,
        "test": crashed.report.test,
    }))?;
    let heading = output.palette.paint(Colour::Bold, "BLAKE3 of model.safetensors");
    output.text(format_args!(
        "\n{heading}\n   run 1  {}\n   run 2  {}\n",
        undisturbed.digest, crashed.digest
    ))?;
    if !identical {
        let line = "the crash changed the model, which it never should; report this as a bug";
        return Err(Failure::new(Severity::Fatal, line));
    }
    let verdict = "The models are identical, bit for bit: the crash changed nothing.";
    output.text(output.palette.paint(Colour::Green, verdict))
}

/// Prints a run's heading, and its events with their times.
struct EventPrinter<'a> {
    trainer_lines: &'a Receiver<String>,
    output: &'a Output,
    start: Instant,
}

impl<'a> EventPrinter<'a> {
    fn begin(
        title: &str,
        trainer_lines: &'a Receiver<String>,
        output: &'a Output,
    ) -> Result<Self, Failure> {
        output.text(format_args!("\n{}", output.palette.paint(Colour::Bold, title)))?;
        Ok(Self { trainer_lines, output, start: Instant::now() })
    }

    fn show(&self, event: impl Display) -> Result<(), Failure> {
        let seconds = self.start.elapsed().as_secs_f64();
        let time = self.output.palette.paint(Colour::Dim, format_args!("{seconds:6.2} s"));
        self.output.text(format_args!("{time}  {event}"))
    }
}
