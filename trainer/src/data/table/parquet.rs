//! Gives the rows of a Parquet file as text, so that they mean just what they would in CSV.
//!
//! It holds one page and one dictionary of each column at a time.

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};

use parquet::basic::{ConvertedType, Repetition};
use parquet::bloom_filter::Sbbf;
use parquet::column::page::{Page, PageMetadata, PageReader};
use parquet::errors::{ParquetError, Result as ParquetResult};
use parquet::file::metadata::RowGroupMetaData;
use parquet::file::reader::{FileReader, RowGroupReader, SerializedFileReader};
use parquet::record::Field;
use parquet::record::reader::{ReaderIter, RowIter, TreeBuilder};
use parquet::schema::types::{SchemaDescriptor, Type};

use super::head::Form;
use crate::data::guard::guarded;
use crate::data::row::{LIST_SEPARATOR, MAX_ROW_BYTES, Row, Rows, normalised};
use crate::error::{Error, Place, Result};

/// Where pandas keeps its row numbers.
const PANDAS_INDEX: &str = "__index_level_0__";
const VALUES_AT_A_TIME: usize = 256;
const MAX_PAGE_VALUES: u32 = 1 << 26;

pub(super) struct ParquetRows {
    path: PathBuf,
    file: SerializedFileReader<File>,
    next_group: usize,
    group: Option<ReaderIter>,
    rows_read: u64,
    text: Vec<u8>,
}

impl ParquetRows {
    /// Also gives the header, and the form of each of its fields.
    pub fn open(path: &Path) -> Result<(Self, Row, Vec<Form>)> {
        let file = File::open(path).map_err(Error::unreadable(path))?;
        let file = guarded(|| SerializedFileReader::new(file))
            .map_err(|cause| damaged(Place::file(path), &cause))?;
        let schema = file.metadata().file_metadata().schema_descr();
        let mut columns: Vec<_> = fields(schema.root_schema()).iter().zip(forms(schema)).collect();
        columns.retain(|(field, _)| field.name() != PANDAS_INDEX);
        let names =
            columns.iter().map(|(field, _)| normalised(field.name().as_bytes()).into_owned());
        let header = Row { raw: names.collect(), ..Row::default() };
        let forms = columns.iter().map(|&(_, form)| form).collect();
        let rows = Self {
            path: path.to_owned(),
            file,
            next_group: 0,
            group: None,
            rows_read: 0,
            text: Vec::new(),
        };
        Ok((rows, header, forms))
    }

    fn read_unguarded(&mut self, row: &mut Row) -> ParquetResult<bool> {
        let values = loop {
            match self.group.as_mut().and_then(Iterator::next) {
                Some(values) => break values?,
                None if self.next_group == self.file.num_row_groups() => return Ok(false),
                None => self.open_group()?,
            }
        };
        self.rows_read += 1;
        row.raw.clear();
        for (_, value) in values.get_column_iter().filter(|(name, _)| *name != PANDAS_INDEX) {
            self.text.clear();
            write_value(value, &mut self.text)?;
            row.raw.push_field(&self.text);
        }
        row.line = self.rows_read;
        row.fault = (row.bytes() > MAX_ROW_BYTES)
            .then_some("the row is longer than the limit of 4 MiB; shorten or remove it");
        Ok(true)
    }

    fn open_group(&mut self) -> ParquetResult<()> {
        let group = CheckedGroup(self.file.get_row_group(self.next_group)?);
        let schema = self.file.metadata().file_metadata().schema_descr_ptr();
        if schema.num_columns() == 0 || group.metadata().num_rows() < 0 {
            return Err(ParquetError::General("a row group has an impossible size".to_owned()));
        }
        self.group =
            Some(TreeBuilder::new().with_batch_size(VALUES_AT_A_TIME).as_iter(schema, &group)?);
        self.next_group += 1;
        Ok(())
    }
}

impl Rows for ParquetRows {
    fn read(&mut self, row: &mut Row) -> Result<bool> {
        guarded(|| self.read_unguarded(row))
            .map_err(|cause| damaged(Place::line(&self.path, self.rows_read + 1), &cause))
    }
}

