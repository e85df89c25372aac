//! What the files in a shard's folder are called.

use crate::wire::RowFile;

pub const TEMPORARY: &str = "checkpoint.part";

pub fn checkpoint(version: u64) -> String {
    format!("{version:012}.checkpoint")
}

pub fn set_aside(version: u64) -> String {
    format!("{version:012}.damaged")
}

/// A version that is written again gets a new number, since a later one may need the old file.
pub fn row_file(file: &RowFile) -> String {
    format!("{:012}-{}.rows", file.version, file.number)
}

/// The version in a checkpoint's name, unless it has been set aside.
pub fn version_of(name: &str) -> Option<u64> {
    leading_number(name).filter(|&version| name == checkpoint(version))
}

/// Whether a file of this name shows that its folder belongs to a job. A damaged one does too.
pub fn is_checkpoint_name(name: &str) -> bool {
    version_of(name).is_some() || leading_number(name).is_some_and(|it| name == set_aside(it))
}

pub fn is_row_file(name: &str) -> bool {
    let parse = || {
        let (version, number) = name.strip_suffix(".rows")?.split_once('-')?;
        let (version, number) = (version.parse().ok()?, number.parse().ok()?);
        Some(RowFile { version, number, ..RowFile::default() })
    };
    parse().is_some_and(|file| name == row_file(&file))
}

fn leading_number(name: &str) -> Option<u64> {
    name.split('.').next()?.parse().ok()
}
