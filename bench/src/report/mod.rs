//! Saves, reads and compares results, and presents them as table rows or as a web page.

mod compare;
mod curves;
pub mod files;
mod html;
mod page;
mod read;
mod results;
mod rows;
mod soak;

pub use crate::context::Context;
pub use compare::{Change, Comparison, Thresholds, compare};
pub use results::{Report, Results};
pub use rows::{Headline, Row, headline};
