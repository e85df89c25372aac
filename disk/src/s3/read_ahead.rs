//! Lets code that was written for a disk read from an object store.
//!
//! Such code makes many small reads, and takes any error as final. So this wrapper reads ahead, and
//! repeats a failed call for a while.

use std::collections::VecDeque;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::Duration;

use super::retry::retry;
use crate::{Files, Listing, NewFile, StoredFile};

/// How long a call may keep failing.
const TIMEOUT: Duration = Duration::from_secs(15);
/// The size of a request at a new position in a file. Each request that continues it doubles this.
const FIRST_WINDOW_BYTES: usize = 512 << 10;
/// The windows that all files of one folder and its subfolders share.
const MAX_WINDOWS: usize = 4;

/// The most recently read windows, oldest first.
type Cache = Arc<Mutex<VecDeque<Window>>>;

/// A folder whose files are read ahead, and whose reads are retried.
pub struct ReadAheadFolder {
    files: Arc<dyn Files>,
    cache: Cache,
}

struct ReadAheadFile {
    file: Arc<dyn StoredFile>,
    url: PathBuf,
    cache: Cache,
}

/// The bytes of one file from `start` on.
struct Window {
    file: Weak<dyn StoredFile>,
    start: u64,
    bytes: Vec<u8>,
}

impl ReadAheadFolder {
    pub fn new(files: Arc<dyn Files>) -> Self {
        Self { files, cache: Cache::default() }
    }
}

impl Files for ReadAheadFolder {
    fn path(&self) -> &Path {
        self.files.path()
    }

    fn list(&self) -> io::Result<Listing> {
        retry(self.path(), TIMEOUT, || self.files.list())
    }

    fn subfolder(&self, name: &str) -> Arc<dyn Files> {
        Arc::new(Self { files: self.files.subfolder(name), cache: self.cache.clone() })
    }

    fn open(&self, name: &str) -> io::Result<Arc<dyn StoredFile>> {
        let url = self.path().join(name);
        let file = retry(&url, TIMEOUT, || self.files.open(name))?;
        Ok(Arc::new(ReadAheadFile { file, url, cache: self.cache.clone() }))
    }

    fn create(&self, name: &str) -> io::Result<Box<dyn NewFile>> {
        self.files.create(name)
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        self.files.rename(from, to)
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        self.files.remove(name)
    }

    fn sync(&self) -> io::Result<()> {
        self.files.sync()
    }
}

impl StoredFile for ReadAheadFile {
    fn size(&self) -> u64 {
        self.file.size()
    }

    fn read_at(&self, target: &mut [u8], offset: u64) -> io::Result<usize> {
        if offset >= self.size() {
            return Ok(0);
        }
        let file = Arc::downgrade(&self.file);
        let mut cache = self.cache.lock().unwrap_or_else(PoisonError::into_inner);
        let mut len = FIRST_WINDOW_BYTES;
        for window in cache.iter().filter(|window| window.file.ptr_eq(&file)) {
            let end = window.start + window.bytes.len() as u64;
            if (window.start..end).contains(&offset) {
                return (&window.bytes[(offset - window.start) as usize..]).read(target);
            }
            if end == offset {
                len = len.max(2 * window.bytes.len());
            }
        }
        if cache.len() == MAX_WINDOWS {
            cache.pop_front();
        }
        let mut bytes = vec![0; len.max(target.len()).min(self.file.request_bytes())];
        let len = retry(&self.url, TIMEOUT, || self.file.read_at(&mut bytes, offset))?;
        bytes.truncate(len);
        let copied = bytes.as_slice().read(target);
        cache.push_back(Window { file, start: offset, bytes });
        copied
    }

    fn request_bytes(&self) -> usize {
        self.file.request_bytes()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A file of 3 MiB in which each byte is its offset modulo 251. The first request fails.
    #[derive(Default)]
    struct FlakyFile {
        /// The offset of each request, in KiB.
        requests: Mutex<Vec<u64>>,
    }

    impl StoredFile for FlakyFile {
        fn size(&self) -> u64 {
            3 << 20
        }

        fn read_at(&self, target: &mut [u8], offset: u64) -> io::Result<usize> {
            let mut requests = self.requests.lock().unwrap();
            requests.push(offset >> 10);
            if requests.len() == 1 {
                return Err(io::Error::other("the store is restarting"));
            }
            let pairs = target.iter_mut().zip(offset..self.size());
            Ok(pairs.map(|(byte, offset)| *byte = (offset % 251) as u8).count())
        }

        fn request_bytes(&self) -> usize {
            1 << 20
        }
    }

    #[test]
    fn small_reads_become_growing_requests_that_are_retried() {
        let flaky = Arc::new(FlakyFile::default());
        let file = ReadAheadFile { file: flaky.clone(), url: "a".into(), cache: Cache::default() };
        let (mut offset, mut piece) = (0, [0; 1000]);
        while let len @ 1.. = file.read_at(&mut piece, offset).unwrap() {
            assert!(piece[..len].iter().zip(offset..).all(|(&byte, at)| byte == (at % 251) as u8));
            offset += len as u64;
        }
        assert_eq!(offset, 3 << 20);
        assert_eq!(*flaky.requests.lock().unwrap(), [0, 0, 512, 1536, 2560]);
    }
}
