//! Chooses each shard's folder under a save directory.
//!
//! A folder is named for its shard's address, so several pservers can share one directory. A
//! pserver that comes back at another address must find its old folders, and never start afresh by
//! mistake. A pserver whose folder was lost must not take another pserver's, even if that one is not
//! running yet. To tell the two apart, each folder in a directory with several has a *marker*: an
//! empty file beside the folder, which outlasts it.

use std::fs::{self, File};
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::path::{Path, PathBuf};
use std::time::Duration;

use outrigger_disk::{FolderLock, LockError};

use crate::Error;
use crate::checkpoint::Directory;
use crate::checkpoint::names::{FileName, copied_shard, is_checkpoint_name};
use crate::generation::Generation;

const PREFIX: &str = "shard-";
/// A marker has the name of its folder, after this prefix.
const MARKER_PREFIX: &str = ".";

/// Gives the folder for each address. If none of those exists, and `save_dir` has or had the right
/// number of folders from earlier addresses, the shards take those over in the order of their names.
/// Any other folders there are left for the job to [move](crate::generation) out of.
/// `has_fixed_port` is `false` if the system has picked the ports.
pub fn choose(
    save_dir: &Path,
    addresses: &[SocketAddr],
    has_fixed_port: bool,
) -> Result<Vec<PathBuf>, Error> {
    let name = |address: &SocketAddr| {
        save_dir.join(format!("{PREFIX}{}-{}", host_of(address.ip()), address.port()))
    };
    let own_folders: Vec<_> = addresses.iter().map(name).collect();
    if own_folders.iter().any(|folder| folder.exists()) {
        return Ok(own_folders);
    }
    let names = shard_folders(save_dir).chain(lost_folders(save_dir));
    let mut earlier_folders = Vec::from_iter(names.map(|name| save_dir.join(name)));
    // Some of this pserver's folders may be lost, or not restored yet.
    let are_all_ours = earlier_folders.len() == own_folders.len()
        && earlier_folders.iter().any(|folder| is_used(folder));
    if !are_all_ours {
        if let Some(lost) = lost_folders(save_dir).next() {
            tracing::warn!(
                "{:?} has been lost; starting with an empty folder",
                save_dir.join(lost)
            );
            return Ok(own_folders);
        }
        // This also keeps the test below from holding a lock that a new pserver is about to take.
        earlier_folders.retain(|folder| is_used(folder));
    }
    // A locked folder is that of another pserver of the job, with two exceptions. Another host may
    // have died with the lock, and a pserver without a fixed port may be a second run of one command.
    let is_number_right = earlier_folders.len() == own_folders.len();
    earlier_folders.retain(|folder| {
        match FolderLock::take(&Directory::lock_path(folder), Duration::ZERO) {
            Err(LockError::Busy { other_host }) => {
                !has_fixed_port || (is_number_right && other_host.is_some())
            }
            Ok(_) | Err(LockError::Io(_)) => true,
        }
    });
    // Sort shorter names first, so that port 9999 comes before 10000.
    earlier_folders.sort_by_key(|path| (path.as_os_str().len(), path.clone()));
    if earlier_folders.len() == own_folders.len() {
        return Ok(earlier_folders);
    }
    let is_locked = |folder: &PathBuf| FolderLock::is_held(&Directory::lock_path(folder));
    match earlier_folders.into_iter().find(|folder| !has_fixed_port && is_locked(folder)) {
        Some(folder) => Err(Error::Locked { folder, other_host: None }),
        None => Ok(own_folders),
    }
}

/// Removes an empty shard folder with its marker, and then its save directory if that is empty too.
pub fn remove(folder: &Path) -> io::Result<()> {
    let (Some(save_dir), Some(name)) = (folder.parent(), folder.file_name()) else { return Ok(()) };
    // The marker goes first, so that the folder never counts as lost.
    let _ = fs::remove_file(save_dir.join(format!("{MARKER_PREFIX}{}", name.display())));
    fs::remove_dir(folder)?;
    fs::remove_dir(save_dir)
}

/// Whether a shard has stored anything in this folder.
fn is_used(folder: &Path) -> bool {
    let is_stored = |name: &str| is_checkpoint_name(name) || FileName::parse(name).is_some();
    let is_subfolder =
        |name: &str| copied_shard(name).is_some() || Generation::of_folder(name).is_some();
    names_in(folder).any(|name| is_stored(&name) || is_subfolder(&name))
}

/// Gives every shard folder a marker, if `save_dir` has several. Call this once the pserver's own
/// folders exist: of two pservers that start together, at least one then sees the other.
pub fn mark_if_several(save_dir: &Path) -> io::Result<()> {
    let marker = |name: &str| save_dir.join(format!("{MARKER_PREFIX}{name}"));
    let mut lost = Vec::from_iter(lost_folders(save_dir));
    let folders = Vec::from_iter(shard_folders(save_dir));
    if folders.len() <= 1 && lost.is_empty() {
        return Ok(());
    }
    for name in folders.iter().filter(|name| !marker(name).exists()) {
        File::create(marker(name))?;
        // A folder at a new address stands in for a lost one.
        if let Some(replaced) = lost.pop() {
            fs::remove_file(marker(&replaced))?;
        }
    }
    outrigger_disk::sync_folder(save_dir)
}

