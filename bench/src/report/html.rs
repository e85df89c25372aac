//! What all pages share. None has a script or loads anything, and the templates escape all text.

use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::Row;

pub fn document(title: &str, sections: Markup) -> String {
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'";
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { (title) }
                style { (PreEscaped(include_str!("page.css"))) }
            }
            body { h1 { (title) } (sections) }
        }
    };
    page.into_string()
}

pub fn table<'a, T: Row + 'a>(rows: impl IntoIterator<Item = &'a T>) -> Markup {
    html! {
        div.scroll { table.figures {
            tr { @for (heading, _) in T::COLUMNS { th { (heading) } } }
            @for row in rows { tr { @for cell in row.cells() { td { (cell) } } } }
        } }
    }
}
