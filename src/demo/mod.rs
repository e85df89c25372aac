//! `outrigger demo`: trains one job twice, kills a pserver in the second run, and compares the bits.

mod digits;

use std::ffi::OsString;
use std::fmt::Display;
use std::fs;
use std::path::Path;
use std::time::{Duration, Instant};

use clap::Args;
use outrigger_bench::drill::{Process, Processes};
use outrigger_trainer::Report;
use outrigger_transport::{Severity, TransportKind};

use crate::children::Children;
use crate::colour::Colour;
use crate::flags::{flag, path_flag};
use crate::job::{Event, Job, Settings};
use crate::output::Output;
use crate::{flags, scratch};
use outrigger_cluster::Failure;

const MODEL: &str = include_str!("../../examples/mlp.toml");
const PSERVERS: usize = 2;
const TRAINERS: usize = 2;
const CHECKPOINT_PERIOD: u64 = 50;
const LOG_PERIOD: u64 = 10;
/// Few, so that the demo also suits an emulated machine. More add no accuracy.
const PASSES: u64 = 5;
const BATCH_SIZE: u64 = 16;
const VICTIM: Process = Process::Pserver(1);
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
    scratch::with_children("demo", |children, folder| demonstrate(&flags, children, folder, output))
}

fn demonstrate(
    flags: &Flags,
    children: &mut Children,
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
        pservers: PSERVERS,
        trainers: TRAINERS,
    };
    let command = [
        "train".into(),
        path_flag("config", &write("mlp.toml", MODEL)?),
        path_flag("train_data", &write("train.csv", &train.csv)?),
        path_flag("test_data", &write("test.csv", &test.csv)?),
        flag("num_passes", PASSES),
        flag("batch_size", BATCH_SIZE),
        flag("saving_period_by_batches", CHECKPOINT_PERIOD),
        flag("log_period", LOG_PERIOD),
    ];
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
    let job = Job::start(children, &settings, folder.join("1"))?;
    let calm = train_once(job, &command, None, &story)?;
    let story = Story::begin("Run 2: with a crash", output)?;
    let job = Job::start(children, &settings, folder.join("2"))?;
    let crashed = train_once(job, &command, Some(KILL_STEP), &story)?;
    compare(flags.rdma_tcp, &calm, &crashed, output)
}

fn train_once(
    mut job: Job,
    command: &[OsString],
    kill_step: Option<u64>,
    story: &Story,
) -> Result<Run, Failure> {
    job.start_trainers(command, &job.addresses())?;
    let (mut kills, mut kill_due) = (0, kill_step);
    while job.is_running() {
        match job.poll(Duration::MAX)? {
            Some(Event::Reached { step, .. }) if kill_due.take_if(|due| step >= *due).is_some() => {
                job.kill(VICTIM)?.ok_or_else(kill_missed)?;
                kills += 1;
                let killed = format_args!("killed {VICTIM} with SIGKILL after step {step}");
                story.tell(story.output.palette.paint(Colour::Red, killed))?;
                job.restart(VICTIM)?;
                story.tell(format_args!("started {VICTIM} again"))?;
            }
            Some(Event::Logged { process: trainer @ Process::Trainer(_), text })
                if text.contains("reconnecting") || text.contains("replaying") =>
            {
                story.tell(format_args!("{trainer}: {text}"))?
            }
            _ => {}
        }
    }
    let report: Report = job.report(0)?;
    if kill_step.is_some() && (kills == 0 || report.reconnects == 0 || report.replayed_steps == 0) {
        return Err(kill_missed());
    }
    let digest = job.model_digest()?;
    job.await_pservers()?;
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
