//! Draws a benchmark's results as an HTML table.

use maud::{Markup, html};

use super::rows::TableRow;

pub fn table<'a, T: TableRow + 'a>(rows: impl IntoIterator<Item = &'a T>) -> Markup {
    html! {
        div.scroll { table.figures {
            tr { @for (heading, _) in T::COLUMNS { th { (heading) } } }
            @for row in rows { tr { @for cell in row.cells() { td { (cell) } } } }
        } }
    }
}
