//! What each of Paddle's flags comes to here, where no command has a flag of that name and sense.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use super::GUIDE;
use super::spelling::{Flag, Vocabulary, is_on, last};
use outrigger_cluster::Failure;

/// Paddle's ways to say that a flag is not set.
const UNSET: [(&str, &str); 5] = [
    ("init_model_path", ""),
    ("saving_period_by_batches", "0"),
    ("job", "train"),
    ("start_pass", "0"),
    ("start_pserver", "false"),
];

const CLUSTER: [&str; 4] = ["pservers", "trainer_id", "num_pservers", "num_trainers"];

/// Leaves only the command's own flags.
pub fn apply(
    flags: &mut Vec<Flag>,
    vocabulary: &Vocabulary<'_>,
    notices: &mut Vec<String>,
) -> Result<(), Failure> {
    for (name, unset) in UNSET {
        if last(flags, name).is_some_and(|flag| flag.value.as_ref().is_some_and(|it| it == unset)) {
            flags.retain(|flag| flag.name != name);
        }
    }
    if vocabulary.command() != "pserver" {
        refuse_other_jobs(flags, vocabulary)?;
        place_the_job(flags, vocabulary, notices);
    }
    let ignored = flags.extract_if(.., |flag| vocabulary.own(&flag.name).is_none());
    // Without the values, since one is a password.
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

/// To ignore one of these would be to do something other than what the user asked for.
fn refuse_other_jobs(flags: &[Flag], vocabulary: &Vocabulary<'_>) -> Result<(), Failure> {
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
    match last(flags, "start_pserver").filter(|_| vocabulary.command() == "train") {
        Some(start) => {
            Err(start.refuse("is done by `outrigger launch`; run that in place of `train`"))
        }
        None => Ok(()),
    }
}

fn is_python(path: &Path) -> bool {
    let mut start = Vec::new();
    // A pipe can be read only once.
    if path.is_file() {
        let _ = File::open(path).and_then(|file| file.take(1 << 16).read_to_end(&mut start));
    }
    let imports =
        |line: &[u8]| line.starts_with(b"from paddle") || line.starts_with(b"import paddle");
    path.extension().is_some_and(|it| it == "py") || start.split(|&byte| byte == b'\n').any(imports)
}

/// Turns `--local` into the flags that say the same.
fn place_the_job(flags: &mut Vec<Flag>, vocabulary: &Vocabulary<'_>, notices: &mut Vec<String>) {
    if is_on(flags, "local") {
        let unused = flags.extract_if(.., |flag| CLUSTER.contains(&flag.name.as_str()));
        let unused: Vec<_> = unused.map(|flag| format!("--{}", flag.name)).collect();
        if !unused.is_empty() {
            notices.push(format!("--local=1 trains alone, and so without {}", unused.join(", ")));
        }
    } else if last(flags, "local").is_some()
        && last(flags, "pservers").is_none()
        && vocabulary.command() == "train"
    {
        flags.push(Flag { name: "pservers".into(), value: Some("127.0.0.1".into()), origin: None });
    }
    flags.retain(|flag| flag.name != "local");
}
