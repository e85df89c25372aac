//! What each format of table gives to the code that is common to all of them.

use crate::data::record::RowError;
use crate::data::text::row::RowChunk;
use crate::data::value::{RowValues, Structure};
use crate::error::{Location, Result};

/// A table file that is read row by row. Each format implements this trait.
pub(super) trait TableRows {
    fn advance(&mut self) -> Result<NextRow>;

    /// The current row. Valid after `advance` has returned [`NextRow::Row`].
    fn row(&self) -> &impl RowValues;

    /// Checks the current row for errors that depend on the schema.
    fn check(&self) -> Result<(), RowError> {
        Ok(())
    }

    fn location(&self) -> Location;
}

/// The rows of one chunk of a text file. Each thread that reads the file has a clone.
pub(super) trait ChunkRows: TableRows + Clone + Send + Sync + 'static {
    fn chunk(&mut self) -> &mut RowChunk;

    /// Checks the file as a whole, once the clones have read all its rows.
    fn check_file(&self) -> Result<()> {
        Ok(())
    }
}

/// What a table file has at its next row.
pub(super) enum NextRow {
    Row,
    /// A row with no value in it.
    Empty,
    Bad(RowError),
    End,
}

/// The names and structures of the columns that one file has.
pub(in crate::data) struct FileColumns {
    /// `None` for each column of a file without a header.
    pub names: Vec<Option<String>>,
    pub structures: Vec<Structure>,
    /// The location of the header, for messages.
    pub location: Location,
}
