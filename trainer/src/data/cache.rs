//! A file of packed records in small blocks, any of which can be read alone.
//!
//! ```text
//! file     block…  offsets  counts  summary  summary's length
//! block    (length  record)…  CRC-32 of the block's number and records
//! offsets  where each block starts, and where the last one ends
//! counts   a sketch, if a column is counted; the summary has its CRC-32
//! ```
//!
//! Lengths and offsets are little-endian u64. The offsets stay on disk, also while the file is
//! written, so memory does not grow with the data.

use std::fs::File;
use std::io::{self, BufWriter, Seek, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use tempfile::NamedTempFile;

use super::encoding::Encoding;
use super::record::{Packing, Record};
use super::sketch::Sketch;
use crate::error::{Error, Result};
use crate::folder::{self, Folder};
use crate::json;

/// Small, so that a shuffle window draws on thousands of places in the data.
///
/// Blocks and windows are measured in nominal bytes, which count a number as 32 bits. They decide
/// the order of the samples, in which a stored job has its position.
const BLOCK_BYTES: usize = 16 << 10;
const WORD: u64 = size_of::<u64>() as u64;

/// How much some files hold, for all ranks together.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct Size {
    pub records: u64,
    pub keys: u64,
    /// Bad lines.
    pub skipped: u64,
}

/// What a cache says of the data that it was made from.
#[derive(Serialize, Deserialize)]
pub(super) struct Origin {
    /// A digest of everything that decides the cache's content.
    pub fingerprint: String,
    /// A digest of what the encoding was inferred from, unless it was given.
    pub inferred_from: Option<String>,
    pub size: Size,
    pub mean_weight: f64,
    pub encoding: Encoding,
}

#[derive(Serialize, Deserialize)]
struct Summary {
    origin: Origin,
    blocks: u64,
    block_bytes: u64,
    nominal_bytes: u64,
    counts_crc32: Option<u32>,
}

pub(super) struct CacheWriter {
    path: PathBuf,
    file: BufWriter<NamedTempFile>,
    block_ends: BufWriter<NamedTempFile>,
    pub counts: Option<Sketch>,
    block: Vec<u8>,
    blocks: u64,
    block_bytes: u64,
    /// The bytes that are not nominal ones, in the current block and in those before it.
    extra_in_block: usize,
    extra_before: u64,
}

impl CacheWriter {
    pub fn create(folder: &Folder, path: &Path) -> Result<Self> {
        Ok(Self {
            path: path.to_owned(),
            file: BufWriter::with_capacity(1 << 20, folder.draft()?),
            block_ends: BufWriter::new(folder.draft()?),
            counts: None,
            block: Vec::new(),
            blocks: 0,
            block_bytes: 0,
            extra_in_block: 0,
            extra_before: 0,
        })
    }

    pub fn append(&mut self, record: &Record, packing: &Packing) -> Result<()> {
        let length_at = self.block.len();
        let start = length_at + WORD as usize;
        self.block.resize(start, 0);
        packing.pack(record, &mut self.block);
        let length = (self.block.len() - start) as u64;
        self.block[length_at..start].copy_from_slice(&length.to_le_bytes());
        self.extra_in_block += packing.bytes_for_precision();
        if self.block.len() - self.extra_in_block >= BLOCK_BYTES {
            self.end_block().map_err(Error::storage(&self.path))?;
        }
        Ok(())
    }

    pub fn finish(self, origin: Origin) -> Result<Cache> {
        let path = self.path.clone();
        self.publish(origin).map_err(Error::storage(&path))
    }

    fn end_block(&mut self) -> io::Result<()> {
        let checksum = checksum(self.blocks, &self.block);
        self.block.extend_from_slice(&checksum);
        self.file.write_all(&self.block)?;
        self.blocks += 1;
        self.block_bytes += self.block.len() as u64;
        self.extra_before += std::mem::take(&mut self.extra_in_block) as u64;
        self.block.clear();
        self.block_ends.write_all(&self.block_bytes.to_le_bytes())
    }

