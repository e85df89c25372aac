//! What the files in a shard's folder are called.

use crate::wire::RowFile;

/// The name of a checkpoint's own file while it is being written.
pub const TEMPORARY: &str = "checkpoint.part";

pub fn checkpoint(version: u64) -> String {
    format!("{version:012}.checkpoint")
}

/// The name that a checkpoint gets when it is found to be damaged.
pub fn set_aside(version: u64) -> String {
    format!("{version:012}.damaged")
}

/// The name of a row file. When a version is written again, its row file gets a new number, since a
/// later checkpoint may still need the old file.
pub fn row_file(file: &RowFile) -> String {
    format!("{:012}-{}.rows", file.version, file.number)
}

/// The version in a checkpoint's name, unless it has been set aside.
pub fn version_of(name: &str) -> Option<u64> {
    leading_number(name).filter(|&version| name == checkpoint(version))
}

/// Whether this is the name of a checkpoint, intact or set aside. Such a file shows that its folder
/// belongs to a job.
pub fn is_checkpoint_name(name: &str) -> bool {
    version_of(name).is_some()
        || leading_number(name).is_some_and(|version| name == set_aside(version))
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
