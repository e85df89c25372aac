//! Chooses each shard's folder under a save directory.
//!
//! A folder is named for its shard's address, so several pservers can share one directory. A
//! pserver that comes back at another address must never take that for a fresh start.

use std::fs;
use std::net::{IpAddr, SocketAddr};
use std::path::{Path, PathBuf};

use crate::Error;
use crate::checkpoint::is_checkpoint_name;

const PREFIX: &str = "shard-";

pub fn choose(save_dir: &Path, addresses: &[SocketAddr]) -> Result<Vec<PathBuf>, Error> {
    let name = |address: &SocketAddr| {
        save_dir.join(format!("{PREFIX}{}-{}", host_of(address.ip()), address.port()))
    };
    let own: Vec<_> = addresses.iter().map(name).collect();
    if own.iter().any(|folder| folder.exists()) {
        return Ok(own);
    }
    let shards =
        names_in(save_dir).filter(|name| name.starts_with(PREFIX)).map(|name| save_dir.join(name));
    let mut earlier: Vec<_> =
        shards.filter(|folder| names_in(folder).any(|name| is_checkpoint_name(&name))).collect();
    // Shorter first, so that port 9999 comes before 10000.
    earlier.sort_by_key(|path| (path.as_os_str().len(), path.clone()));
    match earlier.len() {
        0 => Ok(own),
        count if count == own.len() => Ok(earlier),
        count => Err(Error::Invalid(format!(
            "{save_dir:?} holds {count} shard folder(s) of a job, such as {:?}, but not {:?}; \
             use the earlier --host and --port, rename that shard's folder, or choose a new --save_dir",
            earlier[0], own[0]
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

/// Nothing if it cannot be read. Making the shard's own folder will say why.
fn names_in(folder: &Path) -> impl Iterator<Item = String> {
    fs::read_dir(folder)
        .into_iter()
        .flatten()
        .flatten()
        .filter_map(|entry| entry.file_name().into_string().ok())
}
