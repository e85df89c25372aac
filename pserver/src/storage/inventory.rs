//! Lists the checkpoints that a shard can read on its disks, of any shard and generation, and deletes
//! those of the generations that its job has left.

use std::path::Path;
use std::sync::Arc;

use outrigger_disk::Files;

use crate::Error;
use crate::checkpoint::names;
use crate::checkpoint::redundant::RedundantFolder;
use crate::checkpoint::search::{self, FoundFolder};
use crate::generation::Generation;
use crate::store::ShardIdentity;
use crate::wire::stored_shard::Place;
use crate::wire::{Inventory, StoredShard, one_line};

/// The folders of other shards that lie beside a shard's own, as on a shared file system.
pub trait OtherFolders: Send + Sync {
    fn list(&self) -> Vec<Arc<dyn Files>>;
    /// Whether a pserver is using this folder.
    fn is_in_use(&self, folder: &Path) -> bool;
    /// Keeps pservers out of the folder, and calls `empty`. Removes the folder if that says that it
    /// has deleted the files. Does nothing to a folder that is in use.
    fn remove_with(&self, folder: &Path, empty: &dyn Fn() -> bool);
}

/// A shard's own folder, and the other folders that it can read.
#[derive(Clone)]
pub struct VisibleFolders {
    pub own: Arc<dyn Files>,
    pub others: Option<Arc<dyn OtherFolders>>,
}

/// A folder with checkpoints of one shard, of which at least one has an intact header.
pub struct FoundCheckpoints {
    pub identity: ShardIdentity,
    pub versions: Vec<u64>,
    pub folder: Arc<RedundantFolder>,
    pub place: Place,
}

/// The result of one look at a shard's folders, or at its object store.
#[derive(Default)]
pub struct Findings {
    /// The folders in the shard's own folder come first.
    pub checkpoints: Vec<FoundCheckpoints>,
    /// The folders that were passed over because another pserver is using them.
    pub locked_folders: Vec<String>,
}

impl FoundCheckpoints {
    /// `None` if no header is intact.
    pub fn read(found: FoundFolder, place: Place) -> Result<Option<Self>, Error> {
        let folder = Arc::new(RedundantFolder::new(found.files));
        let header = folder.newest_header(&mut Vec::new())?;
        let Some(header) = header.filter(|it| it.identity.generation == found.generation) else {
            return Ok(None);
        };
        let versions = Vec::from_iter(folder.versions()?);
        Ok(Some(Self { identity: header.identity, versions, folder, place }))
    }

    /// The name by which other shards ask for the folder's files.
    pub fn folder_name(&self) -> String {
        one_line(&self.folder.path().display().to_string())
    }
}

impl Findings {
    pub fn to_wire(&self) -> Inventory {
        let to_wire = |found: &FoundCheckpoints| StoredShard {
            name: Some(found.identity.name()),
            versions: found.versions.clone(),
            folder: found.folder_name(),
            place: found.place.into(),
        };
        let shards = self.checkpoints.iter().map(to_wire).collect();
        Inventory { shards, locked_folders: self.locked_folders.clone() }
    }
}

impl VisibleFolders {
    #[cfg(any(test, fuzzing))]
    pub fn alone(own: Arc<dyn Files>) -> Self {
        Self { own, others: None }
    }

    /// The checkpoints in the shard's own folder, and in the folders that no pserver is using. The
    /// others may be those of another live job, or else their own pservers report them.
    pub fn survey(&self) -> Findings {
        let mut findings = Findings { checkpoints: self.in_own_folder(), ..Findings::default() };
        let Some(others) = &self.others else { return findings };
        for folder in others.list() {
            if others.is_in_use(folder.path()) {
                findings.locked_folders.push(one_line(&folder.path().display().to_string()));
            } else {
                findings.checkpoints.extend(checkpoints_in(folder, |_| Place::Left));
            }
        }
        findings
    }

    /// The checkpoints in all folders, also in those that other pservers are using.
    pub fn all_checkpoints(&self) -> Vec<FoundCheckpoints> {
        let others = self.others.iter().flat_map(|others| others.list());
        let mut all = self.in_own_folder();
        all.extend(others.flat_map(|folder| checkpoints_in(folder, |_| Place::Left)));
        all
    }

    fn in_own_folder(&self) -> Vec<FoundCheckpoints> {
        let place_of = |found: &FoundFolder| if found.is_copy { Place::Held } else { Place::Own };
        checkpoints_in(self.own.clone(), place_of)
    }

    /// Deletes the generations before `present` from the shard's own folder. Also deletes each unused
    /// folder that holds nothing but such generations of `run`.
    pub fn delete_before(&self, run: u64, present: Generation) {
        let delete_from = |folder: &Arc<dyn Files>| match delete_generations(folder, present) {
            Ok(()) => true,
            Err(error) => {
                tracing::warn!("{error}; the job no longer needs the earlier generations there");
                false
            }
        };
        delete_from(&self.own);
        let Some(others) = &self.others else { return };
        for folder in others.list() {
            let is_obsolete = || {
                let found = checkpoints_in(folder.clone(), |_| Place::Left);
                let is_earlier = |it: &FoundCheckpoints| {
                    it.identity.run == run && it.identity.generation < present
                };
                !found.is_empty() && found.iter().all(is_earlier)
            };
            // The first test keeps this from locking a folder that its pserver is about to take.
            if !others.is_in_use(folder.path()) && is_obsolete() {
                others.remove_with(folder.path(), &|| is_obsolete() && delete_from(&folder));
            }
        }
    }
}

/// A folder that cannot be read counts as empty. If the job needs it, the trainer names its shard as missing.
fn checkpoints_in(
    shard_folder: Arc<dyn Files>,
    place_of: impl Fn(&FoundFolder) -> Place,
) -> Vec<FoundCheckpoints> {
    let found = search::in_shard_folder(shard_folder).into_iter().flatten();
    let read = |found: FoundFolder| {
        let place = place_of(&found);
        FoundCheckpoints::read(found, place).inspect_err(|error| tracing::warn!("{error}")).ok()?
    };
    found.filter_map(read).collect()
}

fn delete_generations(root: &Arc<dyn Files>, present: Generation) -> Result<(), Error> {
    let listing = root.list().map_err(Error::disk("list", root.path()))?;
    for generation in Generation::all_in(&listing).into_iter().filter(|&it| it < present) {
        delete_checkpoints(&*generation.folder_in(root))?;
        if let Some(name) = generation.folder_name() {
            // This fails if someone has put files of their own there, and those stay.
            let _ = root.remove(&name);
        }
    }
    Ok(())
}

/// Deletes the checkpoints in a folder, and the second copies in it. The checkpoints' own files go
/// last, since they tell whose folder it is if this is interrupted.
pub fn delete_checkpoints(folder: &dyn Files) -> Result<(), Error> {
    let listing = folder.list().map_err(Error::disk("list", folder.path()))?;
    for copy in listing.folders.iter().filter(|name| names::copied_shard(name).is_some()) {
        delete_checkpoints(&*folder.subfolder(copy))?;
        let _ = folder.remove(copy);
    }
    let mut ours = Vec::from_iter(listing.files.keys().filter(|name| names::is_ours(name)));
    ours.sort_by_key(|name| names::is_checkpoint_name(name));
    let delete = |name: &String| {
        folder.remove(name).map_err(Error::disk("delete", &folder.path().join(name)))
    };
    ours.into_iter().try_for_each(delete)
}
