//! Chooses each shard's folder under a save directory.
//!
//! A folder is named for its shard's address, so several pservers can share one directory. A
//! pserver that comes back at another address must find its old folders, and never start afresh by
//! mistake.

use std::fs;
use std::net::{IpAddr, SocketAddr};
use std::path::{Path, PathBuf};

use crate::Error;
use crate::checkpoint::is_checkpoint_name;
use crate::settings::{HOST, PORT, SAVE_DIR};

const PREFIX: &str = "shard-";

/// Gives the folder for each address. If none of those exists, and `save_dir` holds the right number
/// of folders from earlier addresses, the shards take those over in the order of their names.
pub fn choose(save_dir: &Path, addresses: &[SocketAddr]) -> Result<Vec<PathBuf>, Error> {
    let name = |address: &SocketAddr| {
        save_dir.join(format!("{PREFIX}{}-{}", host_of(address.ip()), address.port()))
    };
    let own_folders: Vec<_> = addresses.iter().map(name).collect();
    if own_folders.iter().any(|folder| folder.exists()) {
        return Ok(own_folders);
    }
    let shards =
        names_in(save_dir).filter(|name| name.starts_with(PREFIX)).map(|name| save_dir.join(name));
    let mut earlier_folders: Vec<_> =
        shards.filter(|folder| names_in(folder).any(|name| is_checkpoint_name(&name))).collect();
    // Sort shorter names first, so that port 9999 comes before 10000.
    earlier_folders.sort_by_key(|path| (path.as_os_str().len(), path.clone()));
    match earlier_folders.len() {
        0 => Ok(own_folders),
        count if count == own_folders.len() => Ok(earlier_folders),
        count => Err(Error::Invalid(format!(
            "{save_dir:?} holds {count} shard folder(s) of a job, such as {:?}, but not {:?}; \
             use the earlier {HOST} and {PORT}, rename that shard's folder, or choose a new {SAVE_DIR}",
            earlier_folders[0], own_folders[0]
        ))),
    }
}

/// 0.0.0.0 is the same on all hosts that share a directory, so the host's name stands in for it.
fn host_of(address: IpAddr) -> String {
    if !address.is_unspecified() {
        return address.to_string();
    }
    rustix::system::uname().nodename().to_string_lossy().replace('/', "_")
}

/// The names in a folder, or none if it cannot be read. Creating the shard's own folder then fails,
/// and says why.
fn names_in(folder: &Path) -> impl Iterator<Item = String> {
    let entries = fs::read_dir(folder).into_iter().flatten();
    entries.filter_map(|entry| entry.ok()?.file_name().into_string().ok())
}
