//! Saves, reads and compares results, and presents them as table rows or as a web page.

mod compare;
mod curves;
pub mod files;
mod html;
mod page;
mod read;
mod results;
mod rows;
mod side_by_side;
mod soak;

pub use crate::context::RunContext;
pub use compare::{Comparison, FigureChange, Thresholds, compare};
pub use results::{Measurement, Report, Results};
pub use rows::{Headline, TableRow, headline};
pub use side_by_side::{SideBySide, SideBySideTable};
