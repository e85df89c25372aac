//! Standardises the numbers of a row by their means and standard deviations.

use wide::f64x2;

use super::encoding::Moments;

/// Standardises two numbers at a time. Missing values come at random, so a branch for them would
/// often be mispredicted.
pub(super) struct Standardiser(Vec<MomentsPair>);

/// The [`Moments`] of two neighbouring numbers.
struct MomentsPair {
    mean: f64x2,
    std: f64x2,
    lowest: f64x2,
    highest: f64x2,
}

impl Standardiser {
    pub fn new(moments: &[Moments]) -> Self {
        let pair = |pair: &[Moments]| {
            let pair = [pair[0], pair[pair.len() - 1]];
            let ranges =
                pair.map(|moments| moments.range.unwrap_or([f64::NEG_INFINITY, f64::INFINITY]));
            MomentsPair {
                mean: pair.map(|moments| moments.mean).into(),
                std: pair.map(|moments| moments.std).into(),
                lowest: ranges.map(|[lowest, _]| lowest).into(),
                highest: ranges.map(|[_, highest]| highest).into(),
            }
        };
        Self(moments.chunks(2).map(pair).collect())
    }

    /// Standardises the little-endian `numbers` of one row, and appends them to `out`.
    #[inline]
    pub fn append(&self, numbers: &[[u8; 8]], out: &mut Vec<f32>) {
        let (pairs, last) = numbers.as_chunks::<2>();
        let standardise = |(pair, moments): (&[[u8; 8]; 2], &MomentsPair)| {
            moments.standardise(pair.map(f64::from_le_bytes))
        };
        out.extend(pairs.iter().zip(&self.0).flat_map(standardise));
        if let ([last], Some(moments)) = (last, self.0.last()) {
            out.push(standardise((&[*last; 2], moments))[0]);
        }
    }
}

impl MomentsPair {
    /// A missing value counts as the mean, and so does any value of a column that never varied.
    #[inline(always)]
    fn standardise(&self, numbers: [f64; 2]) -> [f32; 2] {
        let numbers = f64x2::from(numbers);
        let is_mean = numbers.is_nan() | self.std.simd_eq(f64x2::ZERO);
        let clamped = numbers.fast_max(self.lowest).fast_min(self.highest);
        let scaled = (clamped - self.mean) / self.std;
        (scaled & !is_mean).to_array().map(|number| number as f32)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_number_of_a_row_is_scaled_by_its_own_moments() {
        let moments = [
            Moments { mean: 1.0, std: 2.0, range: None },
            Moments { mean: 1.0, std: 0.0, range: None },
            Moments { mean: 5.0, std: 1.0, range: None },
            Moments { mean: 5.0, std: 1.0, range: Some([4.0, 8.0]) },
            Moments { mean: 5.0, std: 4.0, range: Some([4.0, 8.0]) },
        ];
        let numbers = [4.0, 9.0, f64::NAN, 20.0, -20.0].map(f64::to_le_bytes);
        for count in 0..=5 {
            let mut out = Vec::new();
            Standardiser::new(&moments[..count]).append(&numbers[..count], &mut out);
            assert_eq!(out, [1.5, 0.0, 0.0, 3.0, -0.25][..count]);
        }
    }
}
