//! Self-contained HTML pages with SVG line charts, for benchmark reports and training histories.
//!
//! **This crate has no public API.** It is published so that the `outrigger` command can be
//! installed, and any release may change any of it.
//!
//! A page has no script and loads nothing, and the templates escape all text.

mod axis;
mod chart;

use maud::{DOCTYPE, Markup, PreEscaped, html};

pub use axis::{Axis, Format};
pub use chart::{Mark, Series, chart, xs, ys};

/// Returns a whole HTML file: the style sheet, `title` as the heading, and then `sections`.
pub fn document(title: &str, sections: Markup) -> String {
    // The templates leave in characters such as U+202E, which reverses the text that follows it.
    let lines: Vec<String> = sections.0.split('\n').map(outrigger_text::escape).collect();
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
            body { h1 { (title) } (PreEscaped(lines.join("\n"))) }
        }
    };
    page.into_string()
}
