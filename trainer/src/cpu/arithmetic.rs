//! Finds out whether this host rounds as the hosts with AVX2 do, and so would give a job's bits.

use pulp::{Simd, WithSimd};

use super::matrix::{Matrix, MatrixMut};

/// Names the way in which this host rounds. Jobs store the name, so the names never change.
pub(crate) fn name() -> String {
    match [are_products_fused(), pulp::Arch::new().dispatch(AreTransformsFused)] {
        [true, true] => "fused multiply-add".into(),
        [false, false] => "no fused multiply-add".into(),
        _ => "partly fused multiply-add".into(),
    }
}

/// The square of this factor is `1 + 2⁻¹¹ + 2⁻²⁴`. Only a fused multiply-add keeps the last term.
const FACTOR: f32 = 1.0 + 1.0 / 4096.0;
const ROUNDED_SQUARE: f32 = 1.0 + 1.0 / 2048.0;

fn are_products_fused() -> bool {
    // The factors are large enough to reach `gemm`'s main kernel.
    let left = [-ROUNDED_SQUARE, FACTOR, 0.0].repeat(32);
    let right = [[1.0; 32], [FACTOR; 32], [0.0; 32]];
    let mut product = [0.0; 32 * 32];
    MatrixMut::new(&mut product, 32)
        .multiply(Matrix::new(&left, 32), Matrix::new(right.as_flattened(), 3));
    product.iter().all(|&value| value != 0.0)
}

/// Tries the instruction that the transforms of Winograd's method use.
struct AreTransformsFused;

impl WithSimd for AreTransformsFused {
    type Output = bool;

    fn with_simd<S: Simd>(self, simd: S) -> bool {
        let [factor, term] = [FACTOR, -ROUNDED_SQUARE].map(|value| simd.splat_f32s(value));
        simd.reduce_sum_f32s(simd.mul_add_e_f32s(factor, factor, term)) != 0.0
    }
}

#[cfg(all(test, target_arch = "x86_64"))]
mod tests {
    use super::*;

    /// The digest is that of AVX2 and of AVX-512. `ci/processors` compares the two in whole jobs.
    #[test]
    fn products_of_every_shape_have_the_same_bits_on_all_processors_with_avx2() {
        if !is_x86_feature_detected!("avx2") {
            return eprintln!("SKIPPED: this processor has no AVX2");
        }
        assert_eq!(name(), "fused multiply-add");
        let values = Vec::from_iter((0..70 * 2100u32).map(|index| {
            index.wrapping_mul(0x9e37_79b9) as i32 as f32 / (1u32 << (20 + index % 11)) as f32
        }));
        let factor = |rows: usize, columns: usize, is_transposed: bool| match is_transposed {
            true => Matrix::new(&values[..rows * columns], columns).transposed(),
            false => Matrix::new(&values[..rows * columns], rows),
        };
        let mut digest = blake3::Hasher::new();
        for [rows, columns] in [[1, 1], [1, 70], [70, 1], [7, 9], [16, 16], [17, 16], [70, 67]] {
            for (depth, form) in
                [1, 2, 3, 31, 513, 2100].into_iter().flat_map(|it| [it; 8].into_iter().zip(0..))
            {
                let mut product = values[..rows * columns].to_vec();
                let (left, right) =
                    (factor(rows, depth, form & 1 > 0), factor(depth, columns, form & 2 > 0));
                MatrixMut::new(&mut product, rows).adding(form & 4 > 0).multiply(left, right);
                digest.update(bytemuck::cast_slice(&product));
            }
        }
        assert_eq!(&digest.finalize().to_hex()[..16], "1032b4cf3dc3e5d1");
    }
}
