//! A folder in memory that fills up, stops in mid-write, and forgets what was not synced.

use std::collections::BTreeMap;
use std::hash::{Hash, Hasher};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard};

use outrigger_disk::{Files, Listing, NewFile, StoredFile};

use super::rng::SeededRng;
use crate::fixtures::{FileBytes, listing_of};

/// A handle to a folder of one machine's simulated disk. Clones share the contents.
#[derive(Clone)]
pub struct Disk {
    contents: Arc<Mutex<DiskContents>>,
    /// Empty for the shard's own folder.
    subfolder: PathBuf,
    /// The disk's name, followed by `subfolder`.
    full_path: PathBuf,
}

/// The files on a simulated disk, what of them has been synced, and the faults that lie ahead.
#[derive(Default)]
pub struct DiskContents {
    /// Every file that was ever created. The two maps of names hold indices into this.
    files: Vec<FileContents>,
    names: BTreeMap<String, usize>,
    /// The names as of the folder's last sync.
    synced_names: BTreeMap<String, usize>,
    /// The number of changes that the process will make before it dies.
    pub changes_until_death: Option<usize>,
    /// The number of changes before one fails for lack of space.
    pub changes_until_full: Option<usize>,
}

/// A file's bytes, and how many of them are sure to survive a power cut.
#[derive(Clone, Default)]
struct FileContents {
    bytes: Vec<u8>,
    synced_len: usize,
    is_damaged: bool,
}

/// A file that is being written, by its index on its disk.
struct DiskFile {
    disk: Disk,
    index: usize,
}

impl Disk {
    pub fn new(name: &Path) -> Self {
        Self { contents: Arc::default(), subfolder: PathBuf::new(), full_path: name.to_owned() }
    }

    /// A disk with the same files, so that a check can load them without changing this disk.
    pub fn copy(&self) -> Self {
        let (contents, copy) = (self.lock(), Self::new(&self.full_path));
        let (files, names) = (contents.files.clone(), contents.names.clone());
        *copy.lock() = DiskContents { files, names, ..DiskContents::default() };
        copy
    }

    pub fn lock(&self) -> MutexGuard<'_, DiskContents> {
        self.contents.lock().unwrap()
    }

    fn key(&self, name: &str) -> String {
        self.subfolder.join(name).display().to_string()
    }

    /// Locks the disk for one change, or fails if a fault has come due.
    fn change(&self) -> io::Result<MutexGuard<'_, DiskContents>> {
        let mut contents = self.lock();
        if let Some(left) = &mut contents.changes_until_death {
            *left = left.checked_sub(1).ok_or_else(|| io::Error::other("the process is dead"))?;
        }
        if let Some(left) = contents.changes_until_full {
            contents.changes_until_full = left.checked_sub(1);
            if left == 0 {
                return Err(ErrorKind::StorageFull.into());
            }
        }
        Ok(contents)
    }
}

impl DiskContents {
    pub fn names(&self) -> Vec<String> {
        self.names.keys().cloned().collect()
    }

    /// Whether a file that `damage` has changed is still there.
    pub fn has_damaged_file(&self) -> bool {
        self.names
            .values()
            .chain(self.synced_names.values())
            .any(|&file| self.files[file].is_damaged)
    }

    /// The versions in the names of the shard's own files that end in `extension`, in rising order.
    pub fn versions(&self, extension: &str) -> Vec<u64> {
        self.names.keys().filter_map(|name| name.strip_suffix(extension)?.parse().ok()).collect()
    }

    pub fn hash_files(&self, hasher: &mut impl Hasher) {
        for (name, &file) in &self.names {
            (name, &self.files[file].bytes).hash(hasher);
        }
    }

    /// The names of the shard's own row files, oldest first.
    pub fn row_files(&self) -> Vec<String> {
        self.names
            .keys()
            .filter(|name| name.ends_with(".rows") && !name.contains('/'))
            .cloned()
            .collect()
    }

    /// Flips a bit of a file, cuts the file short, or deletes it.
    pub fn damage(&mut self, name: &str, rng: &mut SeededRng) {
        let file = &mut self.files[self.names[name]];
        if file.bytes.is_empty() || rng.one_in(3) {
            self.names.remove(name);
            self.synced_names.remove(name);
            return;
        }
        file.is_damaged = true;
        let at = rng.below(file.bytes.len());
        if rng.one_in(2) {
            file.bytes[at] ^= 1 << rng.below(8);
        } else {
            file.bytes.truncate(at);
            file.synced_len = file.synced_len.min(at);
        }
    }

    /// Each change that was not synced survives or not, whatever happened to the others.
    pub fn lose_power(&mut self, rng: &mut SeededRng) {
        for name in self.names.keys().chain(self.synced_names.keys()).cloned().collect::<Vec<_>>() {
            if rng.one_in(2) {
                self.names.remove(&name);
                self.names.extend(self.synced_names.get(&name).map(|&file| (name, file)));
            }
        }
        self.synced_names = self.names.clone();
        for file in &mut self.files {
            file.synced_len = rng.within(file.synced_len..=file.bytes.len());
            file.bytes.truncate(file.synced_len);
        }
    }
}

impl Files for Disk {
    fn path(&self) -> &Path {
        &self.full_path
    }

    fn list(&self) -> io::Result<Listing> {
        let contents = self.lock();
        let sizes = contents.names.iter().map(|(path, &at)| (path, contents.files[at].bytes.len()));
        Ok(listing_of(&self.subfolder, sizes))
    }

    fn subfolder(&self, name: &str) -> Arc<dyn Files> {
        let (subfolder, full_path) = (self.subfolder.join(name), self.full_path.join(name));
        Arc::new(Self { contents: self.contents.clone(), subfolder, full_path })
    }

    fn open(&self, name: &str) -> io::Result<Arc<dyn StoredFile>> {
        let contents = self.lock();
        let file = *contents.names.get(&self.key(name)).ok_or(ErrorKind::NotFound)?;
        Ok(Arc::new(FileBytes(contents.files[file].bytes.clone())))
    }

    fn create(&self, name: &str) -> io::Result<Box<dyn NewFile>> {
        let mut contents = self.change()?;
        let file = contents.files.len();
        contents.files.push(FileContents::default());
        contents.names.insert(self.key(name), file);
        Ok(Box::new(DiskFile { disk: self.clone(), index: file }))
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        let mut contents = self.change()?;
        let file = contents.names.remove(&self.key(from)).ok_or(ErrorKind::NotFound)?;
        contents.names.insert(self.key(to), file);
        Ok(())
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        self.change()?.names.remove(&self.key(name));
        Ok(())
    }

    fn sync(&self) -> io::Result<()> {
        let mut contents = self.change()?;
        let DiskContents { names, synced_names, .. } = &mut *contents;
        let is_here = |path: &str| Path::new(path).parent() == Some(&self.subfolder);
        synced_names.retain(|path, _| !is_here(path));
        let here = names.iter().filter(|(path, _)| is_here(path));
        synced_names.extend(here.map(|(path, &file)| (path.clone(), file)));
        Ok(())
    }
}

impl Write for DiskFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.disk.change()?.files[self.index].bytes.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl NewFile for DiskFile {
    fn sync(&mut self) -> io::Result<()> {
        let file = &mut self.disk.change()?.files[self.index];
        file.synced_len = file.bytes.len();
        Ok(())
    }
}
