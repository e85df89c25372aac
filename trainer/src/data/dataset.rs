//! A rank's share of some files, parsed once and cached.

use super::batch::{Encoder, Weighting};
use super::cache::{Cache, DataSize};
use super::cache_builder::{CacheBuilder, EncodingSource};
use super::context::Purpose;
use super::encoding::Encoding;
use super::files::Files;
use super::record::RecordLayout;
use super::request::DataRequest;
use super::sampler::{Order, Sampler, WINDOW_BYTES};
use super::share::Share;
use crate::error::Result;
use crate::folder::Folder;

/// One rank's share of the training or test data, checked and cached on disk.
pub(crate) struct Dataset {
    pub(super) cache: Cache,
    weighting: Weighting,
}

impl Dataset {
    pub fn for_training(
        files: &Files,
        request: &DataRequest,
        encoding_source: EncodingSource<'_>,
        share: Share,
        folder: &Folder,
    ) -> Result<Self> {
        let cache = CacheBuilder::new(files, request, Purpose::Training, share, folder)
            .run(encoding_source)?;
        Ok(match encoding_source {
            EncodingSource::Given { weighting, .. } => Self { cache, weighting },
            EncodingSource::Inferred(_) => Self::new(cache),
        })
    }

    /// Reads all the records of the test files, with the encoding of the training data.
    pub fn for_testing(
        files: &Files,
        request: &DataRequest,
        encoding: &Encoding,
        folder: &Folder,
    ) -> Result<Self> {
        let builder = CacheBuilder::new(
            files,
            request,
            Purpose::Testing,
            Share { rank: 0, ranks: 1 },
            folder,
        );
        builder
            .run(EncodingSource::Given { encoding, weighting: Weighting::Relative { mean: 1.0 } })
            .map(Self::new)
    }

    pub(super) fn new(cache: Cache) -> Self {
        Self { weighting: Weighting::Relative { mean: cache.info().mean_weight }, cache }
    }

    pub fn size(&self) -> DataSize {
        self.cache.info().size
    }

    /// The mean of the sample weights in the files, or 1 if they have none.
    pub fn mean_weight(&self) -> f64 {
        self.cache.info().mean_weight
    }

    /// The encoding under which the files were read.
    pub fn encoding(&self) -> &Encoding {
        &self.cache.info().encoding
    }

    /// `encoding` must be interchangeable with this data's own.
    pub fn sampler<'a>(&'a self, encoding: &'a Encoding, order: Order) -> Sampler<'a> {
        Sampler::new(&self.cache, self.encoder(encoding), order, WINDOW_BYTES)
    }

    pub(super) fn encoder<'a>(&'a self, encoding: &'a Encoding) -> Encoder<'a> {
        Encoder::new(
            encoding,
            RecordLayout::new(&encoding.schema),
            self.cache.counts(),
            self.weighting,
        )
    }

    /// Deletes the cache, to free its disk space.
    pub fn remove(&self) {
        self.cache.remove();
    }
}
