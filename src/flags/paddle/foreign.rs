//! Translates, ignores or refuses the flags of Paddle's that no command here has.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use outrigger_cluster::Failure;

use super::gflags::{FlagParser, FlagUse, is_on, last};
use super::names::GUIDE;

/// Paddle's ways to say that a flag is not set.
const UNSET: [(&str, &str); 5] = [
    ("init_model_path", ""),
    ("saving_period_by_batches", "0"),
    ("job", "train"),
    ("start_pass", "0"),
    ("start_pserver", "false"),
];

/// The flags that `--local=1` overrides.
const CLUSTER_FLAGS: [&str; 4] = ["pservers", "trainer_id", "num_pservers", "num_trainers"];

/// Translates, drops or refuses each of Paddle's flags. Afterwards `flags` holds only the command's
/// own.
pub fn apply(
    flags: &mut Vec<FlagUse>,
    parser: &FlagParser<'_>,
    notices: &mut Vec<String>,
) -> Result<(), Failure> {
    for (name, unset) in UNSET {
        if last(flags, name)
            .is_some_and(|flag| flag.value.as_ref().is_some_and(|value| value == unset))
        {
            flags.retain(|flag| flag.name != name);
        }
    }
    if parser.command() != "pserver" {
        refuse_other_jobs(flags, parser)?;
        translate_local(flags, parser, notices);
    }
    let ignored = flags.extract_if(.., |flag| parser.own_flag(&flag.name).is_none());
    // The values are left out, since that of `--fs_ugi` holds a password.
    let mut ignored: Vec<_> = ignored.map(|flag| format!("--{}", flag.name)).collect();
    ignored.sort();
    ignored.dedup();
    if !ignored.is_empty() {
        notices.push(format!(
            "ignoring Paddle's flags that have no meaning here: {}; see {GUIDE}",
            ignored.join(", ")
        ));
    }
    Ok(())
}

/// Refuses the flags that ask for another kind of job, which it would be wrong to ignore.
fn refuse_other_jobs(flags: &[FlagUse], parser: &FlagParser<'_>) -> Result<(), Failure> {
    if let Some(config) = last(flags, "config")
        && config.value.as_ref().is_some_and(|path| is_python(Path::new(path)))
    {
        return Err(config.refuse(format_args!(
            "{:?} is a Python model; write it as a model file, for which {GUIDE} maps the layers and \
             converts the learning rate",
            config.text()
        )));
    }
    if let Some(job) = last(flags, "job") {
        return Err(job.refuse(format_args!(
            "can only be train; to test a model, give --init_model_path and --num_passes=0, and see {GUIDE}"
        )));
    }
    if let Some(pass) = last(flags, "start_pass") {
        return Err(pass.refuse(
            "is not needed to resume, since the same command carries on where it stopped; to begin \
             from a saved pass, name its folder in --init_model_path",
        ));
    }
    match last(flags, "start_pserver").filter(|_| parser.command() == "train") {
        Some(start) => {
            Err(start.refuse("is done by `outrigger launch`; run that in place of `train`"))
        }
        None => Ok(()),
    }
}

/// Whether a model file is one of Paddle's Python scripts, by its extension or its imports.
fn is_python(path: &Path) -> bool {
    let mut start = Vec::new();
    // A pipe can be read only once.
    if path.is_file() {
        let _ = File::open(path).and_then(|file| file.take(1 << 16).read_to_end(&mut start));
    }
    let imports =
        |line: &[u8]| line.starts_with(b"from paddle") || line.starts_with(b"import paddle");
    path.extension().is_some_and(|value| value == "py")
        || start.split(|&byte| byte == b'\n').any(imports)
}

/// Turns `--local` into the flags that say the same.
fn translate_local(flags: &mut Vec<FlagUse>, parser: &FlagParser<'_>, notices: &mut Vec<String>) {
    if is_on(flags, "local") {
        let unused = flags.extract_if(.., |flag| CLUSTER_FLAGS.contains(&flag.name.as_str()));
        let unused: Vec<_> = unused.map(|flag| format!("--{}", flag.name)).collect();
        if !unused.is_empty() {
            notices.push(format!("--local=1 trains alone, and so without {}", unused.join(", ")));
        }
    } else if last(flags, "local").is_some()
        && last(flags, "pservers").is_none()
        && parser.command() == "train"
    {
        flags.push(FlagUse {
            name: "pservers".into(),
            value: Some("127.0.0.1".into()),
            origin: None,
        });
    }
    flags.retain(|flag| flag.name != "local");
}
