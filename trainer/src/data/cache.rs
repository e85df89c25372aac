//! The cache: a file of packed records in small blocks, any of which can be read alone.
//!
//! ```text
//! file     block…  offsets  counts  footer  footer's length
//! block    (length  record)…  CRC-32 of the block's number and records
//! offsets  where each block starts, and where the last one ends
//! counts   a count-min sketch, if a column is counted; the footer has its CRC-32
//! ```
//!
//! Lengths and offsets are little-endian u64. The offsets stay on disk, also while the file is
//! written, so memory does not grow with the data.

use std::fs::File;
use std::io::{self, BufWriter, Seek, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use outrigger_pserver::{BufMut, Pool};
use rustix::fs::{FallocateFlags, fallocate};
use serde::{Deserialize, Serialize};
use tempfile::NamedTempFile;

use super::encoding::Encoding;
use super::record::{Record, RecordLayout};
use super::sketch::CountMinSketch;
use crate::error::{Error, Location, Result};
use crate::folder::{self, Folder};
use crate::json;

/// Blocks are small, so that a shuffle window draws on thousands of places in the data.
///
/// Blocks and windows are measured in nominal bytes, which count each number as 32 bits although it
/// is stored in 64. Their sizes decide the order of the samples, and a stored job holds a position
/// in that order, so they must not change.
const BLOCK_BYTES: usize = 16 << 10;
/// Blocks are written this many bytes at a time, which stay in the CPU's cache.
const WRITE_BYTES: usize = 512 << 10;
const WORD_BYTES: u64 = size_of::<u64>() as u64;

/// The numbers of records and keys in a data set, for all ranks together.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct DataSize {
    pub records: u64,
    pub keys: u64,
    /// The bad lines that were skipped.
    pub skipped: u64,
}

/// Describes the data that a cache was built from, to decide whether the cache can be reused.
#[derive(Serialize, Deserialize)]
pub(super) struct CacheInfo {
    /// A digest of everything that decides the cache's content.
    pub fingerprint: String,
    /// A digest of the saved model that took part in inferring the encoding. `None` if the encoding
    /// was given.
    pub inferred_from: Option<String>,
    pub size: DataSize,
    pub mean_weight: f64,
    pub encoding: Encoding,
}

/// The JSON at the end of a cache file.
#[derive(Serialize, Deserialize)]
struct CacheFooter {
    #[serde(rename = "origin")]
    info: CacheInfo,
    blocks: u64,
    /// The total size of the blocks, which is also where the table of offsets starts.
    block_bytes: u64,
    /// The total size of the blocks if each number took 32 bits. See [`BLOCK_BYTES`].
    nominal_bytes: u64,
    counts_crc32: Option<u32>,
}

/// Writes a cache under a temporary name, and renames the file once it is complete.
pub(super) struct CacheWriter {
    path: PathBuf,
    file: NamedTempFile,
    /// The offset at which each finished block ends, kept in a second temporary file.
    block_ends: BufWriter<NamedTempFile>,
    pub counts: Option<CountMinSketch>,
    /// The finished blocks that have not been written, and then the block that is being filled.
    unwritten: Vec<u8>,
    /// Where in `unwritten` the last block starts.
    block_start: usize,
    blocks: u64,
    block_bytes: u64,
    /// The bytes of the current block that do not count as nominal bytes.
    non_nominal_bytes_in_block: usize,
    /// The same total for all earlier blocks.
    non_nominal_bytes_before: u64,
}

impl CacheWriter {
    pub fn create(folder: &Folder, path: &Path) -> Result<Self> {
        Ok(Self {
            path: path.to_owned(),
            file: folder.draft()?,
            block_ends: BufWriter::new(folder.draft()?),
            counts: None,
            unwritten: Vec::new(),
            block_start: 0,
            blocks: 0,
            block_bytes: 0,
            non_nominal_bytes_in_block: 0,
            non_nominal_bytes_before: 0,
        })
    }

    pub fn append(&mut self, record: &Record, record_layout: &RecordLayout) -> Result<()> {
        let length_at = self.unwritten.len();
        self.unwritten.extend_from_slice(&0u64.to_le_bytes());
        let start = self.unwritten.len();
        record_layout.pack(record, &mut self.unwritten);
        let length = (self.unwritten.len() - start) as u64;
        self.unwritten[length_at..start].copy_from_slice(&length.to_le_bytes());
        self.non_nominal_bytes_in_block += record_layout.bytes_beyond_nominal();
        if self.block().len() - self.non_nominal_bytes_in_block >= BLOCK_BYTES {
            self.end_block().map_err(Error::storage(&self.path))?;
        }
        Ok(())
    }

    pub fn finish(self, info: CacheInfo) -> Result<Cache> {
        let path = self.path.clone();
        self.publish(info).map_err(Error::storage(&path))
    }

