//! Chooses the ticks of a chart's axis, and maps values to positions along the axis.

const MAX_TICKS: usize = 8;

/// Turns a value into the text of a tick or a tooltip.
pub type Format = fn(f64) -> String;

/// One axis of a chart: its range, its ticks and how values along it are written.
pub struct Axis {
    /// The ticks in ascending order. The first and the last are the ends of the axis.
    ticks: Vec<f64>,
    is_logarithmic: bool,
    pub(crate) format: Format,
}

impl Axis {
    /// A linear axis from zero to a round number of `unit`s at or above every value.
    pub fn linear(values: impl Iterator<Item = f64>, unit: f64, format: Format) -> Self {
        let most = values.fold(unit, f64::max) / unit;
        let step = round_numbers().find(|step| 5.0 * step >= most).unwrap_or(most);
        Self::steps(most * unit, step * unit, format)
    }

    /// A linear axis between round numbers that closely enclose the finite values.
    pub fn spanning(values: impl Iterator<Item = f64>, format: Format) -> Self {
        let ranges = values.filter(|value| value.is_finite()).map(|value| (value, value));
        let range = ranges.reduce(|(least, most), (value, _)| (least.min(value), most.max(value)));
        let (least, most) = range.unwrap_or((0.0, 1.0));
        let span = (most - least).max(most.abs() * 1e-3).max(1e-3);
        let unit = libm::pow(10.0, libm::log10(span).floor() - 1.0);
        let step = round_numbers().map(|step| step * unit).find(|step| 5.0 * step >= span);
        let step = step.unwrap_or(span);
        let first = (least / step).floor();
        let steps = ((most / step).ceil() - first).clamp(1.0, MAX_TICKS as f64) as usize;
        let ticks = (0..=steps).map(|index| (first + index as f64) * step).collect();
        Self { ticks, is_logarithmic: false, format }
    }

    /// A time axis from zero to `most` seconds, with ticks at round seconds, minutes, hours or days.
    pub fn seconds(most: f64, format: Format) -> Self {
        let steps = [
            0.1, 0.5, 1.0, 2.0, 5.0, 10.0, 30.0, 60.0, 120.0, 300.0, 600.0, 1800.0, 3600.0, 7200.0,
            21_600.0, 43_200.0,
        ];
        let mut steps = steps.into_iter().chain(round_numbers().map(|days| days * 86_400.0));
        Self::steps(most, steps.find(|step| 6.0 * step >= most).unwrap_or(most), format)
    }

    fn steps(most: f64, step: f64, format: Format) -> Self {
        let steps = ((most / step - 1e-3).ceil() as usize).clamp(1, MAX_TICKS);
        Self {
            ticks: (0..=steps).map(|index| index as f64 * step).collect(),
            is_logarithmic: false,
            format,
        }
    }

    /// A logarithmic axis around the positive values. The ticks are at 1, 2, 5, 10 and so on, or at
    /// powers of ten if that would give too many.
    pub fn logarithmic(values: impl Iterator<Item = f64>, format: Format) -> Self {
        let range = range(values);
        let fine = Self::around(range, round_numbers().map(|tick| tick / 1e3), format);
        if fine.ticks.len() <= MAX_TICKS {
            fine
        } else {
            Self::powers(10.0, [range.0, range.1].into_iter(), format)
        }
    }

    /// A logarithmic axis around the positive values, with ticks at powers of `base`.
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

    /// Returns the coordinate of `value` on an axis that is drawn from `start` to `end`.
    pub(crate) fn position(&self, value: f64, start: f64, end: f64) -> f64 {
        let (low, high) = (self.ticks[0], self.ticks[self.ticks.len() - 1]);
        let warp = |value| if self.is_logarithmic { libm::log(value) } else { value };
        let share = (warp(value.max(low).min(high)) - warp(low)) / (warp(high) - warp(low));
        (10.0 * (start + share * (end - start))).round() / 10.0
    }

    pub(crate) fn labelled_ticks(&self) -> impl Iterator<Item = (f64, String)> {
        // A round number needs no zeros after its point.
        let label = |tick| (self.format)(tick).replace(".00 ", " ").replace(".0 ", " ");
        self.ticks
            .iter()
            .step_by(self.ticks.len().div_ceil(MAX_TICKS + 1))
            .map(move |&tick| (tick, label(tick)))
    }
}

/// 1, 2, 5, 10, 20 and so on.
fn round_numbers() -> impl Iterator<Item = f64> {
    (0..18).flat_map(|power| [1, 2, 5].map(|digit| (digit * 10u64.pow(power)) as f64))
}

/// Returns the smallest and the largest positive value.
fn range(values: impl Iterator<Item = f64>) -> (f64, f64) {
    let ranges = values.filter(|value| *value > 0.0).map(|value| (value, value));
    ranges
        .reduce(|(least, most), (value, _)| (least.min(value), most.max(value)))
        .unwrap_or((1.0, 1.0))
}
