//! Reads files straight into batches, in order, for `predict` and `evaluate`.

use std::sync::{Arc, OnceLock};

use super::batch::{Batch, Encoder, Weighting};
use super::cache_builder::unknown_label_message;
use super::classes::ClassIndex;
use super::context::{KeptColumn, Purpose, ReadContext};
use super::encoding::Encoding;
use super::files::Files;
use super::prefetch::{Prefetcher, Producer};
use super::record::{ReadOutcome, Record, RecordLayout, label_id};
use super::request::{DataRequest, DataSpec};
use super::scan::ScanReport;
use super::schema::Label;
use super::value::{OutputType, OwnedValue};
use crate::error::{Error, Result};
use crate::option_names::KEEP;

/// Files to be scored, and how to read them.
pub(crate) struct ScoringInput {
    pub files: Files,
    encoding: Encoding,
    spec: DataSpec,
    /// The columns that are copied beside the scores.
    kept: Vec<KeptColumn>,
    purpose: Purpose,
    /// Whether bad lines of labelled data are skipped.
    skips_bad_lines: bool,
    /// The counts of the first whole scan of labelled data.
    report: OnceLock<ScanReport>,
}

/// A batch to be scored, with the values that are copied beside its scores.
#[derive(Default)]
pub(crate) struct ScoringBatch {
    pub batch: Batch,
    /// The values of the kept columns, row after row.
    pub kept: Vec<OwnedValue>,
    /// Each row's sample weight as it is written, or 1 if it has none.
    pub sample_weights: Vec<f64>,
}

/// The batches to be scored, which other threads read ahead.
pub(crate) struct BatchStream(Prefetcher<ScoringBatch>);

/// Collects records into batches on the background thread, and sends each batch when it is full.
struct BatchSender<'a> {
    producer: &'a Producer<ScoringBatch>,
    encoder: Encoder<'a>,
    batch_size: usize,
    /// A buffer for one packed record.
    packed: Vec<u8>,
    chunk: ScoringBatch,
}

impl ScoringInput {
    /// Reads files that need no labels. No bad line is skipped, since the scores would no longer
    /// line up with the input.
    pub fn new(files: Files, encoding: &Encoding, request: &DataRequest, kept: &[String]) -> Self {
        let kept = KeptColumn::list(kept, KEEP);
        Self { purpose: Purpose::Prediction, ..Self::labelled(files, encoding, request, kept) }
    }

    /// Reads files with their labels and sample weights.
    pub fn labelled(
        files: Files,
        encoding: &Encoding,
        request: &DataRequest,
        kept: Vec<KeptColumn>,
    ) -> Self {
        Self {
            files,
            encoding: encoding.clone(),
            spec: request.merged(),
            kept,
            purpose: Purpose::Evaluation,
            skips_bad_lines: request.options.skip_bad_lines,
            report: OnceLock::new(),
        }
    }

    pub fn encoding(&self) -> &Encoding {
        &self.encoding
    }

    fn context(&self) -> ReadContext<'_> {
        ReadContext {
            kept: &self.kept,
            ..ReadContext::new(&self.encoding.schema, self.purpose, &self.spec)
        }
    }

    /// Logs what was read of labelled data, and returns the number of bad lines that were skipped.
    /// Call this once a stream has ended.
    pub fn log_report(&self) -> u64 {
        let report = self.report.get().expect("a stream of labelled data has ended");
        report.log();
        report.size.skipped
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
        let is_labelled = self.purpose == Purpose::Evaluation;
        let layout =
            if is_labelled { RecordLayout::for_evaluation } else { RecordLayout::unlabelled };
        let encoder =
            Encoder::new(&self.encoding, layout(&self.encoding.schema), None, Weighting::AsWritten);
        let (packed, chunk) = Default::default();
        let mut sender = BatchSender { producer, encoder, batch_size: rows, packed, chunk };
        if is_labelled {
            self.read_labelled(&mut sender)?;
        } else {
            self.read_unlabelled(&mut sender)?;
        }
        if sender.chunk.batch.rows() > 0 {
            producer.send(sender.chunk);
        }
        Ok(())
    }

    fn read_unlabelled(&self, sender: &mut BatchSender<'_>) -> Result<()> {
        let mut record = Record::default();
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
                sender.chunk.kept.append(&mut record.kept);
                sender.add(&record)?;
            };
            // Report a changed file first, since the change may be what made a line bad.
            source.check_unchanged()?;
            outcome?;
        }
        Ok(())
    }

    fn read_labelled(&self, sender: &mut BatchSender<'_>) -> Result<()> {
        let Encoding { schema, classes, .. } = &self.encoding;
        let class_index = ClassIndex::new(classes);
        let class_count = Some(classes.len()).filter(|&count| count > 0);
        let context = ReadContext { classes: class_count, ..self.context() };
        let outcome = context.scan(&self.files, self.skips_bad_lines, u64::MAX, |_, record, _| {
            if schema.target == Label::Classes && class_index.of(label_id(&record.label)).is_none()
            {
                return Ok(Err(unknown_label_message(&record.label, classes)));
            }
            sender.chunk.kept.extend_from_slice(&record.kept);
            sender.add(record).map(Ok)
        });
        // Report a changed file first, since the change may be what made a line bad.
        self.files.sources.iter().try_for_each(|source| source.check_unchanged())?;
        let report = outcome?;
        self.report.get_or_init(|| report);
        Ok(())
    }
}

impl BatchSender<'_> {
    /// Adds a record to the current batch. Fails if the stream has been dropped, in which case
    /// nobody sees the error.
    fn add(&mut self, record: &Record) -> Result<()> {
        self.packed.clear();
        self.encoder.record_layout.pack(record, &mut self.packed);
        self.encoder
            .append(&self.packed, &mut self.chunk.batch)
            .expect("the record was read with this encoding");
        self.chunk.sample_weights.push(record.weight.unwrap_or(1.0));
        if self.chunk.batch.rows() == self.batch_size {
            if !self.producer.send(std::mem::replace(&mut self.chunk, self.producer.spare())) {
                return Err(Error::Stopped);
            }
            self.chunk.batch.clear();
            self.chunk.kept.clear();
            self.chunk.sample_weights.clear();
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
