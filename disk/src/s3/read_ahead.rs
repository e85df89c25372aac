//! Lets code that was written for a disk read from an object store.
//!
//! Such code makes many small reads, and takes any error as final. So this wrapper reads ahead, and
//! repeats a failed call for a while.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read};
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use super::retry::{RetryPolicy, may_pass};
use crate::{Files, Listing, NewFile, StoredFile};

/// The size of a request at a new position in a file. Each request that continues it doubles this.
const FIRST_WINDOW_BYTES: usize = 512 << 10;
/// The windows that all files of one folder and its subfolders share.
const MAX_WINDOWS: usize = 4;
/// An object counts as damaged once a read of it has failed this often in a row, while the store
/// could list its folder. That is how a store reports damage that it has found itself.
const MAX_FAILED_READS: u32 = 4;

/// A folder in an object store whose files are read ahead, in at most 64 MiB of memory, and whose
/// reads are retried. An object that the store cannot deliver gives `InvalidData`.
#[derive(Clone)]
pub struct ReadAheadFolder {
    files: Arc<dyn Files>,
    policy: RetryPolicy,
    /// The most recently read windows, oldest first.
    cache: Arc<Mutex<VecDeque<Window>>>,
}

struct ReadAheadFile {
    file: Arc<dyn StoredFile>,
    name: String,
    folder: ReadAheadFolder,
}

/// The bytes of one file from `start` on.
struct Window {
    file: Weak<dyn StoredFile>,
    start: u64,
    bytes: Vec<u8>,
}

impl ReadAheadFolder {
    /// Reads from `files`, and repeats a failed call as `policy` says.
    pub fn new(files: Arc<dyn Files>, policy: RetryPolicy) -> Self {
        Self { files, policy, cache: Arc::default() }
    }

    /// Repeats a call that reads the object `name`.
    fn read<T>(&self, name: &str, mut call: impl FnMut() -> io::Result<T>) -> io::Result<T> {
        let mut failed_reads = 0;
        self.policy.run(&self.path().join(name), || {
            call().map_err(|cause| {
                let is_objects_fault = may_pass(&cause)
                    && cause.kind() != ErrorKind::TimedOut
                    && self.files.list().is_ok();
                failed_reads = if is_objects_fault { failed_reads + 1 } else { 0 };
                if failed_reads < MAX_FAILED_READS {
                    return cause;
                }
                io::Error::new(ErrorKind::InvalidData, cause.to_string())
            })
        })
    }
}

impl Files for ReadAheadFolder {
    fn path(&self) -> &Path {
        self.files.path()
    }

    fn list(&self) -> io::Result<Listing> {
        self.policy.run(self.path(), || self.files.list())
    }

    fn subfolder(&self, name: &str) -> Arc<dyn Files> {
        Arc::new(Self { files: self.files.subfolder(name), ..self.clone() })
    }

    fn open(&self, name: &str) -> io::Result<Arc<dyn StoredFile>> {
        let file = self.read(name, || self.files.open(name))?;
        Ok(Arc::new(ReadAheadFile { file, name: name.to_owned(), folder: self.clone() }))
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
        let mut cache = self.folder.cache.lock().unwrap_or_else(PoisonError::into_inner);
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
        let len = self.folder.read(&self.name, || self.file.read_at(&mut bytes, offset))?;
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
    use std::time::Duration;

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

    /// A folder that only answers listings.
    struct EmptyFolder;

    impl Files for EmptyFolder {
        fn path(&self) -> &Path {
            Path::new("s3://bucket")
        }

        fn list(&self) -> io::Result<Listing> {
            Ok(Listing::default())
        }

        fn subfolder(&self, _: &str) -> Arc<dyn Files> {
            Arc::new(Self)
        }

        fn open(&self, _: &str) -> io::Result<Arc<dyn StoredFile>> {
            Err(io::Error::other("HTTP status 503"))
        }

        fn create(&self, _: &str) -> io::Result<Box<dyn NewFile>> {
            Err(ErrorKind::Unsupported.into())
        }

        fn rename(&self, _: &str, _: &str) -> io::Result<()> {
            Err(ErrorKind::Unsupported.into())
        }

        fn remove(&self, _: &str) -> io::Result<()> {
            Err(ErrorKind::Unsupported.into())
        }

        fn sync(&self) -> io::Result<()> {
            Ok(())
        }
    }

    fn folder() -> ReadAheadFolder {
        ReadAheadFolder::new(Arc::new(EmptyFolder), RetryPolicy::new(Duration::from_secs(60)))
    }

    #[test]
    fn an_object_that_a_working_store_cannot_deliver_is_damaged() {
        assert_eq!(folder().open("a").err().unwrap().kind(), ErrorKind::InvalidData);
    }

    #[test]
    fn small_reads_become_growing_requests_that_are_retried() {
        let flaky = Arc::new(FlakyFile::default());
        let file = ReadAheadFile { file: flaky.clone(), name: "a".into(), folder: folder() };
        let (mut offset, mut piece) = (0, [0; 1000]);
        while let len @ 1.. = file.read_at(&mut piece, offset).unwrap() {
            assert!(piece[..len].iter().zip(offset..).all(|(&byte, at)| byte == (at % 251) as u8));
            offset += len as u64;
        }
        assert_eq!(offset, 3 << 20);
        assert_eq!(*flaky.requests.lock().unwrap(), [0, 0, 512, 1536, 2560]);
    }
}
