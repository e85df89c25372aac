//! Turns the user's files into batches.
//!
//! ```text
//! files → table | libsvm | pictures | generated → record → cache → sampler → batch
//!               ↘ profile → infer → schema        ↘ feature_stats → encoding ↗
//! ```
//!
//! Every line is checked and cached before the first step, so bad data costs no training. Each rank
//! reads all the files, and so finds the same errors, but keeps only its own share.
//!
//! Some words have a fixed meaning here:
//!
//! - A *record* is one sample, as a reader parses it.
//! - A *scan* reads all the files once. A *pass* is one epoch of training.
//! - A *field* of a file is one cell of a row. A field of a record or a batch is one categorical
//!   or multi-valued column, whose values have become 64-bit *keys*.
//! - A *bad line* gives no record. It is refused, or skipped on request.
//! - *Format 1* is the first version of the saved model, which stored no column types.

mod batch;
mod bytes;
mod cache;
mod cache_builder;
mod catch_panic;
mod classes;
mod context;
mod dataset;
mod describe;
mod distinct;
mod encoding;
mod feature_stats;
mod file_hash;
mod files;
mod generated;
mod infer;
mod label;
mod layout;
mod libsvm;
mod listing;
mod names;
mod normalise;
mod parallel;
mod pictures;
mod prefetch;
mod profile;
mod random;
mod raw_inputs;
mod record;
mod request;
mod sampler;
mod scan;
mod schema;
mod settings;
mod share;
mod sketch;
mod standardiser;
mod stream;
mod table;
#[cfg(test)]
mod tests;
mod text;
mod value;
mod walk;

pub(crate) use self::batch::{Batch, Weighting};
pub(crate) use self::cache_builder::EncodingSource;
pub(crate) use self::context::KeptColumn;
pub(crate) use self::dataset::Dataset;
pub(crate) use self::encoding::{Encoding, FieldSummary};
pub(crate) use self::files::{Files, PinnedFile};
pub(crate) use self::infer::ContinuedModel;
pub(crate) use self::layout::{Group, Layout};
pub(crate) use self::names::{matches_name, shell_word};
pub(crate) use self::raw_inputs::{InputColumn, RawInputs, RawNumber};
pub use self::request::DataOptions;
pub(crate) use self::request::{DataRequest, DataRequirements, DataSpec, Target};
pub(crate) use self::sampler::{Order, Position, Sampler};
pub use self::settings::{ClassCount, Decimal, Delimiter, Scaling};
pub(crate) use self::share::Share;
pub(crate) use self::sketch::non_items;
pub(crate) use self::stream::{BatchStream, ScoringBatch, ScoringInput};
pub use self::table::BadRecord;
pub(crate) use self::table::JsonReader;
#[cfg(feature = "parquet")]
pub(crate) use self::value::OutputType;
pub(crate) use self::value::key::MISSING_KEY;
#[cfg(feature = "parquet")]
pub(crate) use self::value::time::SECONDS_PER_DAY;
pub(crate) use self::value::{OwnedValue, Value};
