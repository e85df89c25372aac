//! Writes and reads a large file past the page cache, where the file system allows it.
//!
//! Direct I/O takes a tenth of the processor time of cached I/O, and leaves the host's memory to
//! the tables. Each read or write waits for the disk, so a network file system gets larger ones.

use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::FileExt;

use outrigger_disk::{NewFile, StoredFile};
use outrigger_transport::{BufMut, Pool};
use rustix::fs::{OFlags, fcntl_setfl, fstatfs};

/// The size of a read or write on a local disk. A power of two keeps to the boundaries of a disk's
/// blocks and stripes.
const LOCAL_BUFFER_BYTES: usize = 2 << 20;
/// The size of a read or write on a network file system, where each one costs a round trip.
const NETWORK_BUFFER_BYTES: usize = 8 << 20;
/// The types that `statfs` reports for network file systems.
const NETWORK_FILE_SYSTEMS: [u32; 9] = [
    0x0000_6969, // NFS
    0x00c3_6400, // Ceph
    0x0102_1997, // 9P
    0x0bd0_0bd0, // Lustre
    0x1983_0326, // BeeGFS
    0x4750_4653, // GPFS
    0x6573_5546, // FUSE
    0xfe53_4d42, // SMB 2 and 3
    0xff53_4d42, // CIFS
];

/// Writes a new file with `O_DIRECT`, through an aligned buffer. It falls back to cached writes if
/// the file system refuses.
pub struct DirectWriter {
    file: File,
    buffer: BufMut,
    /// How many bytes at the start of `buffer` have yet to be written.
    buffered_len: usize,
}

/// A file on a disk that is open for reading. If it bypasses the cache, it falls back to cached
/// reads once the file system refuses a read, as it does one that is not aligned.
pub struct DiskFile {
    file: File,
    size: u64,
    request_bytes: usize,
}

/// Turns on `O_DIRECT`. A file system that refuses the flag goes on using the cache.
fn bypass_cache(file: &File) {
    let _ = fcntl_setfl(file, OFlags::DIRECT);
}

/// The size of each read or write of a file.
fn request_bytes(file: &File) -> usize {
    request_bytes_on(fstatfs(file).map_or(0, |status| status.f_type as u32))
}

fn request_bytes_on(file_system: u32) -> usize {
    if NETWORK_FILE_SYSTEMS.contains(&file_system) {
        NETWORK_BUFFER_BYTES
    } else {
        LOCAL_BUFFER_BYTES
    }
}

impl DirectWriter {
    /// `file` must be empty.
    pub fn new(file: File, pool: &Pool) -> io::Result<Self> {
        bypass_cache(&file);
        // The pool maps a buffer of this size from the kernel, so the buffer starts on a page boundary.
        let buffer = pool.take(request_bytes(&file)).map_err(io::Error::other)?;
        Ok(Self { file, buffer, buffered_len: 0 })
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

impl Write for DirectWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.buffered_len == self.buffer.len() {
            self.write_buffer()?;
        }
        let copied = (&mut self.buffer[self.buffered_len..]).write(bytes)?;
        self.buffered_len += copied;
        Ok(copied)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl NewFile for DirectWriter {
    fn sync(&mut self) -> io::Result<()> {
        // The last write's length is not aligned, so it must go through the cache.
        fcntl_setfl(&self.file, OFlags::empty())?;
        self.write_buffer()?;
        self.file.sync_all()
    }
}

impl DiskFile {
    pub fn new(file: File, bypasses_cache: bool) -> io::Result<Self> {
        if bypasses_cache {
            bypass_cache(&file);
        }
        Ok(Self { size: file.metadata()?.len(), request_bytes: request_bytes(&file), file })
    }
}

impl StoredFile for DiskFile {
    fn size(&self) -> u64 {
        self.size
    }

    fn read_at(&self, target: &mut [u8], offset: u64) -> io::Result<usize> {
        match self.file.read_at(target, offset) {
            Err(error) if error.kind() == ErrorKind::InvalidInput => {
                fcntl_setfl(&self.file, OFlags::empty())?;
                self.file.read_at(target, offset)
            }
            outcome => outcome,
        }
    }

    fn request_bytes(&self) -> usize {
        self.request_bytes
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;
    use std::sync::Arc;

    use super::*;
    use crate::checkpoint::FileReader;

    #[test]
    fn a_write_is_a_power_of_two_from_a_page_boundary() {
        let file = tempfile::NamedTempFile::new_in("/dev/shm").unwrap();
        let mut writer = DirectWriter::new(file.reopen().unwrap(), &Pool::new()).unwrap();
        assert_eq!(writer.buffer.as_ptr().addr() % 4096, 0);
        for _ in 0..2 {
            assert_eq!(writer.write(&vec![7; 3 << 20]).unwrap(), 2 << 20);
        }
        assert_eq!(file.as_file().metadata().unwrap().len(), 2 << 20);
    }

    #[test]
    fn a_network_file_system_gets_larger_requests() {
        let (ext4, nfs) = (0xef53, 0x6969);
        assert_eq!([ext4, nfs].map(request_bytes_on), [2 << 20, 8 << 20]);
    }

    #[test]
    fn every_byte_arrives_whatever_the_length_and_the_file_system() {
        for folder in [std::env::temp_dir(), "/dev/shm".into()] {
            for len in [0, 1, LOCAL_BUFFER_BYTES, 2 * LOCAL_BUFFER_BYTES + 77] {
                let bytes: Vec<_> = (0..251).cycle().take(len).collect();
                let file = tempfile::NamedTempFile::new_in(&folder).unwrap();
                let mut writer = DirectWriter::new(file.reopen().unwrap(), &Pool::new()).unwrap();
                let mut rest = bytes.as_slice();
                while !rest.is_empty() {
                    rest = &rest[writer.write(&rest[..rest.len().min(300_001)]).unwrap()..];
                }
                writer.sync().unwrap();
                assert!(std::fs::read(&file).unwrap() == bytes, "{len} bytes in {folder:?}");

                let opened = DiskFile::new(file.reopen().unwrap(), true).unwrap();
                let mut reader = FileReader::new(Arc::new(opened));
                let mut read = Vec::new();
                reader.read_to_end(&mut read).unwrap();
                assert!(read == bytes, "{len} bytes from {folder:?}");
            }
        }
    }
}
