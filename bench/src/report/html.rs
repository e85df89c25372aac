//! Draws a benchmark's results as an HTML table.

use maud::{Markup, html};

use super::rows::TableRow;
use super::side_by_side::SideBySideTable;

pub fn table<'a, T: TableRow + 'a>(rows: impl IntoIterator<Item = &'a T>) -> Markup {
    html! {
        div.scroll { table.figures {
            tr { @for (heading, _) in T::COLUMNS { th { (heading) } } }
            @for row in rows { tr { @for cell in row.cells() { td { (cell) } } } }
        } }
    }
}

pub fn side_by_side(table: &SideBySideTable) -> Markup {
    html! {
        h3 { (table.caption) }
        div.scroll { table.figures {
            tr { @for (heading, _) in &table.columns { th { (heading) } } }
            @for row in &table.rows { tr { @for cell in row { td { (cell) } } } }
        } }
    }
}
