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
use crate::folder::{Folder, write_until_intact};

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
        Self::open(files, request, Purpose::Training, encoding_source, share, folder)
    }

    /// Reads all the records of the test files, with the encoding of the training data.
    pub fn for_testing(
        files: &Files,
        request: &DataRequest,
        encoding: &Encoding,
        folder: &Folder,
    ) -> Result<Self> {
        let source =
            EncodingSource::Given { encoding, weighting: Weighting::Relative { mean: 1.0 } };
        let share = Share { rank: 0, ranks: 1 };
        let data = Self::open(files, request, Purpose::Testing, source, share, folder)?;
        Ok(Self::new(data.cache))
    }

    /// Opens or builds the cache, and tells the cache how to rebuild itself.
    fn open(
        files: &Files,
        request: &DataRequest,
        purpose: Purpose,
        encoding_source: EncodingSource<'_>,
        share: Share,
        folder: &Folder,
    ) -> Result<Self> {
        let (files, request, folder) = (files.clone(), request.clone(), folder.clone());
        let build = move |source: EncodingSource<'_>| {
            write_until_intact(|| {
                CacheBuilder::new(&files, &request, purpose, share, &folder).run(source)
            })
        };
        let mut data = Self::new(build(encoding_source)?);
        if let EncodingSource::Given { weighting, .. } = encoding_source {
            data.weighting = weighting;
        }
        let (encoding, weighting) = (data.encoding().clone(), data.weighting);
        data.cache.rebuild =
            Some(Box::new(move || build(EncodingSource::Given { encoding: &encoding, weighting })));
        Ok(data)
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
