//! Reads files straight into batches, in order and without labels, for `predict`.

use std::path::PathBuf;

use super::batch::{Batch, Encoder};
use super::encoding::Encoding;
use super::files::{self, Source};
use super::reading::{Purpose, Reading};
use super::record::{Next, Packing, Reader, Record};
use super::request::{DataSpec, Request};
use crate::error::Result;

/// It skips no bad line, since the scores would no longer line up with the input.
pub(crate) struct Stream<'a> {
    encoding: &'a Encoding,
    spec: DataSpec,
    encoder: Encoder<'a>,
    sources: std::vec::IntoIter<Source>,
    reader: Option<Box<dyn Reader + 'a>>,
}

impl<'a> Stream<'a> {
    pub fn open(paths: &[PathBuf], encoding: &'a Encoding, request: &Request) -> Result<Self> {
        Ok(Self {
            encoding,
            spec: request.merged(),
            encoder: Encoder::new(encoding, Packing::unlabelled(&encoding.schema), None),
            sources: files::expand(paths, None)?.into_iter(),
            reader: None,
        })
    }

    /// Replaces `batch` with the next `rows` records. It is empty at the end.
    pub fn fill(&mut self, batch: &mut Batch, rows: usize) -> Result<()> {
        batch.clear();
        let (mut record, mut packed) = (Record::default(), Vec::new());
        while batch.rows() < rows && self.read(&mut record)? {
            packed.clear();
            self.encoder.packing.pack(&record, &mut packed);
            self.encoder.append(&packed, batch).expect("the record was read with this encoding");
        }
        Ok(())
    }

    fn read(&mut self, record: &mut Record) -> Result<bool> {
        loop {
            if let Some(reader) = &mut self.reader {
                record.clear();
                match reader.read(record)? {
                    Next::Record => return Ok(true),
                    Next::Bad(problem) => return Err(reader.place().refuse(problem)),
                    Next::End => self.reader = None,
                }
            }
            let Some(source) = self.sources.next() else { return Ok(false) };
            let schema = &self.encoding.schema;
            let reading =
                Reading { schema, purpose: Purpose::Prediction, spec: &self.spec, classes: None };
            self.reader = Some(reading.open(&source)?);
        }
    }
}
