//! Writes and reads a large file past the page cache, where the file system allows it.
//!
//! Direct I/O takes a tenth of the processor time of cached I/O, and leaves the host's memory to
//! the tables.

use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::ops::Range;

use outrigger_transport::{BufMut, Pool};
use rustix::fs::{OFlags, fcntl_setfl};

/// The strictest alignment that disks demand of an address, a length and an offset in direct I/O.
const ALIGNMENT: usize = 4096;
const BUFFER_BYTES: usize = (2 << 20) - ALIGNMENT;

/// Writes a new file with `O_DIRECT`, through an aligned buffer. It falls back to cached writes if
/// the file system refuses.
pub struct DirectWriter {
    file: File,
    buffer: BufMut,
    /// How many bytes at the start of `buffer` have yet to be written.
    buffered_len: usize,
}

/// Reads a file with `O_DIRECT`, through an aligned buffer. It falls back to cached reads if the
/// file system refuses.
pub struct DirectReader {
    file: File,
    buffer: BufMut,
    /// The part of `buffer` that has been read from the file, and not yet returned to the caller.
    unread: Range<usize>,
}

/// Turns on `O_DIRECT`, and returns a buffer that is aligned for it. A file system that refuses the
/// flag goes on using the cache.
fn bypass_cache(file: &File, pool: &Pool) -> io::Result<BufMut> {
    let mut block = pool.take(BUFFER_BYTES + ALIGNMENT).map_err(io::Error::other)?;
    let padding = block.as_ptr().addr().wrapping_neg() % ALIGNMENT;
    block.split_to(padding);
    let _ = fcntl_setfl(file, OFlags::DIRECT);
    Ok(block.split_to(BUFFER_BYTES))
}

impl DirectWriter {
    /// `file` must be empty.
    pub fn new(file: File, pool: &Pool) -> io::Result<Self> {
        Ok(Self { buffer: bypass_cache(&file, pool)?, file, buffered_len: 0 })
    }

    /// Buffers some of the bytes, and returns how many.
    pub fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.buffered_len == BUFFER_BYTES {
            self.write_buffer()?;
        }
        let copied = (&mut self.buffer[self.buffered_len..]).write(bytes)?;
        self.buffered_len += copied;
        Ok(copied)
    }

    /// Writes what is buffered, and makes the file durable. Later writes go through the cache.
    pub fn sync(&mut self) -> io::Result<()> {
        // The last write's length is not aligned, so it must go through the cache.
        fcntl_setfl(&self.file, OFlags::empty())?;
        self.write_buffer()?;
        self.file.sync_all()
    }

    /// Writes the buffer out. If a direct write is refused or comes up short, the rest goes through
    /// the cache.
    fn write_buffer(&mut self) -> io::Result<()> {
        let bytes = &self.buffer[..std::mem::take(&mut self.buffered_len)];
        let written = match self.file.write(bytes) {
            Ok(written) if written == bytes.len() => return Ok(()),
            Ok(written) => written,
            Err(error)
                if matches!(error.kind(), ErrorKind::InvalidInput | ErrorKind::Interrupted) =>
            {
                0
            }
            Err(error) => return Err(error),
        };
        fcntl_setfl(&self.file, OFlags::empty())?;
        self.file.write_all(&bytes[written..])
    }
}

impl DirectReader {
    pub fn new(file: File, pool: &Pool) -> io::Result<Self> {
        Ok(Self { buffer: bypass_cache(&file, pool)?, file, unread: 0..0 })
    }
}

impl Read for DirectReader {
    fn read(&mut self, target: &mut [u8]) -> io::Result<usize> {
        if self.unread.is_empty() {
            let bytes_read = match self.file.read(&mut self.buffer) {
                // A direct read is refused, for example, after a short read has left the offset
                // unaligned.
                Err(error) if error.kind() == ErrorKind::InvalidInput => {
                    fcntl_setfl(&self.file, OFlags::empty())?;
                    self.file.read(&mut self.buffer)?
                }
                outcome => outcome?,
            };
            self.unread = 0..bytes_read;
        }
        let len = (&self.buffer[self.unread.clone()]).read(target)?;
        self.unread.start += len;
        Ok(len)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_byte_arrives_whatever_the_length_and_the_file_system() {
        for folder in [std::env::temp_dir(), "/dev/shm".into()] {
            for len in [0, 1, BUFFER_BYTES, 2 * BUFFER_BYTES + 77] {
                let bytes: Vec<_> = (0..251).cycle().take(len).collect();
                let file = tempfile::NamedTempFile::new_in(&folder).unwrap();
                let mut writer = DirectWriter::new(file.reopen().unwrap(), &Pool::new()).unwrap();
                let mut rest = bytes.as_slice();
                while !rest.is_empty() {
                    rest = &rest[writer.write(&rest[..rest.len().min(300_001)]).unwrap()..];
                }
                writer.sync().unwrap();
                assert!(std::fs::read(&file).unwrap() == bytes, "{len} bytes in {folder:?}");

                let mut reader = DirectReader::new(file.reopen().unwrap(), &Pool::new()).unwrap();
                let mut read = Vec::new();
                reader.read_to_end(&mut read).unwrap();
                assert!(read == bytes, "{len} bytes from {folder:?}");
            }
        }
    }
}
