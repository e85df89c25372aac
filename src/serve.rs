//! `outrigger serve`: scores requests over HTTP, until a signal stops it.

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::thread;
use std::time::Duration;

use clap::Args;
use outrigger_cluster::Failure;
use outrigger_cluster::config::HttpListener;
use outrigger_cluster::signals::Interrupt;
use outrigger_serve::{Limits, Model, Options, Server, Snapshot, Totals};
use outrigger_trainer::ModelLocation;

use crate::flags;
use crate::output::Output;

// The flags of `outrigger serve`.
#[derive(Args)]
pub struct Flags {
    /// A model.safetensors or its folder, or the folder or s3:// URL of a job's checkpoints, to follow that job
    #[arg(long, value_name = "PATH")]
    model: PathBuf,
    /// Follow the job in --model even if that folder has a model.safetensors, or does not exist yet
    #[arg(long)]
    follow: bool,
    /// The model's name in URLs
    #[arg(long, value_name = "NAME", default_value = "model", value_parser = name)]
    model_name: String,
    /// With more than two classes, answer with the probability of each, not the most probable one's label
    #[arg(long)]
    probabilities: bool,
    /// Threads that score, each one request at a time [default: one for each core]
    #[arg(long, value_name = "N", value_parser = flags::threads)]
    threads: Option<NonZeroUsize>,
    #[command(flatten)]
    listener: ListenerFlags,
    #[command(flatten)]
    limits: LimitFlags,
}

// The flags of `HttpListener`.
#[derive(Args)]
#[command(next_help_heading = "Network")]
struct ListenerFlags {
    /// The address to listen on [default: loopback]
    #[arg(long)]
    host: Option<String>,
    /// The port to listen on; 0 picks a free one
    #[arg(long, default_value = "8080")]
    port: u16,
    /// A file with the job's token, from which the callers' is derived [default: $OUTRIGGER_TOKEN, or else this user's own]
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// Ask for no token, and so trust whoever can connect
    #[arg(long, conflicts_with = "token_file")]
    insecure: bool,
}

// The flags of `Limits`.
#[derive(Args)]
#[command(next_help_heading = "Limits")]
struct LimitFlags {
    /// The largest body of a request
    #[arg(long, value_name = "BYTES", default_value = "4MiB", value_parser = body_bytes)]
    max_body: u32,
    /// The most records in a request
    #[arg(long, value_name = "N", default_value = "10000")]
    max_records: NonZeroUsize,
    /// The most connections that ask for scores
    #[arg(long, value_name = "N", default_value = "1024")]
    max_connections: NonZeroUsize,
    /// The most requests that wait for a thread
    #[arg(long, value_name = "N", default_value = "256")]
    max_queue: NonZeroUsize,
    /// The longest time from a request's headers to its answer
    #[arg(long, value_name = "SECONDS", default_value = "10", value_parser = flags::seconds)]
    request_timeout: Duration,
    /// Close a connection that has sent no request for this long
    #[arg(long, value_name = "SECONDS", default_value = "75", value_parser = flags::seconds)]
    idle_timeout: Duration,
}

/// A name that stands in a URL as it is.
fn name(text: &str) -> Result<String, &'static str> {
    let is_plain = |letter: char| letter.is_ascii_alphanumeric() || "-_.".contains(letter);
    if text.starts_with(|first: char| first.is_ascii_alphanumeric()) && text.chars().all(is_plain) {
        Ok(text.to_owned())
    } else {
        Err("give ASCII letters and digits, and after the first one also -, _ or .")
    }
}

fn body_bytes(text: &str) -> Result<u32, &'static str> {
    match flags::bytes(text)? {
        bytes @ 1..=0x4000_0000 => Ok(bytes as u32),
        _ => Err("give a size from 1 byte to 1GiB"),
    }
}

fn open_model(path: PathBuf, follow: bool, has_probabilities: bool) -> Result<Model, Failure> {
    let log_classes =
        move |classes: &[String]| crate::predict::log_classes(classes, has_probabilities);
    if follow && path.is_file() {
        return Err(Failure::usage(format_args!(
            "{path:?} is a file; --follow needs the folder of a job's checkpoints"
        )));
    }
    match if follow { ModelLocation::Job } else { ModelLocation::of(&path)? } {
        ModelLocation::Job => {
            return Ok(Model::Job { location: path, on_classes: Box::new(log_classes) });
        }
        ModelLocation::FileAndJob => {
            tracing::info!(
                "serving the model file in {path:?}; --follow would serve the job's checkpoints there"
            )
        }
        ModelLocation::File => {}
    }
    let snapshot = Snapshot::open(&path)?;
    log_classes(snapshot.classes());
    Ok(Model::Fixed(Box::new(snapshot)))
}

pub fn run(flags: Flags, output: &Output) -> Result<(), Failure> {
    let ListenerFlags { host, port, token_file, insecure } = flags.listener;
    let (address, secret) = HttpListener { host, port, insecure, token_file }.resolve()?;
    let model = open_model(flags.model, flags.follow, flags.probabilities)?;
    let cores = || thread::available_parallelism().unwrap_or(NonZeroUsize::MIN);
    let options = Options {
        address,
        secret,
        name: flags.model_name.clone(),
        has_probabilities: flags.probabilities,
        threads: flags.threads.unwrap_or_else(cores),
        limits: Limits {
            max_body: flags.limits.max_body,
            max_records: flags.limits.max_records,
            max_connections: flags.limits.max_connections,
            max_queue: flags.limits.max_queue,
            request_timeout: flags.limits.request_timeout,
            idle_timeout: flags.limits.idle_timeout,
        },
    };
    let server = Server::bind(model, options)?;
    Interrupt::catch(server.stopper())?;
    if insecure {
        tracing::warn!("whoever can connect may ask for scores and read the metrics");
    } else {
        tracing::info!("callers need the bearer token that `outrigger token --serve` prints");
    }
    tracing::info!("serving at http://{}/v1/models/{}:predict", server.address(), flags.model_name);
    let totals @ Totals { requests, records } = server.run()?;
    output.json(&totals)?;
    output.text(format_args!("Scored {records} records in {requests} requests."))
}
