//! Records many durations in constant memory, and computes their percentiles.

use std::f64::consts::FRAC_1_SQRT_2;
use std::time::Duration;

use hdrhistogram::Histogram;
use serde::{Deserialize, Serialize};

/// One day in nanoseconds. A fixed range keeps a histogram from reallocating during a measurement.
const MAX_NANOS: u64 = 86_400_000_000_000;

/// A histogram of durations, such as round trips or steps.
#[derive(Clone)]
pub struct DurationHistogram(Histogram<u64>);

/// Pairs of a duration in nanoseconds and its count: the form in which a histogram is sent.
pub type HistogramBins = Vec<(u64, u32)>;

/// A summary of measured durations, in microseconds. All fields are zero if there were no samples.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
#[allow(missing_docs, reason = "`p999` is the 99.9th percentile, and so on")]
pub struct Percentiles {
    pub samples: u64,
    pub min_us: f64,
    pub mean_us: f64,
    pub p50_us: f64,
    pub p90_us: f64,
    pub p99_us: f64,
    pub p999_us: f64,
    pub p9999_us: f64,
    pub max_us: f64,
    /// Pairs of a percentile and its duration, for charts. The percentiles approach 100 as closely
    /// as the number of samples allows.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub curve: Vec<(f64, f64)>,
}

impl DurationHistogram {
    /// An empty histogram that is exact to one part in a thousand.
    pub fn fine() -> Self {
        Self(Histogram::new_with_bounds(1, MAX_NANOS, 3).expect("the bounds are constants"))
    }

    /// An empty histogram that is exact to one part in a hundred or half a microsecond, and takes a
    /// tenth of the memory of a fine one.
    pub fn coarse() -> Self {
        Self(Histogram::new_with_bounds(512, MAX_NANOS, 2).expect("the bounds are constants"))
    }

    pub fn record(&mut self, time: Duration) {
        self.0.saturating_record(u64::try_from(time.as_nanos()).unwrap_or(MAX_NANOS));
    }

    pub fn add(&mut self, bins: &HistogramBins) {
        for &(nanoseconds, count) in bins.iter().filter(|(_, count)| *count > 0) {
            self.0.saturating_record_n(nanoseconds, count.into());
        }
    }

    /// Returns the recorded bins, and empties the histogram.
    pub fn take(&mut self) -> HistogramBins {
        let count = |count| u32::try_from(count).unwrap_or(u32::MAX);
        let bins = self.0.iter_recorded();
        let bins = bins.map(|bin| (bin.value_iterated_to(), count(bin.count_at_value()))).collect();
        self.0.reset();
        bins
    }

    pub fn percentiles(&self) -> Percentiles {
        if self.0.is_empty() {
            return Percentiles::default();
        }
        Percentiles {
            samples: self.0.len(),
            min_us: self.micros_at(0.0),
            mean_us: self.0.mean().round() / 1e3,
            p50_us: self.micros_at(0.5),
            p90_us: self.micros_at(0.9),
            p99_us: self.micros_at(0.99),
            p999_us: self.micros_at(0.999),
            p9999_us: self.micros_at(0.9999),
            max_us: self.micros_at(1.0),
            curve: Vec::new(),
        }
    }

    pub fn percentiles_with_curve(&self) -> Percentiles {
        let mut curve = Vec::new();
        // `tail` is the share of the samples that lie above a point. It halves every two points.
        let mut tail = 1.0;
        while tail * self.0.len() as f64 > FRAC_1_SQRT_2 {
            let percentile = ((1.0 - tail) * 1e12).round() / 1e10;
            curve.push((percentile, self.micros_at(1.0 - tail / 1.000_001)));
            tail *= FRAC_1_SQRT_2;
        }
        Percentiles { curve, ..self.percentiles() }
    }

    /// The duration at `quantile`, in microseconds.
    fn micros_at(&self, quantile: f64) -> f64 {
        self.0.value_at_quantile(quantile) as f64 / 1e3
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_are_exact_to_a_thousandth_also_after_crossing_the_network() {
        let (mut sender, mut receiver) = (DurationHistogram::fine(), DurationHistogram::fine());
        for micros in 1..=20_000 {
            sender.record(Duration::from_micros(micros));
        }
        receiver.add(&sender.take());
        assert_eq!(sender.percentiles().samples, 0);

        let got = receiver.percentiles_with_curve();
        let (first, last) = (got.curve[0], got.curve[got.curve.len() - 1]);
        assert_eq!((got.samples, first.0), (20_000, 0.0));
        for (found, expected) in [
            (got.min_us, 1.0),
            (got.mean_us, 10_000.5),
            (got.p50_us, 10_000.0),
            (got.p90_us, 18_000.0),
            (got.p99_us, 19_800.0),
            (got.p999_us, 19_980.0),
            (got.p9999_us, 19_998.0),
            (got.max_us, 20_000.0),
            (last.1, 20_000.0),
        ] {
            assert!((found / expected - 1.0).abs() < 1e-3, "{found} for {expected}");
        }
    }
}
