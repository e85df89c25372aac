//! Makes a folder's entries survive a power cut.

use std::fs::{self, File};
use std::io;
use std::path::{self, Path};

use rustix::io::Errno;

/// Makes the creation, renaming and removal of the folder's files durable. An empty path is the
/// working directory.
///
/// Some file systems, such as CIFS, cannot sync a folder and answer `EINVAL`. There is nothing more
/// to ask of those, so that is no error.
pub fn sync_folder(folder: &Path) -> io::Result<()> {
    match File::open(Path::new(".").join(folder))?.sync_all() {
        Err(error) if Errno::from_io_error(&error) == Some(Errno::INVAL) => Ok(()),
        result => result,
    }
}

/// Creates a folder and its missing ancestors, and syncs every folder that gains an entry. A file
/// survives a power cut only if every new folder above it does.
pub fn create_folder(folder: &Path) -> io::Result<()> {
    let folder = path::absolute(Path::new(".").join(folder))?;
    let missing: Vec<_> = folder.ancestors().take_while(|folder| !folder.exists()).collect();
    fs::create_dir_all(&folder)?;
    missing.into_iter().filter_map(Path::parent).try_for_each(sync_folder)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_folder_that_cannot_be_synced_is_no_error_but_a_missing_one_is() {
        // Like CIFS, procfs has no way to sync a folder.
        let refusal = File::open("/proc").unwrap().sync_all().unwrap_err();
        assert_eq!(refusal.kind(), io::ErrorKind::InvalidInput);
        sync_folder(Path::new("/proc")).unwrap();
        let missing = sync_folder(Path::new("/proc/none")).unwrap_err();
        assert_eq!(missing.kind(), io::ErrorKind::NotFound);
    }
}
