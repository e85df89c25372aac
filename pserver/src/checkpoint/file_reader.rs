//! Reads a stored file from start to end, in requests that suit its storage.

use std::io::{self, Read};
use std::ops::Range;
use std::sync::Arc;

use outrigger_disk::{Files, StoredFile};

/// Direct I/O needs buffers, offsets and lengths that are multiples of this.
pub const PAGE_BYTES: usize = 4096;
/// The first request is small, since many readers want only a header.
const FIRST_REQUEST_BYTES: usize = 256 << 10;

/// A buffered reader whose requests are aligned for direct I/O.
pub struct FileReader {
    file: Arc<dyn StoredFile>,
    /// The offset in the file of the next request.
    offset: u64,
    buffer: Vec<u8>,
    /// The part of `buffer` that has been read from the file, and not yet returned to the caller.
    unread: Range<usize>,
}

impl FileReader {
    pub fn open(files: &dyn Files, name: &str) -> io::Result<Self> {
        files.open(name).map(Self::new)
    }

    pub fn new(file: Arc<dyn StoredFile>) -> Self {
        Self { file, offset: 0, buffer: Vec::new(), unread: 0..0 }
    }

    /// The file's size in bytes.
    pub fn size(&self) -> u64 {
        self.file.size()
    }

    fn refill(&mut self) -> io::Result<()> {
        // Each request is as long as all before it, which keeps it on the boundaries of stripes.
        let wanted = (self.offset as usize).max(FIRST_REQUEST_BYTES).min(self.file.request_bytes());
        let left = self.size().saturating_sub(self.offset) as usize;
        let len = wanted.min(left.next_multiple_of(PAGE_BYTES));
        if self.buffer.len() < len + PAGE_BYTES {
            self.buffer = vec![0; len + PAGE_BYTES];
        }
        let start = self.buffer.as_ptr().align_offset(PAGE_BYTES);
        let count = self.file.read_at(&mut self.buffer[start..][..len], self.offset)?;
        self.offset += count as u64;
        self.unread = start..start + count;
        Ok(())
    }
}

impl Read for FileReader {
    fn read(&mut self, target: &mut [u8]) -> io::Result<usize> {
        if self.unread.is_empty() && self.offset < self.size() {
            self.refill()?;
        }
        let len = (&self.buffer[self.unread.clone()]).read(target)?;
        self.unread.start += len;
        Ok(len)
    }
}
