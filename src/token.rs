//! `outrigger token`: makes a job's token, or derives one that reads its metrics or calls `serve`.

use std::path::PathBuf;

use clap::Args;
use outrigger_cluster::config::Token;
use outrigger_cluster::{Failure, metrics};
use outrigger_transport::Secret;

use crate::output::Output;

// The flags of `outrigger token`.
#[derive(Args)]
pub struct Flags {
    /// Print the token that only reads this job's metrics, for Prometheus's `credentials_file`
    #[arg(long)]
    metrics: bool,
    /// Print the token that only asks `outrigger serve` for scores
    #[arg(long, conflicts_with = "metrics")]
    serve: bool,
    /// With --metrics or --serve, a file with the job's token [default: $OUTRIGGER_TOKEN, or else this user's own]
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,
}

pub fn run(flags: Flags, output: &Output) -> Result<(), Failure> {
    let secret = || Token::find(flags.token_file.as_deref()).map(|token| token.secret());
    let token = if flags.metrics {
        metrics::scrape_token(&secret()?)
    } else if flags.serve {
        outrigger_serve::bearer_token(&secret()?)
    } else if flags.token_file.is_some() {
        return Err(Failure::usage(
            "--token_file is only read, with --metrics or --serve; to store a new token, redirect the output",
        ));
    } else {
        Secret::random_token()
    };
    output.json(&serde_json::json!({"token": token}))?;
    output.text(token)
}
