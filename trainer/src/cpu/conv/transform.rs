//! The small matrices of Winograd's method, and their product with a square of vectors.

use std::array;

use pulp::{Simd, WithSimd};

/// A number of values that the SIMD width of every host divides.
pub(super) const LANES: usize = 16;
/// The number of outputs along each side of a tile.
pub(super) const TILE: usize = 4;

/// Turns a square of `FROM` × `FROM` vectors `X` into one of `TO` × `TO`: `M X Mᵀ`.
#[derive(Clone, Copy)]
pub(super) struct Transform<const FROM: usize, const TO: usize>([[f32; FROM]; TO]);

/// The three transforms of Winograd's method. The convolution of a tile is `outputs(filters(g) ×
/// inputs(d))`, multiplied elementwise. `SPAN` is `SIZE + TILE − 1`.
pub(super) struct Transforms<const SIZE: usize, const SPAN: usize> {
    pub inputs: Transform<SPAN, SPAN>,
    pub filters: Transform<SIZE, SPAN>,
    pub outputs: Transform<SPAN, TILE>,
}

impl<const SIZE: usize, const SPAN: usize> Transforms<SIZE, SPAN> {
    /// Toom and Cook's construction: polynomials are evaluated at some points and at infinity,
    /// multiplied there, and interpolated. Points near 1 and −1 lose the fewest digits.
    pub fn new() -> Self {
        let points = &[0.0f64, 1.0, -1.0, 2.0, -0.5, -2.0, 0.5][..SPAN - 1];
        let other_points = |position: usize| {
            (0..SPAN - 1).filter(move |&other| other != position).map(|other| points[other])
        };
        // The position after the last point stands for infinity, where a polynomial of `len`
        // coefficients evaluates to its leading coefficient.
        let power = |position: usize, exponent: usize, len: usize| match points.get(position) {
            Some(point) => std::iter::repeat_n(point, exponent).product(),
            None => f64::from(exponent + 1 == len),
        };
        // The denominator of the position's Lagrange polynomial.
        let scale = |position: usize| {
            points
                .get(position)
                .map_or(1.0, |point| other_points(position).map(|other| point - other).product())
        };
        // The coefficients of the polynomial whose roots are the other points.
        let vanishing_polynomial = |position: usize| {
            let one: [f64; SPAN] = array::from_fn(|degree| f64::from(degree == 0));
            other_points(position).fold(one, |factor, root| {
                array::from_fn(|degree| {
                    degree.checked_sub(1).map_or(0.0, |lower| factor[lower]) - root * factor[degree]
                })
            })
        };
        Self {
            inputs: Transform::from_fn(|position, degree| vanishing_polynomial(position)[degree]),
            filters: Transform::from_fn(|position, tap| {
                power(position, tap, SIZE) / scale(position)
            }),
            outputs: Transform::from_fn(|output, position| power(position, output, TILE)),
        }
    }
}

impl<const FROM: usize, const TO: usize> Transform<FROM, TO> {
    fn from_fn(entry: impl Fn(usize, usize) -> f64) -> Self {
        Self(array::from_fn(|row| array::from_fn(|column| entry(row, column) as f32)))
    }

    /// Returns the transform that takes the gradient of this transform's result back to its source.
    pub fn transposed(&self) -> Transform<TO, FROM> {
        Transform::from_fn(|row, column| self.0[column][row].into())
    }

    /// Applies the transform to vectors of `len` values, a multiple of `LANES`. `source` gives the
    /// input vector at a row and column, or `None` for zeros. `offset` gives the offset in `target`
    /// of the output vector at a row and column, or `None` to discard that vector. With `ADDS`, the
    /// output is added to `target` instead of overwriting it.
    #[inline(always)]
    pub fn apply<'a, const ADDS: bool>(
        &self,
        len: usize,
        source: impl Fn(usize, usize) -> Option<&'a [f32]>,
        target: &mut [f32],
        offset: impl Fn(usize, usize) -> Option<usize>,
    ) {
        pulp::Arch::new().dispatch(TransformCall::<FROM, TO, ADDS> {
            matrix: &self.0,
            len,
            sources: array::from_fn(|row| {
                array::from_fn(|column| source(row, column).unwrap_or_default())
            }),
            offsets: array::from_fn(|row| {
                array::from_fn(|column| offset(row, column).unwrap_or(target.len()))
            }),
            target,
        });
    }
}

/// The arguments of one [`Transform::apply`], for `pulp` to dispatch. An empty source stands for
/// zeros, and an output whose offset is the target's end is discarded.
struct TransformCall<'a, const FROM: usize, const TO: usize, const ADDS: bool> {
    matrix: &'a [[f32; FROM]; TO],
    len: usize,
    sources: [[&'a [f32]; FROM]; FROM],
    offsets: [[usize; TO]; TO],
    target: &'a mut [f32],
}

impl<const FROM: usize, const TO: usize, const ADDS: bool> WithSimd
    for TransformCall<'_, FROM, TO, ADDS>
{
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let (zero, lanes) = (simd.splat_f32s(0.0), size_of::<S::f32s>() / size_of::<f32>());
        for start in (0..self.len).step_by(lanes) {
            // First compute `M X`, and then multiply that by `Mᵀ`.
            let mut left_product = [[zero; FROM]; TO];
            for column in 0..FROM {
                let mut vectors = [zero; FROM];
                for (vector, sources) in vectors.iter_mut().zip(&self.sources) {
                    if let Some(values) = sources[column].get(start..start + lanes) {
                        *vector = bytemuck::pod_read_unaligned(bytemuck::cast_slice(values));
                    }
                }
                for (left_product, factors) in left_product.iter_mut().zip(self.matrix) {
                    left_product[column] = linear_combination(simd, factors, &vectors);
                }
            }
            for (left_product, offsets) in left_product.iter().zip(&self.offsets) {
                for (factors, offset) in self.matrix.iter().zip(offsets) {
                    if let Some(values) =
                        self.target.get_mut(offset + start..offset + start + lanes)
                    {
                        let (bytes, mut vector) = (
                            bytemuck::cast_slice_mut(values),
                            linear_combination(simd, factors, left_product),
                        );
                        if ADDS {
                            vector = simd.add_f32s(vector, bytemuck::pod_read_unaligned(bytes));
                        }
                        bytes.copy_from_slice(bytemuck::bytes_of(&vector));
                    }
                }
            }
        }
    }
}

#[inline(always)]
fn linear_combination<S: Simd, const N: usize>(
    simd: S,
    factors: &[f32; N],
    vectors: &[S::f32s; N],
) -> S::f32s {
    let mut sum = simd.mul_f32s(simd.splat_f32s(factors[0]), vectors[0]);
    for term in 1..N {
        sum = simd.mul_add_e_f32s(simd.splat_f32s(factors[term]), vectors[term], sum);
    }
    sum
}
