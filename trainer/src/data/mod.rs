//! From the user's files to batches.
//!
//! ```text
//! text → rows → table | libsvm → record → cache → sampler → batch
//!          ↘ infer → schema        ↘ survey → encoding ↗
//! ```
//!
//! Every line is checked and cached before the first step, so bad data costs no training. Each rank
//! parses all the files, and so finds the same faults, but keeps only its own share.

#![allow(dead_code, unused_imports)]

mod ahead;
mod batch;
mod cache;
mod cell;
mod dialect;
mod encoding;
mod infer;
mod layout;
mod libsvm;
mod record;
mod request;
mod rows;
mod sampler;
mod schema;
mod stream;
mod survey;
mod table;
#[cfg(test)]
mod tests;
mod text;
mod values;

use std::collections::HashSet;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

pub(crate) use self::batch::Batch;
use self::batch::Encoder;
use self::cache::{Cache, CacheWriter, Origin, Size};
pub(crate) use self::encoding::Encoding;
use self::infer::ColumnHints;
pub(crate) use self::layout::{Group, Layout};
use self::libsvm::LibSvmReader;
use self::record::{Reader, Record};
pub use self::request::DataOptions;
pub(crate) use self::request::{DataSpec, Needs, Request, Target};
pub(crate) use self::sampler::{Order, Position, Sampler};
use self::schema::Schema;
pub(crate) use self::stream::Stream;
use self::survey::Survey;
use self::table::TableReader;
pub use self::values::{Decimal, Delimiter, Scaling};
use crate::error::{Error, Place, Result, listed, quoted};
use crate::folder::{Folder, to_json};

/// Raise this when the same files would give another cache.
const CACHE_FORMAT: u32 = 1;

/// Data files in order, and a digest of each one's bytes.
pub(crate) struct Files {
    paths: Vec<PathBuf>,
    digests: Vec<String>,
}

impl Files {
    pub fn digest(paths: &[PathBuf]) -> Result<Self> {
        let digests = paths.iter().map(|path| digest_file(path)).collect::<Result<_>>()?;
        Ok(Self { paths: paths.to_vec(), digests })
    }

    pub fn iter(&self) -> impl Iterator<Item = (&Path, &str)> {
        self.paths.iter().zip(&self.digests).map(|(path, digest)| (path.as_path(), digest.as_str()))
    }

    pub fn is_empty(&self) -> bool {
        self.paths.is_empty()
    }

    /// Stands for all the files in a message about the data as a whole.
    fn place(&self) -> Place {
        Place::file(self.paths.first().map_or(Path::new("--train_data"), PathBuf::as_path))
    }

    /// Shows `visit` every record with its number from 0.
    fn read(
        &self,
        schema: &Schema,
        mut visit: impl FnMut(u64, &Record, &dyn Reader) -> Result<()>,
    ) -> Result<Size> {
        let mut record = Record::default();
        let mut size = Size::default();
        for path in &self.paths {
            let mut reader = open(path, schema)?;
            let before = size.records;
            while reader.read(&mut record)? {
                visit(size.records, &record, &*reader)?;
                size.records += 1;
                size.keys += (record.categories.len() + record.bag.len()) as u64;
                record.clear();
            }
            tracing::info!("read {} records from {}", size.records - before, Place::file(path));
        }
        Ok(size)
    }
}

fn open<'a>(path: &Path, schema: &'a Schema) -> Result<Box<dyn Reader + 'a>> {
    Ok(match schema {
        Schema::Table { columns } => Box::new(TableReader::open(path, columns)?),
        Schema::LibSvm => Box::new(LibSvmReader::open(path)?),
    })
}