fn damaged(place: Place, cause: &str) -> Error {
    place.refuse(format!(
        "the Parquet file is damaged, or of a kind that cannot be read ({cause:.200}); write it again, \
         with Snappy, zstd, gzip, LZ4 or no compression"
    ))
}

fn fields(group: &Type) -> &[parquet::schema::types::TypePtr] {
    if group.is_group() { group.get_fields() } else { &[] }
}

fn forms(schema: &SchemaDescriptor) -> Vec<Form> {
    let roots = fields(schema.root_schema());
    let mut leaves = vec![Vec::new(); roots.len()];
    for (index, leaf) in schema.columns().iter().enumerate() {
        leaves[schema.get_column_root_idx(index)].push(leaf.max_rep_level());
    }
    let form = |(root, depths): (&Type, Vec<i16>)| {
        let info = root.get_basic_info();
        let is_repeated = info.has_repetition() && info.repetition() == Repetition::REPEATED;
        let has_plain_items = || match fields(root) {
            [items] => {
                items.is_primitive() || matches!(fields(items), [item] if item.is_primitive())
            }
            _ => false,
        };
        match depths[..] {
            [0] if root.is_primitive() => Form::Value,
            [1] if is_repeated && root.is_primitive() => Form::List,
            [1] if info.converted_type() == ConvertedType::LIST && has_plain_items() => Form::List,
            _ => Form::Nested,
        }
    };
    roots.iter().map(|root| &**root).zip(leaves).map(form).collect()
}

fn write_value(value: &Field, out: &mut Vec<u8>) -> std::io::Result<()> {
    match value {
        Field::Null | Field::Group(_) | Field::MapInternal(_) => Ok(()),
        Field::Str(text) => out.write_all(normalised(text.as_bytes()).as_bytes()),
        Field::Bytes(bytes) => out.write_all(normalised(bytes.data()).as_bytes()),
        Field::Float(number) => write!(out, "{number}"),
        Field::Double(number) => write!(out, "{number}"),
        Field::ListInternal(list) => list.elements().iter().try_for_each(|item| {
            if out.len() > MAX_ROW_BYTES {
                return Ok(());
            }
            write_value(item, out)?;
            write!(out, "{LIST_SEPARATOR}")
        }),
        _ => write!(out, "{value}"),
    }
}

/// The decoders allocate for as many values as a page claims, so the claim is checked first.
struct CheckedGroup<'a>(Box<dyn RowGroupReader + 'a>);

impl RowGroupReader for CheckedGroup<'_> {
    fn metadata(&self) -> &RowGroupMetaData {
        self.0.metadata()
    }

    fn num_columns(&self) -> usize {
        self.0.num_columns()
    }

    fn get_column_page_reader(&self, column: usize) -> ParquetResult<Box<dyn PageReader>> {
        Ok(Box::new(CheckedPages(self.0.get_column_page_reader(column)?)))
    }

    fn get_column_bloom_filter(&self, column: usize) -> Option<&Sbbf> {
        self.0.get_column_bloom_filter(column)
    }

    fn get_row_iter(&self, projection: Option<Type>) -> ParquetResult<RowIter<'_>> {
        RowIter::from_row_group(projection, self)
    }
}

struct CheckedPages(Box<dyn PageReader>);

impl PageReader for CheckedPages {
    fn get_next_page(&mut self) -> ParquetResult<Option<Page>> {
        let is_plausible = |page: &Page| match page {
            Page::DictionaryPage { buf, num_values, .. } => *num_values as usize <= buf.len() + 2,
            _ => page.num_values() <= MAX_PAGE_VALUES,
        };
        match self.0.get_next_page()? {
            Some(page) if !is_plausible(&page) => {
                Err(ParquetError::General("a page claims too many values".to_owned()))
            }
            page => Ok(page),
        }
    }

    fn peek_next_page(&mut self) -> ParquetResult<Option<PageMetadata>> {
        self.0.peek_next_page()
    }

    fn skip_next_page(&mut self) -> ParquetResult<()> {
        self.0.skip_next_page()
    }

    fn at_record_boundary(&mut self) -> ParquetResult<bool> {
        self.0.at_record_boundary()
    }
}

impl Iterator for CheckedPages {
    type Item = ParquetResult<Page>;

    fn next(&mut self) -> Option<Self::Item> {
        self.get_next_page().transpose()
    }
}
