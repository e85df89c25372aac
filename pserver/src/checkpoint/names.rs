//! What the files in a shard's folder are called.

use std::fmt;

use crate::wire::RowFile;

/// The name of a checkpoint's own file while it is being written.
pub const TEMPORARY: &str = "checkpoint.part";

/// The name of any other file while it is being received or rebuilt.
pub const INCOMING: &str = "incoming.part";
const COPY_PREFIX: &str = "copy-of-shard-";

/// The name of a finished file, which never changes once it has that name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum FileName {
    Rows { version: u64, number: u32 },
    Parity { version: u64, number: u32 },
    Checkpoint(u64),
}

impl FileName {
    pub fn parse(name: &str) -> Option<Self> {
        let (stem, extension) = name.split_once('.')?;
        let (version, number) = stem.split_once('-').unwrap_or((stem, "0"));
        let (version, number) = (version.parse().ok()?, number.parse().ok()?);
        let parsed = match extension {
            "rows" => Self::Rows { version, number },
            "parity" => Self::Parity { version, number },
            _ => Self::Checkpoint(version),
        };
        (parsed.to_string() == name).then_some(parsed)
    }
}

impl From<&RowFile> for FileName {
    fn from(file: &RowFile) -> Self {
        Self::Rows { version: file.version, number: file.number }
    }
}

impl fmt::Display for FileName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Rows { version, number } => write!(f, "{version:012}-{number}.rows"),
            Self::Parity { version, number } => write!(f, "{version:012}-{number}.parity"),
            Self::Checkpoint(version) => write!(f, "{version:012}.checkpoint"),
        }
    }
}

/// The subfolder in which a shard holds the second copy of the shard with this index.
pub fn copy_folder(shard: u32) -> String {
    format!("{COPY_PREFIX}{shard}")
}

/// The index of the shard whose second copy a subfolder holds.
pub fn copied_shard(folder: &str) -> Option<u32> {
    let shard = folder.strip_prefix(COPY_PREFIX)?.parse().ok()?;
    (folder == copy_folder(shard)).then_some(shard)
}

pub fn checkpoint(version: u64) -> String {
    FileName::Checkpoint(version).to_string()
}

/// The name that a checkpoint gets when it is found to be damaged.
pub fn set_aside(version: u64) -> String {
    format!("{version:012}.damaged")
}

pub fn row_file(file: &RowFile) -> String {
    FileName::from(file).to_string()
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

/// Whether a shard may have written a file of this name, finished or not.
pub fn is_ours(name: &str) -> bool {
    FileName::parse(name).is_some()
        || is_checkpoint_name(name)
        || [TEMPORARY, INCOMING].contains(&name)
}

fn leading_number(name: &str) -> Option<u64> {
    name.split('.').next()?.parse().ok()
}
