//! Decompresses a column's pages within a budget, and checks what they claim.
//!
//! The Parquet crate would inflate a page to any size, and allocate for any number of values.

use std::fs::File;
use std::io::{self, Read};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use flate2::bufread::MultiGzDecoder;
use lz4_flex::block::DecompressError;
use parquet::basic::{Compression, Encoding};
use parquet::column::page::{Page, PageMetadata, PageReader};
use parquet::errors::Result;
use parquet::file::metadata::ColumnChunkMetaData;
use parquet::file::serialized_reader::SerializedPageReader;

use super::malformed;

/// For the dictionary and the largest page of every column together.
const BUDGET_BYTES: usize = 1 << 30;
/// A list is decoded whole, and may be as long as the pages that it lies in.
const MAX_LIST_VALUES: usize = 1 << 25;
/// What a decoded string takes besides its bytes.
const VALUE_BYTES: usize = 32;

/// The bytes that the columns of a row group have taken.
#[derive(Clone, Default)]
pub(super) struct Budget(Arc<AtomicUsize>);

pub(super) struct Pages {
    stored: SerializedPageReader<File>,
    compression: Compression,
    /// Whether a page begins with repetition levels, and with definition levels.
    levels: [bool; 2],
    budget: Budget,
    largest_page: usize,
    /// The values of the pages begun for the row that is being read. Its reader resets it.
    pub row_values: Arc<AtomicUsize>,
}

impl Pages {
    pub fn open(file: &Arc<File>, chunk: &ColumnChunkMetaData, budget: &Budget) -> Result<Self> {
        let as_stored = chunk.clone().into_builder().set_compression(Compression::UNCOMPRESSED);
        let column = chunk.column_descr();
        Ok(Self {
            stored: SerializedPageReader::new(file.clone(), &as_stored.build()?, 0, None)?,
            compression: chunk.compression(),
            levels: [column.max_rep_level() > 0, column.max_def_level() > 0],
            budget: budget.clone(),
            largest_page: 0,
            row_values: Arc::default(),
        })
    }

    fn decompress(&self, page: &mut Page) -> Result<()> {
        let room =
            self.largest_page + BUDGET_BYTES.saturating_sub(self.budget.0.load(Ordering::Relaxed));
        let (buffer, plain) = match page {
            _ if self.compression == Compression::UNCOMPRESSED => return Ok(()),
            Page::DataPageV2 { is_compressed: false, .. } => return Ok(()),
            Page::DataPageV2 { buf, def_levels_byte_len, rep_levels_byte_len, .. } => {
                (buf, *def_levels_byte_len as usize + *rep_levels_byte_len as usize)
            }
            Page::DataPage { buf, .. } | Page::DictionaryPage { buf, .. } => (buf, 0),
        };
        let (levels, packed) =
            buffer.split_at_checked(plain).ok_or_else(|| malformed("a page is cut short"))?;
        let mut whole = levels.to_vec();
        if !packed.is_empty() {
            inflate(self.compression, packed, room, &mut whole)
                .map_err(|cause| malformed(cause.to_string()))?;
        }
        *buffer = whole.into();
        Ok(())
    }

    fn admit(&mut self, page: &Page) -> Result<()> {
        let values = page.num_values() as usize;
        let lengths = self.delta_lengths(page);
        if lengths.is_some_and(|lengths| lengths > values as u64) {
            return Err(malformed("a page's counts of values disagree"));
        }
        let in_row = self.row_values.fetch_add(values, Ordering::Relaxed) + values;
        if self.levels[0] && in_row > MAX_LIST_VALUES {
            return Err(malformed(too_large().to_string()));
        }
        let added = if page.is_dictionary_page() {
            page.buffer().len() + values * VALUE_BYTES
        } else {
            let bytes = page.buffer().len() + lengths.map_or(0, |_| values * size_of::<[u32; 2]>());
            let added = bytes.saturating_sub(self.largest_page);
            self.largest_page += added;
            added
        };
        if self.budget.0.fetch_add(added, Ordering::Relaxed) + added > BUDGET_BYTES {
            return Err(malformed(too_large().to_string()));
        }
        Ok(())
    }

