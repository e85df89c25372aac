//! From the user's files to batches.
//!
//! ```text
//! files → table | libsvm | pictures | generated → record → cache → sampler → batch
//!               ↘ profile → infer → schema               ↘ survey → encoding ↗
//! ```
//!
//! Every line is checked and cached before the first step, so bad data costs no training. Each rank
//! reads all the files, and so finds the same faults, but keeps only its own share.

mod batch;
mod bytes;
mod cache;
mod caching;
mod classes;
mod dataset;
mod describe;
mod distinct;
mod encoding;
mod files;
mod generated;
mod guard;
mod infer;
mod layout;
mod libsvm;
mod listing;
mod names;
mod pictures;
mod prefetch;
mod readers;
mod reading;
mod record;
mod request;
mod row;
mod sampler;
mod schema;
mod settings;
mod sketch;
mod stream;
mod survey;
mod table;
#[cfg(test)]
mod tests;
mod text;
mod value;
mod walk;

pub(crate) use self::batch::{Batch, Weighting};
pub(crate) use self::caching::EncodingSource;
pub(crate) use self::dataset::{Dataset, Share};
pub(crate) use self::encoding::{Encoding, FieldSummary};
pub(crate) use self::files::{Files, PinnedFile};
pub(crate) use self::infer::ContinuedModel;
pub(crate) use self::layout::{Group, Layout};
pub(crate) use self::names::{matches_name, shell_word};
pub use self::request::DataOptions;
pub(crate) use self::request::{DataRequest, DataRequirements, DataSpec, Target};
pub(crate) use self::sampler::{Order, Position, Sampler};
pub use self::settings::{ClassCount, Decimal, Delimiter, Scaling};
pub(crate) use self::stream::{ScoringInput, Stream};
#[cfg(feature = "parquet")]
pub(crate) use self::table::OutputType;
pub(crate) use self::value::key::MISSING_KEY;
#[cfg(feature = "parquet")]
pub(crate) use self::value::time::SECONDS_PER_DAY;
pub(crate) use self::value::{OwnedValue, Value};
