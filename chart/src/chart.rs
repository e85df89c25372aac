//! Line charts as SVG that the page's style sheet colours. A tooltip gives the value of a point.

use maud::{Markup, html};

use crate::axis::Axis;

const WIDTH: f64 = 520.0;
const HEIGHT: f64 = 250.0;
const LEFT: f64 = 72.0;
const RIGHT: f64 = WIDTH - 26.0;
const TOP: f64 = 14.0;
const BOTTOM: f64 = HEIGHT - 26.0;
/// A series with more points than this is drawn as a line without dots.
const MAX_DOTS: usize = 32;
const COLOURS: usize = 9;

/// One line of a chart.
pub struct Series {
    /// The name in the legend and in tooltips.
    pub name: String,
    /// An index into the style sheet's palette, which wraps around.
    pub colour: usize,
    /// Whether the line is dashed.
    pub is_dashed: bool,
    /// The x and y values, in the order in which the line joins them.
    pub points: Vec<(f64, f64)>,
}

/// A vertical line that marks an event on a chart.
pub struct Mark {
    /// The x value of the event.
    pub x: f64,
    /// The CSS class that colours the line, such as `degraded` or `failed`.
    pub class: &'static str,
    /// The tooltip.
    pub text: String,
}

/// Returns the x value of every point of every series.
pub fn xs(series: &[Series]) -> impl Iterator<Item = f64> {
    series.iter().flat_map(|series| &series.points).map(|point| point.0)
}

/// Returns the y value of every point of every series.
pub fn ys(series: &[Series]) -> impl Iterator<Item = f64> {
    series.iter().flat_map(|series| &series.points).map(|point| point.1)
}

/// Draws `series` and `marks` as a figure with a caption and a legend.
pub fn chart(title: &str, x: &Axis, y: &Axis, series: &[Series], marks: &[Mark]) -> Markup {
    let (across, up) =
        (|value| x.position(value, LEFT, RIGHT), |value| y.position(value, BOTTOM, TOP));
    let class = |series: &Series| {
        format!("c{}{}", series.colour % COLOURS, if series.is_dashed { " dashed" } else { "" })
    };
    let path = |series: &Series| -> String {
        series.points.iter().map(|&(x, y)| format!("{},{} ", across(x), up(y))).collect()
    };
    html! {
        figure {
            figcaption { (title) }
            svg viewBox={ "0 0 " (WIDTH) " " (HEIGHT) } role="img" aria-label=(title) {
                @for (tick, label) in y.labelled_ticks() {
                    line.grid x1=(LEFT) x2=(RIGHT) y1=(up(tick)) y2=(up(tick)) {}
                    text x=(LEFT - 8.0) y=(up(tick) + 4.0) text-anchor="end" { (label) }
                }
                @for (tick, label) in x.labelled_ticks() {
                    line.grid x1=(across(tick)) x2=(across(tick)) y1=(TOP) y2=(BOTTOM + 4.0) {}
                    text x=(across(tick)) y=(BOTTOM + 18.0) text-anchor="middle" { (label) }
                }
                @for mark in marks {
                    g class={ "mark " (mark.class) } {
                        title { (mark.text) }
                        line x1=(across(mark.x)) x2=(across(mark.x)) y1=(TOP) y2=(BOTTOM) {}
                        path d={ "M" (across(mark.x)) "," (TOP) " l-5,-9 h10 z" } {}
                    }
                }
                @for one in series {
                    g class=(class(one)) {
                        polyline points=(path(one)) { title { (one.name) } }
                        @for &(at, value) in one.points.iter().filter(|_| one.points.len() <= MAX_DOTS) {
                            circle cx=(across(at)) cy=(up(value)) r="2.5" {
                                title { (one.name) " at " ((x.format)(at)) ": " ((y.format)(value)) }
                            }
                        }
                    }
                }
            }
            ul.legend { @for one in series { li class=(class(one)) { (one.name) } } }
        }
    }
}
