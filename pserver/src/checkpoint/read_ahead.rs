//! Reads a large file on other threads, so that the disk never waits for the file's reader.

use std::io::{self, Read};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver};
use std::thread::{self, JoinHandle};

use outrigger_disk::StoredFile;
use outrigger_transport::{Buf, Pool};

use super::file_reader::{FileReader, PAGE_BYTES};

/// The number of threads, each of which has one request under way or waiting to be taken.
const THREADS: usize = 4;
/// A file up to this size is read in less time than threads would save.
const SMALL_FILE_BYTES: u64 = 4 << 20;

/// A reader whose threads take turns at a file's requests.
struct ReadAhead {
    /// The bytes that each thread has read. Request `n` comes from thread `n % THREADS`.
    results: Vec<Receiver<io::Result<Buf>>>,
    threads: Vec<JoinHandle<()>>,
    /// The number of requests that have been taken from `results`.
    taken_requests: usize,
    /// The bytes of the last request that was taken.
    buffer: Buf,
    /// How many bytes of `buffer` have been given out.
    position: usize,
}

/// Returns a reader for a caller that will read all of `file`. Its buffers come from `pool`.
pub fn whole_file(file: Arc<dyn StoredFile>, pool: &Pool) -> io::Result<Box<dyn Read>> {
    if file.size() <= SMALL_FILE_BYTES {
        return Ok(Box::new(FileReader::new(file)));
    }
    Ok(Box::new(ReadAhead::start(&file, pool)?))
}

impl ReadAhead {
    fn start(file: &Arc<dyn StoredFile>, pool: &Pool) -> io::Result<Self> {
        let mut reader = Self {
            results: Vec::new(),
            threads: Vec::new(),
            taken_requests: 0,
            buffer: Buf::default(),
            position: 0,
        };
        for number in 0..THREADS {
            let (sender, results) = mpsc::sync_channel(0);
            let (file, pool) = (file.clone(), pool.clone());
            let work = move || {
                let offsets = (0..file.size()).step_by(file.request_bytes());
                // Sending fails once the reader has been dropped.
                let _ = offsets
                    .skip(number)
                    .step_by(THREADS)
                    .try_for_each(|offset| sender.send(read_request(&*file, offset, &pool)));
            };
            reader.results.push(results);
            reader.threads.push(thread::Builder::new().name("read ahead".into()).spawn(work)?);
        }
        Ok(reader)
    }
}

/// Reads the whole request that begins at `offset`.
fn read_request(file: &dyn StoredFile, offset: u64, pool: &Pool) -> io::Result<Buf> {
    // The pool maps a buffer of this size from the kernel, so the buffer starts on a page boundary.
    let mut buffer = pool.take(file.request_bytes()).map_err(io::Error::other)?;
    let len = (file.size() - offset).min(buffer.len() as u64) as usize;
    let aligned_len = len.next_multiple_of(PAGE_BYTES).min(buffer.len());
    let mut filled = 0;
    while filled < len {
        match file.read_at(&mut buffer[filled..aligned_len], offset + filled as u64)? {
            0 => return Err(io::ErrorKind::UnexpectedEof.into()),
            count => filled += count,
        }
    }
    Ok(buffer.freeze().slice(0..len))
}

impl Read for ReadAhead {
    fn read(&mut self, target: &mut [u8]) -> io::Result<usize> {
        if self.position == self.buffer.len() {
            // A thread hangs up when the file has no more requests for it.
            let Ok(result) = self.results[self.taken_requests % THREADS].recv() else {
                return Ok(0);
            };
            self.taken_requests += 1;
            (self.buffer, self.position) = (result?, 0);
        }
        let len = (&self.buffer[self.position..]).read(target)?;
        self.position += len;
        Ok(len)
    }
}

impl Drop for ReadAhead {
    fn drop(&mut self) {
        self.results.clear();
        for thread in self.threads.drain(..) {
            // Without this, a thread's panic would pass for a file that is cut short.
            if let Err(payload) = thread.join()
                && !thread::panicking()
            {
                std::panic::resume_unwind(payload);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A file that gives at most 3,000 bytes to a read, and fails every read from `bad_offset` on.
    struct UnevenFile {
        bytes: Vec<u8>,
        size: u64,
        bad_offset: u64,
    }

    impl StoredFile for UnevenFile {
        fn size(&self) -> u64 {
            self.size
        }

        fn read_at(&self, target: &mut [u8], offset: u64) -> io::Result<usize> {
            if offset >= self.bad_offset {
                return Err(io::ErrorKind::TimedOut.into());
            }
            self.bytes.get(offset as usize..).unwrap_or_default().take(3000).read(target)
        }

        fn request_bytes(&self) -> usize {
            8192
        }
    }

    fn pattern(len: usize) -> Vec<u8> {
        (0..251).cycle().take(len).collect()
    }

    fn reader(len: usize, size: u64, bad_offset: u64) -> ReadAhead {
        let file: Arc<dyn StoredFile> =
            Arc::new(UnevenFile { bytes: pattern(len), size, bad_offset });
        ReadAhead::start(&file, &Pool::new()).unwrap()
    }

    #[test]
    fn every_byte_comes_in_order_although_reads_are_short() {
        for len in [0, 1, 8192, 4 * 8192, 100_001] {
            let mut read = Vec::new();
            reader(len, len as u64, u64::MAX).read_to_end(&mut read).unwrap();
            assert!(read == pattern(len), "{len} bytes");
        }
    }

    #[test]
    fn an_error_comes_after_the_requests_before_it_and_the_threads_end() {
        let failing = (reader(100_000, 100_000, 20_000), io::ErrorKind::TimedOut);
        let shrunk = (reader(20_000, 100_000, u64::MAX), io::ErrorKind::UnexpectedEof);
        for (mut reader, kind) in [failing, shrunk] {
            let mut read = Vec::new();
            assert_eq!(reader.read_to_end(&mut read).unwrap_err().kind(), kind);
            assert!(read == pattern(16_384));
        }
    }
}