    /// The block that is being filled.
    fn block(&self) -> &[u8] {
        &self.unwritten[self.block_start..]
    }

    /// Ends the current block with its checksum, and starts an empty block.
    fn end_block(&mut self) -> io::Result<()> {
        let checksum = checksum(self.blocks, self.block());
        self.unwritten.extend_from_slice(&checksum);
        self.blocks += 1;
        self.block_bytes += self.block().len() as u64;
        self.non_nominal_bytes_before +=
            std::mem::take(&mut self.non_nominal_bytes_in_block) as u64;
        if self.unwritten.len() >= WRITE_BYTES {
            // ext4 takes half the time to write to space that has been allocated in one piece. If
            // the file system cannot do that, or is full, the write decides.
            let bytes = self.unwritten.len() as u64;
            let _ = fallocate(&self.file, FallocateFlags::empty(), self.block_bytes - bytes, bytes);
            self.file.write_all(&self.unwritten)?;
            self.unwritten.clear();
        }
        self.block_start = self.unwritten.len();
        self.block_ends.write_all(&self.block_bytes.to_le_bytes())
    }

    /// Appends the offsets, the counts and the footer, and gives the file its final name.
    fn publish(mut self, info: CacheInfo) -> io::Result<Cache> {
        if !self.block().is_empty() {
            self.end_block()?;
        }
        self.file.write_all(&self.unwritten)?;
        let mut block_ends = self.block_ends.into_inner()?;
        block_ends.rewind()?;
        self.file.write_all(&0u64.to_le_bytes())?;
        io::copy(&mut block_ends, &mut self.file)?;

        let counts = self.counts.as_ref().map(CountMinSketch::bytes);
        self.file.write_all(counts.unwrap_or_default())?;

        let counts_crc32 = counts.map(crc32fast::hash);
        let footer = CacheFooter {
            info,
            blocks: self.blocks,
            block_bytes: self.block_bytes,
            nominal_bytes: self.block_bytes - self.non_nominal_bytes_before,
            counts_crc32,
        };
        let sealed = json::seal(&footer);
        self.file.write_all(&sealed)?;
        self.file.write_all(&(sealed.len() as u64).to_le_bytes())?;

        // The file is not synced, so a short job never sends it to the disk. A cache that a power
        // loss damages fails a checksum, and is built again.
        let file = self.file.persist(&self.path)?;
        file.unlock()?;
        Ok(Cache {
            path: self.path,
            file: Mutex::new(file),
            footer,
            counts: self.counts,
            rebuild: None,
        })
    }
}

fn checksum(block: u64, records: &[u8]) -> [u8; 4] {
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(&block.to_le_bytes());
    hasher.update(records);
    hasher.finalize().to_le_bytes()
}

/// An open cache file, from which a sampler reads blocks in any order.
pub(super) struct Cache {
    path: PathBuf,
    /// A rebuilt file takes the place of a damaged one.
    file: Mutex<File>,
    footer: CacheFooter,
    counts: Option<CountMinSketch>,
    /// Without this, a damaged block is an error.
    pub rebuild: Option<Rebuild>,
}

/// Builds a cache again from the data files.
pub(super) type Rebuild = Box<dyn Fn() -> Result<Cache> + Send + Sync>;

/// Blocks that have been read into memory, with the byte range of each of their records.
#[derive(Default)]
pub(super) struct Blocks {
    /// A pool's buffer lies in huge pages, which makes records in random order quicker to reach.
    pub bytes: BufMut,
    /// How much of `bytes` holds blocks.
    len: usize,
    pub records: Vec<Range<usize>>,
}

impl Blocks {
    pub fn clear(&mut self) {
        self.len = 0;
        self.records.clear();
    }

    /// Makes room for `total` bytes of blocks. Windows differ a little in size, so a new buffer has
    /// an eighth to spare.
    pub fn reserve(&mut self, total: usize) -> Result<()> {
        if total > self.bytes.len() {
            let taken = Pool::new().take(total.saturating_add(total / 8));
            let mut larger = taken.map_err(outrigger_pserver::Error::from)?;
            larger[..self.len].copy_from_slice(&self.bytes[..self.len]);
            self.bytes = larger;
        }
        Ok(())
    }
}

impl Cache {
    /// Opens the cache at `path`. Returns `None` unless it is complete and has this fingerprint.
    pub fn open(path: &Path, fingerprint: &str) -> Option<Self> {
        let file = File::open(path).ok()?;
        let Some((footer, counts)) = read_summary(&file) else {
            tracing::warn!("{} is damaged; building it again", Location::file(path));
            return None;
        };
        let cache =
            Self { path: path.to_owned(), file: Mutex::new(file), footer, counts, rebuild: None };
        (cache.info().fingerprint == fingerprint).then_some(cache)
    }

    pub fn counts(&self) -> Option<&CountMinSketch> {
        self.counts.as_ref()
    }