    /// How many lengths a page of delta-encoded strings says that it begins with.
    fn delta_lengths(&self, page: &Page) -> Option<u64> {
        if !matches!(
            page.encoding(),
            Encoding::DELTA_LENGTH_BYTE_ARRAY | Encoding::DELTA_BYTE_ARRAY
        ) {
            return None;
        }
        let mut values = &page.buffer()[..];
        if let Page::DataPageV2 { def_levels_byte_len, rep_levels_byte_len, .. } = *page {
            values = values.get(def_levels_byte_len as usize + rep_levels_byte_len as usize..)?;
        } else {
            for _ in self.levels.iter().filter(|&&is_there| is_there) {
                let (length, rest) = values.split_first_chunk()?;
                values = rest.get(u32::from_le_bytes(*length) as usize..)?;
            }
        }
        // The third number of the header, in groups of seven bits from the lowest.
        let groups = values.split_inclusive(|&byte| byte < 0x80).nth(2)?.iter();
        Some(groups.rfold(0, |count: u64, byte| count.saturating_mul(128) | u64::from(byte & 0x7f)))
    }
}

/// Appends at most `room` bytes.
fn inflate(
    compression: Compression,
    packed: &[u8],
    room: usize,
    out: &mut Vec<u8>,
) -> io::Result<()> {
    let start = out.len();
    let mut read_all = |decoder: &mut dyn Read| {
        let length = decoder.take(room as u64 + 1).read_to_end(out)?;
        if length > room { Err(too_large()) } else { Ok(()) }
    };
    match compression {
        Compression::GZIP(_) => read_all(&mut MultiGzDecoder::new(packed)),
        Compression::ZSTD(_) => read_all(&mut zstd::Decoder::with_buffer(packed)?),
        Compression::SNAPPY => {
            let length = snap::raw::decompress_len(packed)?;
            // Snappy's best is 64 bytes from 3.
            if length > room.min(packed.len() * 22) {
                return Err(too_large());
            }
            out.resize(start + length, 0);
            Ok(snap::raw::Decoder::new().decompress(packed, &mut out[start..]).map(drop)?)
        }
        // A block does not say how long it is.
        Compression::LZ4_RAW => loop {
            let length = (4 * packed.len().max(out.len() - start)).min(room);
            out.resize(start + length, 0);
            match lz4_flex::decompress_into(packed, &mut out[start..]) {
                Ok(length) => {
                    out.truncate(start + length);
                    return Ok(());
                }
                Err(DecompressError::OutputTooSmall { .. }) if length < room => {}
                Err(DecompressError::OutputTooSmall { .. }) => return Err(too_large()),
                Err(cause) => return Err(io::Error::other(cause.to_string())),
            }
        },
        _ => Err(io::Error::other(
            "it must be compressed with Snappy, zstd, gzip, raw LZ4 or not at all",
        )),
    }
}

fn too_large() -> io::Error {
    io::Error::other("its pages are too large for the limits of 1 GiB and 33,554,432 values")
}

impl PageReader for Pages {
    fn get_next_page(&mut self) -> Result<Option<Page>> {
        while let Some(mut page) = self.stored.get_next_page()? {
            // Arrow writes empty pages at times, and the column reader takes one for the end.
            if page.is_dictionary_page() || page.num_values() > 0 {
                self.decompress(&mut page)?;
                self.admit(&page)?;
                return Ok(Some(page));
            }
        }
        Ok(None)
    }

    fn peek_next_page(&mut self) -> Result<Option<PageMetadata>> {
        self.stored.peek_next_page()
    }

    fn skip_next_page(&mut self) -> Result<()> {
        self.stored.skip_next_page()
    }

    fn at_record_boundary(&mut self) -> Result<bool> {
        self.stored.at_record_boundary()
    }
}

impl Iterator for Pages {
    type Item = Result<Page>;

    fn next(&mut self) -> Option<Self::Item> {
        self.get_next_page().transpose()
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn a_page_is_inflated_only_as_far_as_there_is_room() {
        let page = vec![7; 100_000];
        let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::best());
        gzip.write_all(&page).unwrap();
        for (compression, packed) in [
            (Compression::GZIP(Default::default()), gzip.finish().unwrap()),
            (Compression::ZSTD(Default::default()), zstd::encode_all(&page[..], 1).unwrap()),
            (Compression::SNAPPY, snap::raw::Encoder::new().compress_vec(&page).unwrap()),
            (Compression::LZ4_RAW, lz4_flex::compress(&page)),
        ] {
            let mut out = vec![1];
            inflate(compression, &packed, 100_000, &mut out).unwrap();
            assert!(out[0] == 1 && out[1..] == page, "{compression}");

            let mut out = Vec::new();
            let refusal = inflate(compression, &packed, 1_000, &mut out).unwrap_err();
            assert!(
                refusal.to_string().contains("too large") && out.len() <= 1_001,
                "{compression}"
            );
        }
    }
}