fn digest_file(path: &Path) -> Result<String> {
    let metadata = fs::metadata(path).map_err(Error::unreadable(path))?;
    if metadata.is_dir() {
        return Err(Place::file(path).refuse("this is a folder; name the files in it"));
    } else if !metadata.is_file() {
        return Err(Place::file(path)
            .refuse("a restart could not read this stream again; save it to a file"));
    }
    let mut hasher = blake3::Hasher::new();
    File::open(path)
        .and_then(|file| hasher.update_reader(file))
        .map_err(Error::unreadable(path))?;
    Ok(format!("{} bytes with BLAKE3 {:.32}", hasher.count(), hasher.finalize().to_hex()))
}

fn no_records(place: Place) -> Error {
    place.refuse("there are no records; check that this is the right file")
}

/// The records whose number leaves `rank` when divided by `ranks`.
#[derive(Clone, Copy)]
pub(crate) struct Share {
    pub rank: u32,
    pub ranks: u32,
}

/// A rank's share of some files, parsed and cached.
pub(crate) struct Dataset {
    cache: Cache,
}

impl Dataset {
    pub fn for_training(
        files: &Files,
        request: &Request,
        _known: Option<&Encoding>,
        share: Share,
        folder: &Folder,
    ) -> Result<Self> {
        let DataOptions { label, categorical, .. } = request.options.clone();
        let hints = &ColumnHints { label, categorical };
        let path = folder.path().join("train.cache");
        let fingerprint =
            fingerprint(files, (&hints.label, &hints.categorical, share.rank, share.ranks));
        if let Some(cache) = Cache::open(&path, &fingerprint) {
            return Ok(Self { cache });
        }

        let schema = infer::infer(&files.paths, hints)?.ok_or_else(|| no_records(files.place()))?;
        let mut survey = Survey::new(&schema);
        let mut writer = CacheWriter::create(folder, &path)?;
        let size = files.read(&schema, |number, record, reader| {
            survey.add(record, reader)?;
            if number % u64::from(share.ranks) == u64::from(share.rank) {
                writer.append(record)?;
            }
            Ok(())
        })?;
        let encoding = survey.finish(schema, files.place())?;
        Ok(Self { cache: writer.finish(Origin { fingerprint, size, encoding })? })
    }

    /// All of the files, read as the training data was.
    pub fn for_testing(
        files: &Files,
        _request: &Request,
        encoding: &Encoding,
        folder: &Folder,
    ) -> Result<Self> {
        let path = folder.path().join("test.cache");
        let fingerprint = fingerprint(files, encoding);
        if let Some(cache) = Cache::open(&path, &fingerprint) {
            return Ok(Self { cache });
        }

        let classes: HashSet<&String> = encoding.classes.iter().collect();
        let mut writer = CacheWriter::create(folder, &path)?;
        let size = files.read(&encoding.schema, |_, record, reader| {
            if !classes.contains(&record.label) {
                return Err(reader.place().refuse(format!(
                    "the label {} is none of the training data's: {}; correct or remove the line",
                    quoted(&record.label),
                    listed(encoding.classes.iter().map(quoted))
                )));
            }
            writer.append(record)
        })?;
        if size.records == 0 {
            return Err(no_records(files.place()));
        }
        Ok(Self { cache: writer.finish(Origin { fingerprint, size, encoding: encoding.clone() })? })
    }

    pub fn size(&self) -> Size {
        self.cache.origin().size
    }

    /// The encoding that this rank worked out from the files.
    pub fn encoding(&self) -> &Encoding {
        &self.cache.origin().encoding
    }

    /// `encoding` must be interchangeable with this data's own.
    pub fn sampler<'a>(&'a self, encoding: &'a Encoding, order: Order) -> Sampler<'a> {
        Sampler::new(&self.cache, Encoder::new(encoding), order, sampler::WINDOW_BYTES)
    }

    /// Gives the cache's disk space back.
    pub fn remove(&self) {
        self.cache.remove();
    }
}

fn fingerprint(files: &Files, settings: impl serde::Serialize) -> String {
    blake3::hash(to_json(&(CACHE_FORMAT, &files.digests, settings)).as_bytes()).to_string()
}
