//! Gives the Parquet crate's column reader the pages that hold a column's values, and no others.

use std::fs::File;
use std::sync::Arc;

use parquet::column::page::{Page, PageMetadata, PageReader};
use parquet::errors::Result;
use parquet::file::metadata::ColumnChunkMetaData;
use parquet::file::serialized_reader::SerializedPageReader;

/// Old versions of parquet-mr leave the header of the dictionary out of a column's size.
const MAX_DICTIONARY_HEADER_BYTES: i64 = 100;

/// Wraps the crate's page reader, to tolerate wrong column sizes and empty pages.
pub(super) struct TolerantPageReader {
    pages: SerializedPageReader<File>,
    /// The number of values not yet read. This count, and not the size in the footer, decides where
    /// the column ends.
    values_left: i64,
}

impl TolerantPageReader {
    pub fn open(file: &Arc<File>, chunk: &ColumnChunkMetaData) -> Result<Self> {
        let size = chunk.compressed_size().saturating_add(MAX_DICTIONARY_HEADER_BYTES);
        let padded = chunk.clone().into_builder().set_total_compressed_size(size).build()?;
        let pages = SerializedPageReader::new(file.clone(), &padded, 0, None)?;
        Ok(Self { pages, values_left: chunk.num_values() })
    }
}

impl PageReader for TolerantPageReader {
    fn get_next_page(&mut self) -> Result<Option<Page>> {
        while self.values_left > 0 {
            match self.pages.get_next_page()? {
                Some(page) if page.is_dictionary_page() => return Ok(Some(page)),
                // Arrow writes empty pages at times, and the column reader takes one for the end.
                Some(page) if page.num_values() == 0 => {}
                page => {
                    self.values_left -= page.as_ref().map_or(0, |page| page.num_values().into());
                    return Ok(page);
                }
            }
        }
        Ok(None)
    }

    fn peek_next_page(&mut self) -> Result<Option<PageMetadata>> {
        if self.values_left > 0 { self.pages.peek_next_page() } else { Ok(None) }
    }

    fn skip_next_page(&mut self) -> Result<()> {
        self.get_next_page().map(drop)
    }

    fn at_record_boundary(&mut self) -> Result<bool> {
        Ok(self.values_left <= 0 || self.pages.at_record_boundary()?)
    }
}

impl Iterator for TolerantPageReader {
    type Item = Result<Page>;

    fn next(&mut self) -> Option<Self::Item> {
        self.get_next_page().transpose()
    }
}
