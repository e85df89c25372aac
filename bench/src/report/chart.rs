//! Line charts as SVG that the page's style sheet colours. Each point tells its value on hover.

use maud::{Markup, html};

const WIDTH: f64 = 520.0;
const HEIGHT: f64 = 250.0;
const LEFT: f64 = 72.0;
const RIGHT: f64 = WIDTH - 26.0;
const TOP: f64 = 14.0;
const BOTTOM: f64 = HEIGHT - 26.0;
const MOST_TICKS: usize = 8;
const MOST_DOTS: usize = 32;
const COLOURS: usize = 9;

pub type Format = fn(f64) -> String;

pub struct Axis {
    /// Rising. The first and the last are the axis's ends.
    ticks: Vec<f64>,
    is_logarithmic: bool,
    format: Format,
}

pub struct Series {
    pub name: String,
    pub colour: usize,
    pub is_dashed: bool,
    pub points: Vec<(f64, f64)>,
}

/// A vertical line.
pub struct Mark {
    pub x: f64,
    pub class: &'static str,
    pub text: String,
}

impl Axis {
    /// From zero to a round number of `unit`s at or above every value.
    pub fn linear(values: impl Iterator<Item = f64>, unit: f64, format: Format) -> Self {
        let most = values.fold(unit, f64::max) / unit;
        let step = round_numbers().find(|step| 5.0 * step >= most).unwrap_or(most);
        Self::steps(most * unit, step * unit, format)
    }

    /// Between round numbers close around the finite values.
    pub fn spanning(values: impl Iterator<Item = f64>, format: Format) -> Self {
        let ranges = values.filter(|value| value.is_finite()).map(|value| (value, value));
        let range = ranges.reduce(|(least, most), (value, _)| (least.min(value), most.max(value)));
        let (least, most) = range.unwrap_or((0.0, 1.0));
        let span = (most - least).max(most.abs() * 1e-3).max(1e-3);
        let unit = libm::pow(10.0, libm::log10(span).floor() - 1.0);
        let step = round_numbers().map(|step| step * unit).find(|step| 5.0 * step >= span);
        let step = step.unwrap_or(span);
        let first = (least / step).floor();
        let steps = ((most / step).ceil() - first).clamp(1.0, MOST_TICKS as f64) as usize;
        let ticks = (0..=steps).map(|index| (first + index as f64) * step).collect();
        Self { ticks, is_logarithmic: false, format }
    }

    /// From zero, in steps that a clock would take.
    pub fn seconds(most: f64, format: Format) -> Self {
        let steps = [
            0.1, 0.5, 1.0, 2.0, 5.0, 10.0, 30.0, 60.0, 120.0, 300.0, 600.0, 1800.0, 3600.0, 7200.0,
            21_600.0, 43_200.0,
        ];
        let mut steps = steps.into_iter().chain(round_numbers().map(|days| days * 86_400.0));
        Self::steps(most, steps.find(|step| 6.0 * step >= most).unwrap_or(most), format)
    }

    fn steps(most: f64, step: f64, format: Format) -> Self {
        let steps = ((most / step - 1e-3).ceil() as usize).clamp(1, MOST_TICKS);
        Self {
            ticks: (0..=steps).map(|index| index as f64 * step).collect(),
            is_logarithmic: false,
            format,
        }
    }

    /// Around the positive values, at 1, 2 and 5 or at powers of ten.
    pub fn logarithmic(values: impl Iterator<Item = f64>, format: Format) -> Self {
        let range = range(values);
        let fine = Self::around(range, round_numbers().map(|tick| tick / 1e3), format);
        if fine.ticks.len() <= MOST_TICKS {
            fine
        } else {
            Self::powers(10.0, [range.0, range.1].into_iter(), format)
        }
    }

    /// Around the positive values, at powers of `base`.
    pub fn powers(base: f64, values: impl Iterator<Item = f64>, format: Format) -> Self {
        Self::around(
            range(values),
            std::iter::successors(Some(1.0), |tick| Some(tick * base)).take(40),
            format,
        )
    }

    fn around(
        (least, most): (f64, f64),
        candidates: impl Iterator<Item = f64>,
        format: Format,
    ) -> Self {
        let all: Vec<_> = candidates.collect();
        let first = all.partition_point(|&tick| tick <= least).clamp(1, all.len() - 1) - 1;
        let last = all.partition_point(|&tick| tick < most).clamp(first + 1, all.len() - 1);
        Self { ticks: all[first..=last].into(), is_logarithmic: true, format }
    }

    /// Where `value` lies between `start` and `end`.
    fn place(&self, value: f64, start: f64, end: f64) -> f64 {
        let (low, high) = (self.ticks[0], self.ticks[self.ticks.len() - 1]);
        let warp = |value| if self.is_logarithmic { libm::log(value) } else { value };
        let share = (warp(value.max(low).min(high)) - warp(low)) / (warp(high) - warp(low));
        (10.0 * (start + share * (end - start))).round() / 10.0
    }

    fn labelled_ticks(&self) -> impl Iterator<Item = (f64, String)> {
        // A round number needs no zeros after its point.
        let label = |tick| (self.format)(tick).replace(".00 ", " ").replace(".0 ", " ");
        self.ticks
            .iter()
            .step_by(self.ticks.len().div_ceil(MOST_TICKS + 1))
            .map(move |&tick| (tick, label(tick)))
    }
}

/// 1, 2, 5, 10, 20 and so on.
fn round_numbers() -> impl Iterator<Item = f64> {
    (0..18).flat_map(|power| [1, 2, 5].map(|digit| (digit * 10u64.pow(power)) as f64))
}

fn range(values: impl Iterator<Item = f64>) -> (f64, f64) {
    let ranges = values.filter(|value| *value > 0.0).map(|value| (value, value));
    ranges
        .reduce(|(least, most), (value, _)| (least.min(value), most.max(value)))
        .unwrap_or((1.0, 1.0))
}

pub fn xs(series: &[Series]) -> impl Iterator<Item = f64> {
    series.iter().flat_map(|series| &series.points).map(|point| point.0)
}

pub fn ys(series: &[Series]) -> impl Iterator<Item = f64> {
    series.iter().flat_map(|series| &series.points).map(|point| point.1)
}

pub fn chart(title: &str, x: &Axis, y: &Axis, series: &[Series], marks: &[Mark]) -> Markup {
    let (across, up) = (|value| x.place(value, LEFT, RIGHT), |value| y.place(value, BOTTOM, TOP));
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
                        @for &(at, value) in one.points.iter().filter(|_| one.points.len() <= MOST_DOTS) {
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