pub fn shard_folders(save_dir: &Path) -> impl Iterator<Item = String> {
    names_in(save_dir).filter(|name| name.starts_with(PREFIX))
}

/// Whether the folder is named as a pserver names one, with a port at the end.
pub fn has_address_as_name(folder: &Path) -> bool {
    let name = folder.file_name().and_then(|name| name.to_str()?.strip_prefix(PREFIX));
    name.and_then(|name| name.rsplit_once('-')).is_some_and(|(_, port)| port.parse::<u16>().is_ok())
}

/// The names of the folders that have a marker, and no longer exist.
fn lost_folders(save_dir: &Path) -> impl Iterator<Item = String> {
    let marked =
        names_in(save_dir).filter_map(|it| Some(it.strip_prefix(MARKER_PREFIX)?.to_owned()));
    marked.filter(|name| name.starts_with(PREFIX) && !save_dir.join(name).exists())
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

#[cfg(test)]
mod tests {
    use super::*;

    /// Starts a pserver with one shard, which writes a checkpoint. Returns the name of its folder,
    /// and its lock.
    fn start(save_dir: &Path, port: u16) -> Result<(String, Directory), Error> {
        let folders = choose(save_dir, &[([127, 0, 0, 1], port).into()], true)?;
        let lock = Directory::lock(&folders[0], Duration::ZERO)?;
        mark_if_several(save_dir).unwrap();
        fs::write(folders[0].join("000000000000.checkpoint"), "").unwrap();
        Ok((folders[0].file_name().unwrap().to_str().unwrap().to_owned(), lock))
    }

    /// A directory that pservers at the ports from 1 to `pservers` have shared.
    fn shared_by(pservers: u16) -> tempfile::TempDir {
        let save_dir = tempfile::tempdir().unwrap();
        for port in 1..=pservers {
            fs::create_dir(save_dir.path().join(format!("shard-127.0.0.1-{port}"))).unwrap();
        }
        (1..=pservers).for_each(|port| drop(start(save_dir.path(), port).unwrap()));
        save_dir
    }

    #[test]
    fn a_pserver_whose_folder_was_lost_takes_no_other_even_if_nobody_runs() {
        for (pservers, port) in [(2, 1), (3, 1), (2, 9), (3, 9)] {
            let save_dir = shared_by(pservers);
            fs::remove_dir_all(save_dir.path().join("shard-127.0.0.1-1")).unwrap();
            assert_eq!(start(save_dir.path(), port).unwrap().0, format!("shard-127.0.0.1-{port}"));
            assert_eq!(lost_folders(save_dir.path()).count(), 0);
        }
    }

    #[test]
    fn a_pserver_at_a_new_address_takes_the_one_folder_that_nobody_holds() {
        let save_dir = shared_by(3);
        let _second = start(save_dir.path(), 2).unwrap();
        let elsewhere = choose(save_dir.path(), &[([127, 0, 0, 1], 9).into()], true).unwrap();
        assert_eq!(elsewhere, [save_dir.path().join("shard-127.0.0.1-9")]);
        let _third = start(save_dir.path(), 3).unwrap();
        assert_eq!(start(save_dir.path(), 9).unwrap().0, "shard-127.0.0.1-1");
    }

    #[test]
    fn on_an_empty_disk_a_late_pserver_leaves_the_folder_of_a_running_one_alone() {
        let save_dir = tempfile::tempdir().unwrap();
        let _first = start(save_dir.path(), 1).unwrap();
        assert_eq!(start(save_dir.path(), 2).unwrap().0, "shard-127.0.0.1-2");
    }

    #[test]
    fn shards_at_new_ports_keep_their_folders_while_one_is_lost_or_empty() {
        let at = |port: u16| [port, port + 1].map(|port| SocketAddr::from(([127, 0, 0, 1], port)));
        for lose in
            [fs::remove_dir_all, |it: PathBuf| fs::remove_file(it.join("000000000000.checkpoint"))]
        {
            let save_dir = shared_by(2);
            let folders = choose(save_dir.path(), &at(1), true).unwrap();
            lose(folders[0].clone()).unwrap();
            assert_eq!(choose(save_dir.path(), &at(8), true).unwrap(), folders);
        }
    }

    #[test]
    fn a_folder_with_only_parity_is_taken_over() {
        let save_dir = shared_by(1);
        let folder = save_dir.path().join("shard-127.0.0.1-1");
        fs::rename(folder.join("000000000000.checkpoint"), folder.join("000000000000-7.parity"))
            .unwrap();
        assert_eq!(start(save_dir.path(), 9).unwrap().0, "shard-127.0.0.1-1");
    }

    #[test]
    fn a_directory_of_one_pserver_gets_no_marker() {
        let save_dir = shared_by(1);
        assert_eq!(start(save_dir.path(), 9).unwrap().0, "shard-127.0.0.1-1");
        assert_eq!(save_dir.path().read_dir().unwrap().count(), 1);
    }
}
