//! Reads files straight into batches, in order and without labels, for `predict`.

use std::sync::Arc;

use super::batch::{Batch, Encoder, Weighting};
use super::context::{Purpose, ReadContext};
use super::encoding::Encoding;
use super::files::Files;
use super::prefetch::{Prefetcher, Producer};
use super::record::{ReadOutcome, Record, RecordLayout};
use super::request::{DataRequest, DataSpec};
use super::value::{OutputType, OwnedValue};
use crate::error::Result;

/// Files to be scored, and how to read them.
pub(crate) struct ScoringInput {
    pub files: Files,
    encoding: Encoding,
    spec: DataSpec,
    /// The columns that are copied beside the scores.
    kept: Vec<String>,
}

/// A batch to be scored, with the values that are copied beside its scores.
#[derive(Default)]
pub(crate) struct ScoringBatch {
    pub batch: Batch,
    /// The values of the kept columns, row after row.
    pub kept: Vec<OwnedValue>,
}

/// The batches to be scored, which other threads read ahead. No bad line is skipped, since the
/// scores would no longer line up with the input.
pub(crate) struct BatchStream(Prefetcher<ScoringBatch>);

impl ScoringInput {
    pub fn new(files: Files, encoding: &Encoding, request: &DataRequest, kept: &[String]) -> Self {
        Self { files, encoding: encoding.clone(), spec: request.merged(), kept: kept.to_vec() }
    }

    fn context(&self) -> ReadContext<'_> {
        ReadContext {
            kept: &self.kept,
            ..ReadContext::new(&self.encoding.schema, Purpose::Prediction, &self.spec)
        }
    }

    /// Checks every file's header, and gives the type of each kept column. A column whose type
    /// differs between the files is written as strings.
    pub fn kept_types(&self) -> Result<Vec<OutputType>> {
        let mut common: Option<Vec<OutputType>> = None;
        for source in &self.files.sources {
            let types = self.context().open(source)?.kept_types();
            for (common, file_type) in
                common.get_or_insert_with(|| types.clone()).iter_mut().zip(types)
            {
                if *common != file_type {
                    *common = OutputType::String;
                }
            }
        }
        Ok(common.unwrap_or_default())
    }

    /// Reads all the files, and sends batches of `rows` rows. Runs on the background thread.
    fn produce(&self, rows: usize, producer: &Producer<ScoringBatch>) -> Result<()> {
        let record_layout = RecordLayout::unlabelled(&self.encoding.schema);
        let encoder = Encoder::new(&self.encoding, record_layout, None, Weighting::AsWritten);
        let (mut record, mut packed, mut chunk) =
            (Record::default(), Vec::new(), ScoringBatch::default());
        for source in &self.files.sources {
            let mut reader = self.context().open(source)?;
            let outcome = loop {
                record.clear();
                match reader.read(&mut record) {
                    Ok(ReadOutcome::Record) => {}
                    Ok(ReadOutcome::Bad(problem)) => break Err(reader.location().refuse(problem)),
                    Ok(ReadOutcome::End) => break Ok(()),
                    Err(error) => break Err(error),
                }
                packed.clear();
                encoder.record_layout.pack(&record, &mut packed);
                encoder
                    .append(&packed, &mut chunk.batch)
                    .expect("the record was read with this encoding");
                chunk.kept.append(&mut record.kept);
                if chunk.batch.rows() == rows {
                    if !producer.send(std::mem::replace(&mut chunk, producer.spare())) {
                        return Ok(());
                    }
                    chunk.batch.clear();
                    chunk.kept.clear();
                }
            };
            // Report a changed file first, since the change may be what made a line bad.
            source.check_unchanged()?;
            outcome?;
        }
        if chunk.batch.rows() > 0 {
            producer.send(chunk);
        }
        Ok(())
    }
}

impl BatchStream {
    /// Every batch but the last has `rows` rows.
    pub fn open(input: &Arc<ScoringInput>, rows: usize) -> Result<Self> {
        let input = input.clone();
        Prefetcher::spawn(move |producer| input.produce(rows, producer)).map(Self)
    }

    /// Moves to the next batch, or returns false at the end. Do not call it again after the end or
    /// an error.
    pub fn advance(&mut self) -> Result<bool> {
        self.0.advance()
    }

    /// The current batch, which is empty before the first.
    pub fn chunk(&self) -> &ScoringBatch {
        &self.0.chunk
    }
}
