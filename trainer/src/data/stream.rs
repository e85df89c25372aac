//! Reads files straight into batches, for `predict`.

use std::path::PathBuf;

use super::batch::{Batch, Encoder};
use super::encoding::Encoding;
use super::record::{Reader, Record};
use super::request::DataOptions;
use crate::error::Result;

pub(crate) struct Stream<'a> {
    encoding: &'a Encoding,
    encoder: Encoder<'a>,
    paths: std::vec::IntoIter<PathBuf>,
    reader: Option<Box<dyn Reader + 'a>>,
}

impl<'a> Stream<'a> {
    pub fn open(paths: &[PathBuf], encoding: &'a Encoding, _: &DataOptions) -> Result<Self> {
        let paths = Vec::from(paths).into_iter();
        Ok(Self { encoding, encoder: Encoder::new(encoding), paths, reader: None })
    }

    /// Replaces `batch` with the next `rows` records. It is empty at the end.
    pub fn fill(&mut self, batch: &mut Batch, rows: usize) -> Result<()> {
        batch.clear();
        while batch.rows() < rows {
            let Some(reader) = &mut self.reader else {
                let Some(path) = self.paths.next() else { break };
                self.reader = Some(super::open(&path, &self.encoding.schema)?);
                continue;
            };
            let (mut record, mut packed) = (Record::default(), Vec::new());
            if reader.read(&mut record)? {
                record.label.clone_from(&self.encoding.classes[0]);
                record.pack(&mut packed);
                self.encoder.append(&packed, batch);
            } else {
                self.reader = None;
            }
        }
        Ok(())
    }
}