    pub fn info(&self) -> &CacheInfo {
        &self.footer.info
    }

    pub fn blocks(&self) -> u64 {
        self.footer.blocks
    }

    pub fn nominal_bytes(&self) -> u64 {
        self.footer.nominal_bytes
    }

    pub fn block_bytes(&self) -> u64 {
        self.footer.block_bytes
    }

    /// Appends a block to `into`. If the block is damaged, the whole cache is built again first.
    pub fn read(&self, block: u64, into: &mut Blocks) -> Result<()> {
        let mut file = self.file.lock().unwrap_or_else(PoisonError::into_inner);
        let (len, records) = (into.len, into.records.len());
        match (self.read_from(&file, block, into), &self.rebuild) {
            (Err(damage @ Error::DamagedCache { .. }), Some(rebuild)) => {
                *file = self.rebuilt_file(rebuild).ok_or(damage)?;
                into.len = len;
                into.records.truncate(records);
                self.read_from(&file, block, into)
            }
            (outcome, _) => outcome,
        }
    }

    /// Builds the cache again, and returns its file if that has the same blocks as this one had.
    fn rebuilt_file(&self, rebuild: &Rebuild) -> Option<File> {
        tracing::warn!("{} is damaged; building it again", Location::file(&self.path));
        let rebuilt = rebuild().inspect_err(|error| tracing::warn!("{error}")).ok()?;
        let shape = |cache: &Self| (cache.blocks(), cache.block_bytes());
        (shape(&rebuilt) == shape(self))
            .then(|| rebuilt.file.into_inner().unwrap_or_else(PoisonError::into_inner))
    }

    /// Appends a block of `file` to `into`, and verifies the block's checksum.
    fn read_from(&self, file: &File, block: u64, into: &mut Blocks) -> Result<()> {
        let read_error = |cause: io::Error| match cause.kind() {
            io::ErrorKind::UnexpectedEof => self.discard(),
            _ => Error::storage(&self.path)(cause),
        };
        let [start, end] =
            read_words(file, self.block_bytes() + block * WORD_BYTES).map_err(read_error)?;
        if start > end || end > self.block_bytes() {
            return Err(self.discard());
        }
        let (offset, len) = (into.len, into.len + (end - start) as usize);
        into.reserve(len)?;
        into.len = len;
        file.read_exact_at(&mut into.bytes[offset..len], start).map_err(read_error)?;
        find_records(block, offset, into).ok_or_else(|| self.discard())
    }

    /// Removes a damaged cache, so that the next start rebuilds it.
    pub fn discard(&self) -> Error {
        self.remove();
        Error::DamagedCache { path: self.path.clone() }
    }

    pub fn remove(&self) {
        folder::remove(&self.path);
    }
}

/// Verifies the block that starts at byte `offset`, and lists its records. Returns `None` if the
/// block is damaged.
fn find_records(block: u64, mut offset: usize, blocks: &mut Blocks) -> Option<()> {
    let (mut records, stored) = blocks.bytes[offset..blocks.len].split_last_chunk()?;
    if checksum(block, records) != *stored {
        return None;
    }
    while let Some((length, rest)) = records.split_first_chunk() {
        let length = usize::try_from(u64::from_le_bytes(*length)).ok()?;
        records = rest.get(length..)?;
        offset += WORD_BYTES as usize + length;
        blocks.records.push(offset - length..offset);
    }
    Some(())
}

/// Reads the footer and the counts. Returns `None` if either is damaged.
fn read_summary(file: &File) -> Option<(CacheFooter, Option<CountMinSketch>)> {
    let footer_end = file.metadata().ok()?.len().checked_sub(WORD_BYTES)?;
    let [length] = read_words(file, footer_end).ok()?;
    let footer_start = footer_end.checked_sub(length)?;
    let mut sealed = vec![0; usize::try_from(length).ok()?];
    file.read_exact_at(&mut sealed, footer_start).ok()?;
    let footer: CacheFooter = json::unseal(&sealed)?;
    let counts = match footer.counts_crc32 {
        Some(crc32) => Some(read_counts(file, footer_start, crc32)?),
        None => None,
    };
    Some((footer, counts))
}

fn read_counts(file: &File, end: u64, crc32: u32) -> Option<CountMinSketch> {
    let mut counts = CountMinSketch::new();
    let start = end.checked_sub(counts.bytes().len() as u64)?;
    file.read_exact_at(counts.bytes_mut(), start).ok()?;
    (crc32fast::hash(counts.bytes()) == crc32).then_some(counts)
}

fn read_words<const N: usize>(file: &File, offset: u64) -> io::Result<[u64; N]> {
    let mut words = [0u64; N];
    file.read_exact_at(bytemuck::cast_slice_mut(&mut words), offset)?;
    Ok(words.map(u64::from_le))
}
