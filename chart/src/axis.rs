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
        let max_value = values.fold(unit, f64::max) / unit;
        let step = round_numbers().find(|step| 5.0 * step >= max_value).unwrap_or(max_value);
        Self::from_zero(max_value * unit, step * unit, format)
    }

    /// A linear axis between round numbers that closely enclose the finite values.
    pub fn spanning(values: impl Iterator<Item = f64>, format: Format) -> Self {
        let ranges = values.filter(|value| value.is_finite()).map(|value| (value, value));
        let range = ranges.reduce(|(min, max), (value, _)| (min.min(value), max.max(value)));
        let (min, max) = range.unwrap_or((0.0, 1.0));
        let span = (max - min).max(max.abs() * 1e-3).max(1e-3);
        let unit = libm::pow(10.0, libm::log10(span).floor() - 1.0);
        let step = round_numbers().map(|step| step * unit).find(|step| 5.0 * step >= span);
        let step = step.unwrap_or(span);
        let first = (min / step).floor();
        let steps = ((max / step).ceil() - first).clamp(1.0, MAX_TICKS as f64) as usize;
        let ticks = (0..=steps).map(|index| (first + index as f64) * step).collect();
        Self { ticks, is_logarithmic: false, format }
    }

    /// A time axis from zero to `max_value` seconds, with ticks at round seconds, minutes, hours or
    /// days.
    pub fn seconds(max_value: f64, format: Format) -> Self {
        let steps = [
            0.1, 0.5, 1.0, 2.0, 5.0, 10.0, 30.0, 60.0, 120.0, 300.0, 600.0, 1800.0, 3600.0, 7200.0,
            21_600.0, 43_200.0,
        ];
        let mut steps = steps.into_iter().chain(round_numbers().map(|days| days * 86_400.0));
        Self::from_zero(
            max_value,
            steps.find(|step| 6.0 * step >= max_value).unwrap_or(max_value),
            format,
        )
    }

    /// A linear axis from zero that reaches `max_value`, with a tick at every `step`.
    fn from_zero(max_value: f64, step: f64, format: Format) -> Self {
        let steps = ((max_value / step - 1e-3).ceil() as usize).clamp(1, MAX_TICKS);
        Self {
            ticks: (0..=steps).map(|index| index as f64 * step).collect(),
            is_logarithmic: false,
            format,
        }
    }

    /// A logarithmic axis around the positive values. The ticks are at 1, 2, 5, 10 and so on, or at
    /// powers of ten if that would give too many.
    pub fn logarithmic(values: impl Iterator<Item = f64>, format: Format) -> Self {
        let range = positive_range(values);
        let with_fine_ticks = Self::around(range, round_numbers().map(|tick| tick / 1e3), format);
        if with_fine_ticks.ticks.len() <= MAX_TICKS {
            with_fine_ticks
        } else {
            Self::powers(10.0, [range.0, range.1].into_iter(), format)
        }
    }

    /// A logarithmic axis around the positive values, with ticks at powers of `base`.
    pub fn powers(base: f64, values: impl Iterator<Item = f64>, format: Format) -> Self {
        Self::around(
            positive_range(values),
            std::iter::successors(Some(1.0), |tick| Some(tick * base)).take(40),
            format,
        )
    }

    /// A logarithmic axis whose ticks are the shortest run of the given `ticks` that encloses the
    /// range.
    fn around((min, max): (f64, f64), ticks: impl Iterator<Item = f64>, format: Format) -> Self {
        let ticks: Vec<_> = ticks.collect();
        let first = ticks.partition_point(|&tick| tick <= min).clamp(1, ticks.len() - 1) - 1;
        let last = ticks.partition_point(|&tick| tick < max).clamp(first + 1, ticks.len() - 1);
        Self { ticks: ticks[first..=last].into(), is_logarithmic: true, format }
    }

    /// Returns the coordinate of `value` on an axis that is drawn from `start` to `end`.
    pub(crate) fn position(&self, value: f64, start: f64, end: f64) -> f64 {
        let (low, high) = (self.ticks[0], self.ticks[self.ticks.len() - 1]);
        let to_scale = |value| if self.is_logarithmic { libm::log(value) } else { value };
        let fraction =
            (to_scale(value.max(low).min(high)) - to_scale(low)) / (to_scale(high) - to_scale(low));
        (10.0 * (start + fraction * (end - start))).round() / 10.0
    }

    /// Returns the ticks that are drawn, each with its text. A crowded axis skips some ticks.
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
fn positive_range(values: impl Iterator<Item = f64>) -> (f64, f64) {
    let ranges = values.filter(|value| *value > 0.0).map(|value| (value, value));
    ranges.reduce(|(min, max), (value, _)| (min.min(value), max.max(value))).unwrap_or((1.0, 1.0))
}
