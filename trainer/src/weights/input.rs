//! The bytes of an input file, plain or gzipped, at any offset.
//!
//! A file on a disk stays open, so a model that is replaced meanwhile is still read as it was. In an
//! object store, the reads of a replaced model fail.

use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use flate2::read::MultiGzDecoder;
use outrigger_disk::{StoredFile, is_url};

use super::remote;
use crate::error::{Error, Location, Result};

const GZIP_MAGIC: [u8; 3] = [0x1f, 0x8b, 8];
/// A whole file is read this many bytes at a time.
pub const CHUNK_BYTES: usize = 1 << 20;

/// An open model file, plain or gzipped, that can be read at any offset.
pub struct InputFile {
    path: PathBuf,
    file: Arc<dyn StoredFile>,
    /// The decoder of a gzipped file. Reading forward is cheap, but reading an earlier offset
    /// decompresses from the start again.
    gzip: Option<Mutex<GzipReader>>,
}

/// A gzip decoder, and the offset that it has reached in the decompressed bytes.
struct GzipReader {
    decoder: MultiGzDecoder<Cursor>,
    offset: u64,
}

/// Reads a shared file in order, from a position of its own.
struct Cursor {
    file: Arc<dyn StoredFile>,
    offset: u64,
}

/// A file on a disk, with the size that it had when it was opened.
struct LocalFile {
    file: File,
    size: u64,
}

impl InputFile {
    /// Opens a file on a disk, or an object by its URL.
    pub fn open(path: &Path) -> Result<Self> {
        if is_url(path) {
            return Ok(Self { path: path.to_owned(), file: remote::open(path)?, gzip: None });
        }
        // Check the file type first, since opening a pipe would wait for its writer.
        if !path.metadata().map_err(Error::unreadable(path))?.is_file() {
            return Err(Location::file(path).refuse("it is not a file; name a saved model"));
        }
        let file = File::open(path).map_err(Error::unreadable(path))?;
        let size = file.metadata().map_err(Error::unreadable(path))?.len();
        Ok(Self { path: path.to_owned(), file: Arc::new(LocalFile { file, size }), gzip: None })
    }

    /// The same file, with offsets counted after decompression if it is gzipped.
    pub fn decompressed(self) -> Self {
        let is_gzip = self.first_bytes() == Some(GZIP_MAGIC);
        Self { gzip: is_gzip.then(|| Mutex::new(self.new_gzip_reader())), ..self }
    }

    /// The stored size, before any decompression.
    pub fn len(&self) -> u64 {
        self.file.size()
    }

    /// Returns the first bytes on disk, without decompression, or `None` if the file is shorter.
    pub fn first_bytes<const LEN: usize>(&self) -> Option<[u8; LEN]> {
        let mut bytes = [0; LEN];
        self.cursor(0).read_exact(&mut bytes).ok().map(|()| bytes)
    }

    /// Returns a reader of the whole file, from its start.
    pub fn reader(&self) -> Box<dyn Read> {
        match self.gzip {
            Some(_) => Box::new(self.new_gzip_reader().decoder),
            None => Box::new(self.cursor(0)),
        }
    }

    pub fn read_at(&self, target: &mut [u8], offset: u64) -> Result<()> {
        let Some(gzip) = &self.gzip else {
            return self.cursor(offset).read_exact(target).map_err(self.failure());
        };
        let mut gzip = gzip.lock().unwrap_or_else(PoisonError::into_inner);
        if gzip.offset > offset {
            *gzip = self.new_gzip_reader();
        }
        // Invalidate the offset meanwhile, so that the read after a failure starts afresh.
        let gap = offset - std::mem::replace(&mut gzip.offset, u64::MAX);
        io::copy(&mut gzip.decoder.by_ref().take(gap), &mut io::sink()).map_err(self.failure())?;
        gzip.decoder.read_exact(target).map_err(self.failure())?;
        gzip.offset = offset + target.len() as u64;
        Ok(())
    }

    pub fn refuse(&self, problem: impl Into<String>) -> Error {
        Location::file(&self.path).refuse(problem)
    }

    /// Makes the error for a file that ends too early.
    pub fn cut_short(&self) -> Error {
        self.refuse("the file is cut short; copy it again")
    }

    /// For `map_err`: turns a failed read of this file into an error.
    pub fn failure(&self) -> impl FnOnce(io::Error) -> Error {
        |cause| match cause.kind() {
            ErrorKind::UnexpectedEof => self.cut_short(),
            _ if is_url(&self.path) => remote::store_error("read", &self.path)(cause),
            _ => Error::unreadable(&self.path)(cause),
        }
    }

    fn cursor(&self, offset: u64) -> Cursor {
        Cursor { file: self.file.clone(), offset }
    }

    fn new_gzip_reader(&self) -> GzipReader {
        GzipReader { decoder: MultiGzDecoder::new(self.cursor(0)), offset: 0 }
    }
}

impl Read for Cursor {
    fn read(&mut self, target: &mut [u8]) -> io::Result<usize> {
        let len = self.file.read_at(target, self.offset)?;
        self.offset += len as u64;
        Ok(len)
    }
}

impl StoredFile for LocalFile {
    fn size(&self) -> u64 {
        self.size
    }

    fn read_at(&self, target: &mut [u8], offset: u64) -> io::Result<usize> {
        self.file.read_at(target, offset)
    }

    fn request_bytes(&self) -> usize {
        CHUNK_BYTES
    }
}
