//! A rank's share of some files, parsed once and cached.

use std::collections::BTreeSet;
use std::path::PathBuf;

use serde::Serialize;

use super::batch::Encoder;
use super::cache::{Cache, CacheWriter, Origin, Size};
use super::classes::{ClassIndex, stray_problem};
use super::encoding::Encoding;
use super::files::Files;
use super::infer;
use super::readers::or_skip;
use super::reading::{Purpose, Reading};
use super::record::{Packing, Reader, Record, label_id};
use super::request::{DataSpec, Request};
use super::sampler::{Order, Sampler, WINDOW_BYTES};
use super::schema::{Label, Schema};
use super::sketch::{self, Sketch};
use super::survey::Survey;
use crate::error::{Result, listed, quoted};
use crate::folder::Folder;
use crate::json::to_json;

/// Raise this when the same files would give another cache.
const CACHE_FORMAT: u32 = 2;

/// The records whose number leaves `rank` when divided by `ranks`.
#[derive(Clone, Copy, Serialize)]
pub(crate) struct Share {
    pub rank: u32,
    pub ranks: u32,
}

pub(crate) struct Dataset {
    pub(super) cache: Cache,
}

impl Dataset {
    /// With a `known` encoding, that of a model which is trained further, nothing is inferred.
    pub fn for_training(
        files: &Files,
        request: &Request,
        known: Option<&Encoding>,
        share: Share,
        folder: &Folder,
    ) -> Result<Self> {
        if let Some(known) = known {
            known.check_request(request).map_err(|problem| files.place().refuse(problem))?;
        }
        Caching::new(files, request, Purpose::Training, share, folder).run(known)
    }

    /// All of the files, read as the training data was.
    pub fn for_testing(
        files: &Files,
        request: &Request,
        encoding: &Encoding,
        folder: &Folder,
    ) -> Result<Self> {
        Caching::new(files, request, Purpose::Testing, Share { rank: 0, ranks: 1 }, folder)
            .run(Some(encoding))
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
        Sampler::new(&self.cache, self.encoder(encoding), order, WINDOW_BYTES)
    }

    pub(super) fn encoder<'a>(&'a self, encoding: &'a Encoding) -> Encoder<'a> {
        Encoder::new(encoding, Packing::new(&encoding.schema), self.cache.counts())
    }

    /// Gives the cache's disk space back.
    pub fn remove(&self) {
        self.cache.remove();
    }
}

/// The making of one cache.
struct Caching<'a> {
    files: &'a Files,
    request: &'a Request,
    spec: DataSpec,
    purpose: Purpose,
    share: Share,
    folder: &'a Folder,
    path: PathBuf,
}

impl<'a> Caching<'a> {
    fn new(
        files: &'a Files,
        request: &'a Request,
        purpose: Purpose,
        share: Share,
        folder: &'a Folder,
    ) -> Self {
        let name = if purpose == Purpose::Training { "train.cache" } else { "test.cache" };
        Self {
            files,
            request,
            spec: request.merged(),
            purpose,
            share,
            folder,
            path: folder.path().join(name),
        }
    }

    fn run(&self, known: Option<&Encoding>) -> Result<Dataset> {
        let Request { options, needs, .. } = self.request;
        let inputs = (
            CACHE_FORMAT,
            &self.files.digests,
            &self.spec,
            options.skip_bad_lines,
            needs,
            self.share,
            known,
        );
        let fingerprint = blake3::hash(to_json(&inputs).as_bytes()).to_string();
        if let Some(cache) = Cache::open(&self.path, &fingerprint) {
            return Ok(Dataset { cache });
        }
        let (writer, size, encoding) = match known {
            Some(encoding) => self.read_as(encoding)?,
            None => self.survey()?,
        };
        Ok(Dataset { cache: writer.finish(Origin { fingerprint, size, encoding })? })
    }

    fn read_as(&self, encoding: &Encoding) -> Result<(CacheWriter, Size, Encoding)> {
        let Encoding { schema, classes, .. } = encoding;
        let index = ClassIndex::new(classes);
        let count = Some(classes.len()).filter(|&count| count > 0);
        let (writer, size) = self.write(schema, count, |record, _| {
            if schema.target != Label::Classes || index.of(label_id(&record.label)).is_some() {
                return Ok(Ok(()));
            }
            Ok(Err(format!(
                "the label {} is none of the training data's: {}; correct or remove the line",
                quoted(&record.label),
                listed(classes.iter().map(quoted))
            )))
        })?;
        Ok((writer, size, encoding.clone()))
    }

    /// A label is known to be a stray only at the end, so skipping one takes a second reading.
    fn survey(&self) -> Result<(CacheWriter, Size, Encoding)> {
        let (schema, expected) = infer::infer(self.files, &self.spec, self.request)?;
        let refuse = |problem| self.files.place().refuse(problem);
        let mut strays = BTreeSet::new();
        loop {
            let mut survey = Survey::new(&schema, expected, &strays);
            let (writer, size) = self
                .write(&schema, expected.declared, |record, reader| survey.add(record, reader))?;
            survey.labels.check_variety(expected).map_err(refuse)?;
            if strays.is_empty()
                && let Some((all, first, place)) = survey.labels.strays(expected)
            {
                if !self.request.options.skip_bad_lines {
                    return Err(place.refuse(or_skip(&stray_problem(first, expected))));
                }
                tracing::warn!(
                    "reading the data again, without the labels {}",
                    listed(all.iter().map(quoted))
                );
                strays = all;
                continue;
            }
            let classes = match schema.target {
                Label::Classes => survey.labels.classes(expected).map_err(refuse)?,
                Label::Number | Label::None => Vec::new(),
            };
            let moments = survey.moments();
            return Ok((writer, size, Encoding { schema, moments, classes }));
        }
    }

    /// Caches this rank's share of the records that `admit` lets pass.
    fn write(
        &self,
        schema: &Schema,
        classes: Option<usize>,
        mut admit: impl FnMut(&Record, &dyn Reader) -> Result<Result<(), String>>,
    ) -> Result<(CacheWriter, Size)> {
        let reading = Reading { schema, purpose: self.purpose, spec: &self.spec, classes };
        let packing = Packing::new(schema);
        let counted = schema.counted_field().filter(|_| self.purpose == Purpose::Training);
        let mut writer = CacheWriter::create(self.folder, &self.path)?;
        let size = reading.all(
            self.files,
            self.request.options.skip_bad_lines,
            |number, record, reader| {
                if let Err(problem) = admit(record, reader)? {
                    return Ok(Err(problem));
                }
                if let Some(field) = counted {
                    writer
                        .counts
                        .get_or_insert_with(Sketch::new)
                        .add(sketch::item(record.field(field, &packing)));
                }
                if number % u64::from(self.share.ranks) == u64::from(self.share.rank) {
                    writer.append(record, &packing)?;
                }
                Ok(Ok(()))
            },
        )?;
        Ok((writer, size))
    }
}
