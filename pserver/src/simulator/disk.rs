//! A folder in memory that fills up, stops in mid-write, and forgets what was not synced.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind, Read, Write};
use std::sync::{Arc, Mutex, MutexGuard};

use super::rng::SeededRng;
use crate::checkpoint::{Files, NewFile};

#[derive(Clone, Default)]
pub struct Disk(Arc<Mutex<Platter>>);

#[derive(Default)]
pub struct Platter {
    files: Vec<File>,
    names: BTreeMap<String, usize>,
    synced_names: BTreeMap<String, usize>,
    /// The changes that the process will make before it dies.
    pub changes_left: Option<usize>,
    /// The changes before one fails for lack of space.
    pub room_left: Option<usize>,
}

#[derive(Clone, Default)]
struct File {
    bytes: Vec<u8>,
    synced_len: usize,
}

struct OpenFile(Disk, usize);

impl Disk {
    pub fn lock(&self) -> MutexGuard<'_, Platter> {
        self.0.lock().unwrap()
    }

    fn change(&self) -> io::Result<MutexGuard<'_, Platter>> {
        let mut platter = self.lock();
        if let Some(left) = &mut platter.changes_left {
            *left = left.checked_sub(1).ok_or_else(|| io::Error::other("the process is dead"))?;
        }
        if let Some(left) = platter.room_left {
            platter.room_left = Some(
                left.checked_sub(1)
                    .ok_or(ErrorKind::StorageFull)
                    .inspect_err(|_| platter.room_left = None)?,
            );
        }
        Ok(platter)
    }
}

impl Platter {
    pub fn versions(&self, extension: &str) -> Vec<u64> {
        self.names.keys().filter_map(|name| name.strip_suffix(extension)?.parse().ok()).collect()
    }

    /// Oldest first.
    pub fn row_files(&self) -> Vec<String> {
        self.names.keys().filter(|name| name.ends_with(".rows")).cloned().collect()
    }

    /// A disk with the same files, for a reading that changes nothing.
    pub fn copy(&self) -> Disk {
        let (files, names) = (self.files.clone(), self.names.clone());
        Disk(Arc::new(Mutex::new(Self { files, names, ..Self::default() })))
    }

    pub fn damage(&mut self, name: &str, rng: &mut SeededRng) {
        let file = &mut self.files[self.names[name]];
        let at = rng.below(file.bytes.len());
        if rng.one_in(2) {
            file.bytes[at] ^= 1 << rng.below(8);
        } else {
            file.bytes.truncate(at);
            file.synced_len = at;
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
    fn names(&self) -> io::Result<Vec<String>> {
        Ok(self.lock().names.keys().cloned().collect())
    }

    fn open(&self, name: &str) -> io::Result<Box<dyn Read>> {
        let platter = self.lock();
        let file = *platter.names.get(name).ok_or(ErrorKind::NotFound)?;
        Ok(Box::new(io::Cursor::new(platter.files[file].bytes.clone())))
    }

    fn len(&self, name: &str) -> io::Result<u64> {
        let platter = self.lock();
        Ok(platter.files[*platter.names.get(name).ok_or(ErrorKind::NotFound)?].bytes.len() as u64)
    }

    fn create(&self, name: &str) -> io::Result<Box<dyn NewFile>> {
        let mut platter = self.change()?;
        let file = platter.files.len();
        platter.files.push(File::default());
        platter.names.insert(name.to_owned(), file);
        Ok(Box::new(OpenFile(self.clone(), file)))
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        let mut platter = self.change()?;
        let file = platter.names.remove(from).ok_or(ErrorKind::NotFound)?;
        platter.names.insert(to.to_owned(), file);
        Ok(())
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        self.change()?.names.remove(name).map(drop).ok_or(ErrorKind::NotFound.into())
    }

    fn sync(&self) -> io::Result<()> {
        let mut platter = self.change()?;
        platter.synced_names = platter.names.clone();
        Ok(())
    }
}

impl Write for OpenFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.change()?.files[self.1].bytes.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl NewFile for OpenFile {
    fn sync(&mut self) -> io::Result<()> {
        let file = &mut self.0.change()?.files[self.1];
        file.synced_len = file.bytes.len();
        Ok(())
    }
}
