//! From the user's files to batches.
//!
//! ```text
//! files → table | libsvm | pictures | generated → record → cache → sampler → batch
//!       ↘ infer → schema                          ↘ survey → encoding ↗
//! ```
//!
//! Every line is checked and cached before the first step, so bad data costs no training. Each rank
//! reads all the files, and so finds the same faults, but keeps only its own share.

mod ahead;
mod batch;
mod bytes;
mod cache;
mod cell;
mod classes;
mod continuing;
mod dataset;
mod encoding;
mod files;
mod generated;
mod guard;
mod infer;
mod layout;
mod libsvm;
mod number;
mod pictures;
mod readers;
mod reading;
mod record;
mod request;
mod roles;
mod row;
mod sampler;
mod schema;
mod sketch;
mod stream;
mod survey;
mod table;
#[cfg(test)]
mod tests;
mod text;
mod values;
mod walk;

pub(crate) use self::batch::Batch;
pub(crate) use self::dataset::{Dataset, Share};
pub(crate) use self::encoding::Encoding;
pub(crate) use self::files::Files;
pub(crate) use self::layout::{Group, Layout};
pub use self::request::DataOptions;
pub(crate) use self::request::{DataSpec, Needs, Request, Target};
pub(crate) use self::sampler::{Order, Position, Sampler};
pub(crate) use self::stream::Stream;
pub use self::values::{Decimal, Delimiter, Scaling};
