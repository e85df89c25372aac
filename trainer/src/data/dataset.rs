//! A rank's share of some files, parsed once and cached.

use serde::Serialize;

use super::batch::{Encoder, Weighting};
use super::cache::{Cache, Size};
use super::caching::{Caching, EncodingSource};
use super::encoding::Encoding;
use super::files::Files;
use super::reading::Purpose;
use super::record::Packing;
use super::request::DataRequest;
use super::sampler::{Order, Sampler, WINDOW_BYTES};
use crate::error::Result;
use crate::folder::Folder;

/// The records whose number leaves `rank` when divided by `ranks`.
#[derive(Clone, Copy, Serialize)]
pub(crate) struct Share {
    pub rank: u32,
    pub ranks: u32,
}

pub(crate) struct Dataset {
    pub(super) cache: Cache,
    weighting: Weighting,
}

impl Dataset {
    pub fn for_training(
        files: &Files,
        request: &DataRequest,
        basis: EncodingSource<'_>,
        share: Share,
        folder: &Folder,
    ) -> Result<Self> {
        let cache = Caching::new(files, request, Purpose::Training, share, folder).run(basis)?;
        Ok(match basis {
            EncodingSource::Given { weighting, .. } => Self { cache, weighting },
            EncodingSource::Inferred(_) => Self::new(cache),
        })
    }

    /// All of the files, read as the training data was.
    pub fn for_testing(
        files: &Files,
        request: &DataRequest,
        encoding: &Encoding,
        folder: &Folder,
    ) -> Result<Self> {
        let caching =
            Caching::new(files, request, Purpose::Testing, Share { rank: 0, ranks: 1 }, folder);
        caching
            .run(EncodingSource::Given { encoding, weighting: Weighting::Relative { mean: 1.0 } })
            .map(Self::new)
    }

    pub(super) fn new(cache: Cache) -> Self {
        Self { weighting: Weighting::Relative { mean: cache.origin().mean_weight }, cache }
    }

    pub fn size(&self) -> Size {
        self.cache.origin().size
    }

    /// The mean of the sample weights in the files, or 1 if they have none.
    pub fn mean_weight(&self) -> f64 {
        self.cache.origin().mean_weight
    }

    /// The encoding under which the files were read.
    pub fn encoding(&self) -> &Encoding {
        &self.cache.origin().encoding
    }

    /// `encoding` must be interchangeable with this data's own.
    pub fn sampler<'a>(&'a self, encoding: &'a Encoding, order: Order) -> Sampler<'a> {
        Sampler::new(&self.cache, self.encoder(encoding), order, WINDOW_BYTES)
    }

    pub(super) fn encoder<'a>(&'a self, encoding: &'a Encoding) -> Encoder<'a> {
        Encoder::new(encoding, Packing::new(&encoding.schema), self.cache.counts(), self.weighting)
    }

    /// Gives the cache's disk space back.
    pub fn remove(&self) {
        self.cache.remove();
    }
}
