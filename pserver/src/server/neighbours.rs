//! The other shards' folders that a shard can see on its file system. A job that has moved to fewer
//! pservers, or to other hosts, finds there what the earlier pservers have left.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use outrigger_disk::{Files, FolderLock};

use super::folders;
use super::watched_files::CallClock;
use crate::checkpoint::{Directory, search};
use crate::storage::OtherFolders;

/// Finds the shard folders in the pserver's own save directory, and in those of its job's other pservers.
pub struct Neighbours {
    pub own_folder: PathBuf,
    /// A directory whose subfolders are the save directories of the job's pservers.
    pub job_dir: Option<PathBuf>,
    pub clock: CallClock,
}

impl OtherFolders for Neighbours {
    fn list(&self) -> Vec<Arc<dyn Files>> {
        let own_dir = self.own_folder.parent().expect("a shard's folder is in a save directory");
        let mut save_dirs = vec![own_dir.to_owned()];
        if let Some(job_dir) = &self.job_dir {
            save_dirs
                .extend(search::pserver_dirs(job_dir).into_iter().filter(|dir| dir != own_dir));
        }
        let in_dir =
            |dir: &PathBuf| Vec::from_iter(folders::shard_folders(dir).map(|it| dir.join(it)));
        let mut paths = Vec::from_iter(save_dirs.iter().flat_map(in_dir));
        paths.retain(|path| *path != self.own_folder);
        paths.sort();
        let open = |path: &PathBuf| self.clock.watch(Arc::new(Directory::of_other_pserver(path)));
        paths.iter().map(open).collect()
    }

    fn is_in_use(&self, folder: &Path) -> bool {
        FolderLock::is_held(&Directory::lock_path(folder))
    }

    fn lock_and_remove(&self, folder: &Path, delete_files: &dyn Fn() -> bool) {
        // A folder with any other name is somebody's backup.
        if !folders::has_address_as_name(folder) {
            return;
        }
        let lock_path = Directory::lock_path(folder);
        let Ok(lock) = FolderLock::take(&lock_path, Duration::ZERO) else { return };
        if delete_files() {
            // What cannot be removed holds no checkpoint any more, and so does no harm.
            let _ = fs::remove_file(lock_path);
            drop(lock);
            let _ = folders::remove(folder);
        }
    }
}
