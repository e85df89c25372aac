//! Line charts as SVG that the page's style sheet colours. A tooltip gives the value of a point.

use maud::{Markup, html};

use crate::axis::Axis;

// The size of the figure, and the edges of its plot area, in SVG units.
const WIDTH: f64 = 520.0;
const HEIGHT: f64 = 250.0;
const LEFT: f64 = 72.0;
const RIGHT: f64 = WIDTH - 26.0;
const TOP: f64 = 14.0;
const BOTTOM: f64 = HEIGHT - 26.0;
/// A series with more points than this is drawn as a line without dots.
const MAX_DOTS: usize = 32;
/// The number of colour classes, from `c0` on, that the style sheet defines.
const PALETTE_SIZE: usize = 9;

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
    let (svg_x, svg_y) =
        (|value| x.position(value, LEFT, RIGHT), |value| y.position(value, BOTTOM, TOP));
    let class = |series: &Series| {
        format!(
            "c{}{}",
            series.colour % PALETTE_SIZE,
            if series.is_dashed { " dashed" } else { "" }
        )
    };
    let polyline_points = |series: &Series| -> String {
        series.points.iter().map(|&(x, y)| format!("{},{} ", svg_x(x), svg_y(y))).collect()
    };
    html! {
        figure {
            figcaption { (title) }
            svg viewBox={ "0 0 " (WIDTH) " " (HEIGHT) } role="img" aria-label=(title) {
                @for (tick, label) in y.labelled_ticks() {
                    line.grid x1=(LEFT) x2=(RIGHT) y1=(svg_y(tick)) y2=(svg_y(tick)) {}
                    text x=(LEFT - 8.0) y=(svg_y(tick) + 4.0) text-anchor="end" { (label) }
                }
                @for (tick, label) in x.labelled_ticks() {
                    line.grid x1=(svg_x(tick)) x2=(svg_x(tick)) y1=(TOP) y2=(BOTTOM + 4.0) {}
                    text x=(svg_x(tick)) y=(BOTTOM + 18.0) text-anchor="middle" { (label) }
                }
                @for mark in marks {
                    g class={ "mark " (mark.class) } {
                        title { (mark.text) }
                        line x1=(svg_x(mark.x)) x2=(svg_x(mark.x)) y1=(TOP) y2=(BOTTOM) {}
                        path d={ "M" (svg_x(mark.x)) "," (TOP) " l-5,-9 h10 z" } {}
                    }
                }
                @for curve in series {
                    g class=(class(curve)) {
                        polyline points=(polyline_points(curve)) { title { (curve.name) } }
                        @for &(x_value, value) in curve.points.iter().filter(|_| curve.points.len() <= MAX_DOTS) {
                            circle cx=(svg_x(x_value)) cy=(svg_y(value)) r="2.5" {
                                title { (curve.name) " at " ((x.format)(x_value)) ": " ((y.format)(value)) }
                            }
                        }
                    }
                }
            }
            ul.legend { @for curve in series { li class=(class(curve)) { (curve.name) } } }
        }
    }
}
