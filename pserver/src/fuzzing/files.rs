//! A folder in memory, on which nothing goes wrong by itself.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind, Read, Write};
use std::sync::{Arc, Mutex, MutexGuard};

use crate::checkpoint::{DiskDone, DiskTask, Files, Folder, NewFile};
use crate::store::{SavedRows, Space, Store};

#[derive(Clone, Default)]
pub(crate) struct MemoryFiles(Arc<Mutex<BTreeMap<String, Vec<u8>>>>);

struct OpenFile(MemoryFiles, String);

impl MemoryFiles {
    pub fn lock(&self) -> MutexGuard<'_, BTreeMap<String, Vec<u8>>> {
        self.0.lock().unwrap()
    }

    pub fn folder(&self) -> Folder {
        Folder::new(self.clone(), "folder".into())
    }

    pub fn load(&self, space: &Space) -> Option<Store> {
        match self.folder().perform(DiskTask::Open, space) {
            Ok(DiskDone::Loaded { store, .. }) => Some(store),
            _ => None,
        }
    }
}

/// Writes a checkpoint as a shard would, and calls `meanwhile` between its slices.
pub(crate) fn save(store: &mut Store, folder: &mut Folder, mut meanwhile: impl FnMut(&mut Store)) {
    let (snapshot, space) = (store.snapshot().unwrap(), store.space.clone());
    let (version, mut is_done) = (store.version(), matches!(snapshot.rows, SavedRows::Inline(_)));
    while !is_done {
        meanwhile(store);
        is_done = store.copy_some().unwrap();
        folder.perform(DiskTask::Append { version, groups: store.take_groups() }, &space).unwrap();
    }
    folder.perform(DiskTask::Write(snapshot), &space).unwrap();
}

impl Files for MemoryFiles {
    fn names(&self) -> io::Result<Vec<String>> {
        Ok(self.lock().keys().cloned().collect())
    }

    fn open(&self, name: &str) -> io::Result<Box<dyn Read>> {
        Ok(Box::new(io::Cursor::new(self.lock().get(name).ok_or(ErrorKind::NotFound)?.clone())))
    }

    fn len(&self, name: &str) -> io::Result<u64> {
        Ok(self.lock().get(name).ok_or(ErrorKind::NotFound)?.len() as u64)
    }

    fn create(&self, name: &str) -> io::Result<Box<dyn NewFile>> {
        self.lock().insert(name.to_owned(), Vec::new());
        Ok(Box::new(OpenFile(self.clone(), name.to_owned())))
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        let bytes = self.lock().remove(from).ok_or(ErrorKind::NotFound)?;
        self.lock().insert(to.to_owned(), bytes);
        Ok(())
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        self.lock().remove(name).map(drop).ok_or(ErrorKind::NotFound.into())
    }

    fn sync(&self) -> io::Result<()> {
        Ok(())
    }
}

impl Write for OpenFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.lock().entry(self.1.clone()).or_default().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl NewFile for OpenFile {
    fn sync(&mut self) -> io::Result<()> {
        Ok(())
    }
}
