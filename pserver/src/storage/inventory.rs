//! Lists the checkpoints that a shard can read on its disks, of any shard and generation, and deletes
//! those of the generations that its job has left.

use std::path::Path;
use std::sync::Arc;

use outrigger_disk::Files;

use crate::Error;
use crate::checkpoint::format::CheckpointHeader;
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
    /// Locks the folder, calls `delete_files`, and removes the folder if that call returns `true`.
    /// Does nothing to a folder that is in use.
    fn lock_and_remove(&self, folder: &Path, delete_files: &dyn Fn() -> bool);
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
    locked_folders: Vec<String>,
    own_folder: String,
    /// A sentence on each folder that has checkpoints, of which no header can be read.
    unreadable_folders: Vec<String>,
}

impl FoundCheckpoints {
    /// The name by which other shards ask for the folder's files.
    pub fn folder_name(&self) -> String {
        name_of(&*self.folder)
    }
}

impl Findings {
    /// What one shard's folder holds, in all generations and in its copies of other shards.
    pub fn in_shard_folder(folder: Arc<dyn Files>, is_own: bool) -> Self {
        let mut findings = Self::default();
        let listed = search::in_shard_folder(folder.clone());
        let listed = listed.map_err(Error::disk("list", folder.path()));
        for found in listed.inspect_err(|error| findings.note_unreadable(error)).unwrap_or_default()
        {
            let place = match (is_own, found.is_copy) {
                (true, false) => Place::Own,
                (true, true) => Place::Held,
                (false, _) => Place::Abandoned,
            };
            if let Err(error) = findings.add(found, place) {
                findings.note_unreadable(&error);
            }
        }
        findings
    }

    /// Reads the newest intact header in a folder of checkpoints.
    pub fn add(&mut self, found: FoundFolder, place: Place) -> Result<(), Error> {
        let (folder, mut damages) = (Arc::new(RedundantFolder::new(found.files)), Vec::new());
        match folder.newest_header(&mut damages)? {
            Some(CheckpointHeader { identity, .. }) if identity.generation == found.generation => {
                let versions = Vec::from_iter(folder.versions()?);
                self.checkpoints.push(FoundCheckpoints { identity, versions, folder, place });
            }
            // A shard tries to restore its first generation, and reports the damage if it cannot.
            _ if found.generation == Generation::FIRST && place != Place::Abandoned => {}
            _ => self.note_unreadable(&Error::no_intact_checkpoint(folder.path(), &damages)),
        }
        Ok(())
    }

    fn note_unreadable(&mut self, error: &Error) {
        self.unreadable_folders.push(one_line(&error.to_string()));
    }

    pub fn to_wire(&self) -> Inventory {
        let to_wire = |found: &FoundCheckpoints| StoredShard {
            name: Some(found.identity.name()),
            versions: found.versions.clone(),
            folder: found.folder_name(),
            place: found.place.into(),
        };
        Inventory {
            shards: self.checkpoints.iter().map(to_wire).collect(),
            locked_folders: self.locked_folders.clone(),
            own_folder: self.own_folder.clone(),
            unreadable_folders: self.unreadable_folders.clone(),
        }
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
        let mut findings = Findings::in_shard_folder(self.own.clone(), true);
        findings.own_folder = name_of(&*self.own);
        let Some(others) = &self.others else { return findings };
        for folder in others.list() {
            if others.is_in_use(folder.path()) {
                findings.locked_folders.push(name_of(&*folder));
            } else {
                let abandoned = Findings::in_shard_folder(folder, false);
                findings.checkpoints.extend(abandoned.checkpoints);
                findings.unreadable_folders.extend(abandoned.unreadable_folders);
            }
        }
        findings
    }

    /// The checkpoints in all folders, also in those that other pservers are using.
    pub fn all_checkpoints(&self) -> Vec<FoundCheckpoints> {
        let others = self.others.iter().flat_map(|others| others.list());
        let mut all = Findings::in_shard_folder(self.own.clone(), true).checkpoints;
        all.extend(others.flat_map(|folder| Findings::in_shard_folder(folder, false).checkpoints));
        all
    }

    /// Deletes the obsolete generations from the shard's own folder: those before `present`, and those of
    /// abandoned moves that got no checkpoint there. Also deletes each unused folder that holds nothing else.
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
            let is_obsolete = || is_obsolete(&folder, run, present);
            // The first test keeps this from locking a folder that its pserver is about to take.
            if !others.is_in_use(folder.path()) && is_obsolete() {
                others.lock_and_remove(folder.path(), &|| {
                    tracing::info!("deleting {:?}, from which the job has moved", folder.path());
                    is_obsolete() && delete_from(&folder)
                });
            }
        }
    }
}

fn name_of(folder: &dyn Files) -> String {
    one_line(&folder.path().display().to_string())
}

/// Whether an abandoned folder holds only earlier generations of `run`, or only the
/// beginning of a move.
fn is_obsolete(folder: &Arc<dyn Files>, run: u64, present: Generation) -> bool {
    let Findings { checkpoints, unreadable_folders, .. } =
        Findings::in_shard_folder(folder.clone(), false);
    if checkpoints.is_empty() {
        let has_begun_move = folder.list().is_ok_and(|it| Generation::all_in(&it).len() > 1);
        return has_begun_move && unreadable_folders.is_empty();
    }
    checkpoints.iter().all(|it| it.identity.run == run && it.identity.generation < present)
}

fn delete_generations(root: &Arc<dyn Files>, present: Generation) -> Result<(), Error> {
    let listing = root.list().map_err(Error::disk("list", root.path()))?;
    for generation in Generation::all_in(&listing) {
        let folder = generation.folder_in(root);
        let is_empty = || search::in_shard_folder(folder.clone()).is_ok_and(|it| it.is_empty());
        if generation < present || (generation > present && is_empty()) {
            delete_checkpoints(&*folder)?;
            if let Some(name) = generation.folder_name() {
                // This fails if someone has put files of their own there, and those stay.
                let _ = root.remove(&name);
            }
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
