//! `outrigger completions`: prints a shell's completion script.

use clap::{Args, Command};
use clap_complete::Shell;

use crate::output::Output;
use outrigger_cluster::Failure;

// The flags of `outrigger completions`.
#[derive(Args)]
pub struct Flags {
    /// The shell. For bash, add `source <(outrigger completions bash)` to ~/.bashrc
    shell: Shell,
}

pub fn run(flags: Flags, mut program: Command, output: &Output) -> Result<(), Failure> {
    let mut script = Vec::new();
    clap_complete::generate(flags.shell, &mut program, "outrigger", &mut script);
    let script = String::from_utf8_lossy(&script);
    output.json(&serde_json::json!({"script": script}))?;
    output.text(script.trim_end())
}
