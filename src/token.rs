//! `outrigger token`: makes a job's token, or derives the one that reads its metrics.

use std::path::PathBuf;

use clap::Args;
use outrigger_transport::Secret;

use crate::output::Output;
use crate::{flags, metrics};
use outrigger_cluster::Failure;

#[derive(Args)]
pub struct Flags {
    /// Print the token that only reads this job's metrics, for Prometheus's `credentials_file`
    #[arg(long)]
    metrics: bool,
    /// With --metrics, a file with the job's token [default: $OUTRIGGER_TOKEN]
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,
}

pub fn run(flags: Flags, output: &Output) -> Result<(), Failure> {
    let token = if flags.metrics {
        let token = flags::find_token(flags.token_file.as_deref())?.ok_or_else(|| {
            Failure::usage("--metrics needs the job's token; set OUTRIGGER_TOKEN or --token_file")
        })?;
        Secret::new(token).derive_token(metrics::TOKEN_PURPOSE)
    } else if flags.token_file.is_some() {
        return Err(Failure::usage(
            "--token_file is only read, with --metrics; to store a new token, redirect the output",
        ));
    } else {
        Secret::random_token()
    };
    output.json(&serde_json::json!({"token": token}))?;
    output.text(token)
}
