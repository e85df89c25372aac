mod ambiguity;
mod bad_lines;
mod caching;
mod chunks;
mod continuing;
mod formats;
mod fractions;
mod generated;
mod labels;
#[cfg(feature = "parquet")]
mod parquet;
mod pictures;
mod pinning;
#[cfg(feature = "parquet")]
mod properties;
mod roles;
mod sources;
mod tables;
mod values;

use std::fmt::Write;
use std::fs;
use std::path::PathBuf;

use tempfile::TempDir;

use super::schema::{Role, ValueType};
use super::*;
use crate::error::Result;
use crate::folder::Folder;

const SINGLE_RANK: Share = Share { rank: 0, ranks: 1 };
const PEOPLE: &str = "age,city,label\n20,Oslo,0\n40,Rome,1\n20,Rome,1\n40,Oslo,0\n";
// From Python's xxhash.xxh3_64_intdigest(value, seed=0).
const OSLO: u64 = 17642621972333071091;
const ROME: u64 = 3247286455497517163;

/// A temporary folder of data files, and the settings with which a test reads them.
struct Scratch {
    dir: TempDir,
    request: DataRequest,
}

impl Scratch {
    fn new() -> Self {
        Self::with("")
    }

    /// `spec` is the content of a model file's `[data]` table.
    fn with(spec: &str) -> Self {
        let request = DataRequest { spec: toml::from_str(spec).unwrap(), ..DataRequest::default() };
        Self { dir: tempfile::tempdir().unwrap(), request }
    }

    fn with_requirements(mut self, needs: DataRequirements) -> Self {
        self.request.needs = needs;
        self
    }

    fn skipping_bad_lines(mut self) -> Self {
        self.request.options.skip_bad_lines = true;
        self
    }

    fn path(&self, name: &str) -> PathBuf {
        if name.starts_with("generated:") { name.into() } else { self.dir.path().join(name) }
    }

    fn write(&self, name: &str, content: impl AsRef<[u8]>) -> PathBuf {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, content).unwrap();
        path
    }

    fn folder(&self) -> Folder {
        Folder::open(self.dir.path(), 0).unwrap()
    }

    /// Reads one rank's share of the named files as training data.
    fn share(&self, names: &[&str], share: Share) -> Result<Dataset> {
        let paths: Vec<_> = names.iter().map(|name| self.path(name)).collect();
        let encoding_source = EncodingSource::Inferred(None);
        Dataset::for_training(
            &Files::pin(&paths, None)?,
            &self.request,
            encoding_source,
            share,
            &self.folder(),
        )
    }

    /// Reads the next day's data for the model that was trained on `saved`.
    fn continued(
        &self,
        saved: &Dataset,
        content: &str,
        allows_lost_inputs_or_new_label: bool,
    ) -> Result<Dataset> {
        let files = Files::pin(&[self.write("more", content)], None)?;
        let encoding_source = EncodingSource::Inferred(Some(ContinuedModel {
            encoding: saved.encoding(),
            allows_lost_inputs_or_new_label,
            will_train: true,
        }));
        Dataset::for_training(&files, &self.request, encoding_source, SINGLE_RANK, &self.folder())
    }

    fn open(&self, name: &str) -> Result<Dataset> {
        self.share(&[name], SINGLE_RANK)
    }

    /// Reads `content` as training data, which must be accepted.
    #[track_caller]
    fn train(&self, content: impl AsRef<[u8]>) -> Dataset {
        self.write("train", content);
        self.open("train").unwrap()
    }

    /// Reads `content` as training data, and returns the message with which it is refused.
    #[track_caller]
    fn refusal(&self, content: impl AsRef<[u8]>) -> String {
        self.write("train", content);
        self.message(self.open("train"))
    }

    /// Reads `content` as test data for a model that was trained on `train`.
    fn test(&self, content: impl AsRef<[u8]>, train: &Dataset) -> Result<Dataset> {
        self.write("test", content);
        self.open_test("test", train)
    }

    fn open_test(&self, name: &str, train: &Dataset) -> Result<Dataset> {
        let files = Files::pin(&[self.path(name)], None)?;
        Dataset::for_testing(&files, &self.request, train.encoding(), &self.folder())
    }

    /// Reads the file `name` as `predict` does.
    fn stream(&self, name: &str, train: &Dataset) -> Result<Batch> {
        let files = Files::open(&[self.path(name)], None)?;
        let input = ScoringInput::new(files, train.encoding(), &self.request, &[]);
        let mut stream = BatchStream::open(&input.into(), usize::MAX)?;
        stream.advance().map(|_| stream.chunk().batch.clone())
    }

    /// Reads this content as `predict` does.
    fn scored(&self, content: impl AsRef<[u8]>, train: &Dataset) -> Result<Batch> {
        self.write("new", content);
        self.stream("new", train)
    }

    /// The error's message, without the scratch folder's path.
    #[track_caller]
    fn message<T>(&self, outcome: Result<T>) -> String {
        let message = outcome.err().expect("the data was accepted").to_string();
        message.replace(&format!("{}/", self.dir.path().display()), "")
    }
}

#[track_caller]
fn assert_contains(message: &str, words: &str) {
    assert!(message.contains(words), "{message}");
}

/// All the records of a data set in one batch, in the order of the files.
fn read_all(dataset: &Dataset) -> Batch {
    let mut batch = Batch::default();
    let mut sampler = dataset.sampler(dataset.encoding(), Order::AsInFiles);
    sampler.fill(&mut batch, usize::MAX, &mut Position::default()).unwrap();
    batch
}

fn roles(dataset: &Dataset) -> Vec<Role> {
    dataset.encoding().schema.columns.iter().map(|column| column.role).collect()
}

fn types(dataset: &Dataset) -> Vec<ValueType> {
    dataset.encoding().schema.columns.iter().map(|column| column.value_type).collect()
}

/// A table with this header, whose rows `row` makes from their numbers.
fn rows(header: &str, count: u64, row: impl Fn(u64) -> String) -> String {
    (0..count).fold(format!("{header}\n"), |text, number| text + &row(number) + "\n")
}

/// Bits that look random.
fn scrambled(number: u64) -> u64 {
    twox_hash::XxHash3_64::oneshot(&number.to_le_bytes())
}

/// LibSVM lines whose only feature is their number. The first half is class 0.
fn numbered(numbers: std::ops::Range<u64>, total: u64) -> String {
    numbers.fold(String::new(), |mut text, number| {
        writeln!(text, "{} {number}:1", number * 2 / total).unwrap();
        text
    })
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    std::io::Write::write_all(&mut encoder, bytes).unwrap();
    encoder.finish().unwrap()
}
