//! A stream of bytes in checksummed blocks. The reader gives out no byte that it has not checked.
//!
//! A block is its length (u64), its bytes, and the CRC-32 of all lengths and bytes so far, so
//! blocks cannot be swapped or lost unnoticed. An empty block ends the stream.

use std::io::{self, ErrorKind, Read, Write};

use crc32fast::Hasher;

/// The most bytes in a block.
pub const BLOCK_LEN: usize = 256 << 10;
/// Short writes are collected into one block, up to this many bytes.
const PENDING_LEN: usize = 64 << 10;
const LEN_BYTES: usize = size_of::<u64>();

/// The error for a file whose bytes are not those that were written. `how` says what is wrong.
pub fn damaged(how: impl Into<String>) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, how.into())
}

/// Writes a stream of bytes to `sink` as checksummed blocks.
pub struct BlockWriter<W> {
    sink: W,
    /// Short writes wait here, to share a block.
    pending: Vec<u8>,
    /// The running checksum of all lengths and bytes so far.
    crc: Hasher,
    /// How many bytes have gone to the sink, lengths and checksums included.
    written: u64,
}

impl<W: Write> BlockWriter<W> {
    pub fn new(sink: W) -> Self {
        Self { sink, pending: Vec::new(), crc: Hasher::new(), written: 0 }
    }

    pub fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        if self.pending.len() + bytes.len() <= PENDING_LEN {
            self.pending.extend_from_slice(bytes);
            return Ok(());
        }
        self.write_pending()?;
        bytes.chunks(BLOCK_LEN).try_for_each(|block| self.write_block(block))
    }

    pub fn write_u64(&mut self, number: u64) -> io::Result<()> {
        self.write(&number.to_le_bytes())
    }

    /// Ends the stream. Returns the sink, the number of bytes written to it, and the last CRC.
    pub fn finish(mut self) -> io::Result<(W, u64, u32)> {
        self.write_pending()?;
        self.write_block(&[])?;
        Ok((self.sink, self.written, self.crc.finalize()))
    }

    fn write_pending(&mut self) -> io::Result<()> {
        let pending = std::mem::take(&mut self.pending);
        if pending.is_empty() { Ok(()) } else { self.write_block(&pending) }
    }

    fn write_block(&mut self, block: &[u8]) -> io::Result<()> {
        for part in [&(block.len() as u64).to_le_bytes(), block] {
            self.crc.update(part);
            self.sink.write_all(part)?;
        }
        self.written += (LEN_BYTES + block.len() + size_of::<u32>()) as u64;
        self.sink.write_all(&self.crc.clone().finalize().to_le_bytes())
    }
}

/// Reads what a [`BlockWriter`] wrote, and checks each block before it gives out any of its bytes.
pub struct BlockReader<R> {
    source: R,
    /// The bytes of the current block.
    block: Vec<u8>,
    /// How many bytes of `block` have been given out.
    position: usize,
    crc: Hasher,
    /// The start of the current block.
    block_start: Bookmark,
    /// The offset in the source at which the next block starts.
    source_offset: u64,
}

/// A position in a stream of blocks, with the checksum state that is needed to read on from there.
#[derive(Clone, Copy, Default)]
pub struct Bookmark {
    block_offset: u64,
    crc_before: u32,
    position: usize,
}

impl<R: Read> BlockReader<R> {
    pub fn new(source: R) -> Self {
        Self {
            source,
            block: Vec::new(),
            position: 0,
            crc: Hasher::new(),
            block_start: Bookmark::default(),
            source_offset: 0,
        }
    }

    /// Reads on from a bookmark. `open` gives the stream from an offset.
    pub fn resume(bookmark: Bookmark, open: impl FnOnce(u64) -> R) -> io::Result<Self> {
        let mut reader = Self::new(open(bookmark.block_offset));
        reader.crc = Hasher::new_with_initial(bookmark.crc_before);
        reader.source_offset = bookmark.block_offset;
        reader.skip(bookmark.position)?;
        Ok(reader)
    }

    pub fn source_mut(&mut self) -> &mut R {
        &mut self.source
    }

    /// The position of the next byte.
    pub fn bookmark(&self) -> Bookmark {
        if self.position < self.block.len() {
            return Bookmark { position: self.position, ..self.block_start };
        }
        Bookmark {
            block_offset: self.source_offset,
            crc_before: self.crc.clone().finalize(),
            position: 0,
        }
    }

    /// Checks the next `len` bytes, and passes over them.
    pub fn skip(&mut self, mut len: usize) -> io::Result<()> {
        while len > self.block.len() - self.position {
            len -= self.block.len() - self.position;
            self.next_block()?;
            if self.block.is_empty() {
                return Err(ErrorKind::UnexpectedEof.into());
            }
        }
        self.position += len;
        Ok(())
    }

    pub fn read_u64(&mut self) -> io::Result<u64> {
        let mut bytes = [0; 8];
        self.read_exact(&mut bytes)?;
        Ok(u64::from_le_bytes(bytes))
    }

    /// Checks that the stream and the file both end here, and gives the last CRC.
    pub fn finish(mut self) -> io::Result<u32> {
        if self.read(&mut [0])? > 0 || self.source.read(&mut [0])? > 0 {
            return Err(damaged("it goes on past its end"));
        }
        Ok(self.crc.finalize())
    }

    /// Reads the next block into `block`, and checks it.
    fn next_block(&mut self) -> io::Result<()> {
        self.next_block_into(&mut []).map(drop)
    }

    /// Reads the next block, and checks its length and its CRC. A block that fits into `target`
    /// goes straight there, which saves a copy, and its length is returned. Any other block goes
    /// into `block`.
    fn next_block_into(&mut self, target: &mut [u8]) -> io::Result<Option<usize>> {
        let (mut len_bytes, mut crc) = ([0; LEN_BYTES], [0; 4]);
        self.source.read_exact(&mut len_bytes)?;
        if u64::from_le_bytes(len_bytes) > BLOCK_LEN as u64 {
            return Err(damaged("a block has an impossible length"));
        }
        let len = u64::from_le_bytes(len_bytes) as usize;
        let fits = len <= target.len();
        self.block.resize(if fits { 0 } else { len }, 0);
        // Nothing in `block` may be given out unless the check passes.
        self.position = self.block.len();
        let bytes = if fits { &mut target[..len] } else { &mut self.block[..] };
        self.source.read_exact(bytes)?;
        self.source.read_exact(&mut crc)?;
        let crc_before = self.crc.clone().finalize();
        self.block_start = Bookmark { block_offset: self.source_offset, crc_before, position: 0 };
        self.source_offset += (LEN_BYTES + len + crc.len()) as u64;
        self.crc.update(&len_bytes);
        self.crc.update(bytes);
        if self.crc.clone().finalize() != u32::from_le_bytes(crc) {
            return Err(damaged("a block failed its CRC"));
        }
        self.position = 0;
        Ok(fits.then_some(len))
    }
}

impl<R: Read> Read for BlockReader<R> {
    /// After an error, `target` may hold bytes that failed their check.
    fn read(&mut self, target: &mut [u8]) -> io::Result<usize> {
        if self.position == self.block.len()
            && let Some(len) = self.next_block_into(target)?
        {
            return Ok(len);
        }
        let len = (&self.block[self.position..]).read(target)?;
        self.position += len;
        Ok(len)
    }
}