    fn publish(mut self, origin: Origin) -> io::Result<Cache> {
        if !self.block.is_empty() {
            self.end_block()?;
        }
        let mut block_ends = self.block_ends.into_inner()?;
        block_ends.rewind()?;
        self.file.write_all(&0u64.to_le_bytes())?;
        io::copy(&mut block_ends, &mut self.file)?;

        let counts = self.counts.as_ref().map(Sketch::bytes);
        self.file.write_all(counts.unwrap_or_default())?;

        let counts_crc32 = counts.map(crc32fast::hash);
        let summary = Summary {
            origin,
            blocks: self.blocks,
            block_bytes: self.block_bytes,
            nominal_bytes: self.block_bytes - self.extra_before,
            counts_crc32,
        };
        let sealed = json::seal(&summary);
        self.file.write_all(&sealed)?;
        self.file.write_all(&(sealed.len() as u64).to_le_bytes())?;

        let file = self.file.into_inner()?.persist(&self.path)?;
        file.unlock()?;
        // Training need not wait: what a power loss leaves of it meanwhile fails a checksum.
        let unsynced = file.try_clone()?;
        std::thread::Builder::new().name("sync".into()).spawn(move || unsynced.sync_data())?;
        Ok(Cache { path: self.path, file, summary, counts: self.counts })
    }
}

fn checksum(block: u64, records: &[u8]) -> [u8; 4] {
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(&block.to_le_bytes());
    hasher.update(records);
    hasher.finalize().to_le_bytes()
}

pub(super) struct Cache {
    path: PathBuf,
    file: File,
    summary: Summary,
    counts: Option<Sketch>,
}

/// Blocks in memory, and where each of their records lies.
#[derive(Default)]
pub(super) struct Blocks {
    pub bytes: Vec<u8>,
    pub records: Vec<Range<usize>>,
}

impl Blocks {
    pub fn clear(&mut self) {
        self.bytes.clear();
        self.records.clear();
    }
}

impl Cache {
    /// The cache at `path`, if there is a whole one with this fingerprint.
    pub fn open(path: &Path, fingerprint: &str) -> Option<Self> {
        let file = File::open(path).ok()?;
        let summary_end = file.metadata().ok()?.len().checked_sub(WORD)?;
        let [length] = read_words(&file, summary_end).ok()?;
        let summary_start = summary_end.checked_sub(length)?;
        let mut sealed = vec![0; usize::try_from(length).ok()?];
        file.read_exact_at(&mut sealed, summary_start).ok()?;
        let summary: Summary = json::unseal(&sealed)?;
        if summary.origin.fingerprint != fingerprint {
            return None;
        }
        let counts = match summary.counts_crc32 {
            Some(crc32) => Some(read_counts(&file, summary_start, crc32)?),
            None => None,
        };
        Some(Self { path: path.to_owned(), file, summary, counts })
    }

    pub fn counts(&self) -> Option<&Sketch> {
        self.counts.as_ref()
    }

    pub fn origin(&self) -> &Origin {
        &self.summary.origin
    }

    pub fn blocks(&self) -> u64 {
        self.summary.blocks
    }

    pub fn nominal_bytes(&self) -> u64 {
        self.summary.nominal_bytes
    }

    fn bytes(&self) -> u64 {
        self.summary.block_bytes
    }

    /// Adds a block to `into`, once its checksum holds.
    pub fn read(&self, block: u64, into: &mut Blocks) -> Result<()> {
        let failed = |cause: io::Error| match cause.kind() {
            io::ErrorKind::UnexpectedEof => self.discard(),
            _ => Error::storage(&self.path)(cause),
        };
        let [start, end] = read_words(&self.file, self.bytes() + block * WORD).map_err(failed)?;
        if start > end || end > self.bytes() {
            return Err(self.discard());
        }
        let at = into.bytes.len();
        into.bytes.resize(at + (end - start) as usize, 0);
        self.file.read_exact_at(&mut into.bytes[at..], start).map_err(failed)?;
        find_records(block, at, into).ok_or_else(|| self.discard())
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

/// Checks the block that starts at `at` and lists its records. `None` if it is damaged.
fn find_records(block: u64, mut at: usize, blocks: &mut Blocks) -> Option<()> {
    let (mut records, stored) = blocks.bytes[at..].split_last_chunk()?;
    if checksum(block, records) != *stored {
        return None;
    }
    while let Some((length, rest)) = records.split_first_chunk() {
        let length = usize::try_from(u64::from_le_bytes(*length)).ok()?;
        records = rest.get(length..)?;
        at += WORD as usize + length;
        blocks.records.push(at - length..at);
    }
    Some(())
}

fn read_counts(file: &File, end: u64, crc32: u32) -> Option<Sketch> {
    let mut counts = Sketch::new();
    let start = end.checked_sub(counts.bytes().len() as u64)?;
    file.read_exact_at(counts.bytes_mut(), start).ok()?;
    (crc32fast::hash(counts.bytes()) == crc32).then_some(counts)
}

fn read_words<const N: usize>(file: &File, offset: u64) -> io::Result<[u64; N]> {
    let mut words = [0u64; N];
    file.read_exact_at(bytemuck::cast_slice_mut(&mut words), offset)?;
    Ok(words.map(u64::from_le))
}
