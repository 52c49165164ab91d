//! Arm's `bfmmla`, which adds to 2 x 2 sums the products of two rows and two columns of two words each.

#![allow(clippy::needless_range_loop, reason = "these loops index several arrays of registers at once")]

use super::Product;
use pulp::cast;
use std::arch::aarch64::{
    float32x4_t, vaddq_f32, vdupq_n_f32, vzip1q_f32, vzip1q_f64, vzip2q_f32, vzip2q_f64,
};
use std::arch::{asm, is_aarch64_feature_detected};

/// The rows and the columns whose sums are in registers.
const SIDE: usize = 8;

/// Exists only on a processor that has the instruction.
#[derive(Clone, Copy)]
pub struct Bf16(());

impl Bf16 {
    pub fn try_new() -> Option<Self> {
        is_aarch64_feature_detected!("bf16").then_some(Self(()))
    }

    pub(super) fn multiply(self, mut product: Product) {
        for row in (0..product.rows).step_by(SIDE) {
            for column in (0..product.columns).step_by(SIDE) {
                // SAFETY: `try_new` found the feature.
                unsafe { square(&mut product, row, column) }
            }
        }
    }
}

#[inline(always)]
fn four((words, stride): (&[f32], usize), row: usize, column: usize) -> float32x4_t {
    cast(*words[row * stride + column..].first_chunk::<4>().expect("the sizes were checked"))
}

/// The first halves of two vectors, and the second halves.
#[inline]
#[target_feature(enable = "neon")]
fn zip_halves(a: float32x4_t, b: float32x4_t) -> [float32x4_t; 2] {
    cast([vzip1q_f64(cast(a), cast(b)), vzip2q_f64(cast(a), cast(b))])
}

#[target_feature(enable = "neon,bf16")]
fn square(product: &mut Product, row: usize, column: usize) {
    let mut sums = [[vdupq_n_f32(0.0); SIDE / 2]; SIDE / 2];
    for deep in (0..product.depth).step_by(4) {
        let mut rows = [[vdupq_n_f32(0.0); 2]; SIDE / 2];
        for i in 0..SIDE / 2 {
            rows[i] =
                zip_halves(four(product.left, row + 2 * i, deep), four(product.left, row + 2 * i + 1, deep));
        }
        for half in 0..2 {
            for j in 0..SIDE / 4 {
                let [upper, lower] =
                    [0, 1].map(|word| four(product.right, deep + 2 * half + word, column + 4 * j));
                let columns = [vzip1q_f32(upper, lower), vzip2q_f32(upper, lower)];
                for i in 0..SIDE {
                    // SAFETY: this function has the feature, and the instruction touches only these registers.
                    unsafe {
                        asm!(
                            "bfmmla {:v}.4s, {:v}.8h, {:v}.8h",
                            inout(vreg) sums[i / 2][2 * j + i % 2],
                            in(vreg) rows[i / 2][half],
                            in(vreg) columns[i % 2],
                            options(pure, nomem, nostack),
                        );
                    }
                }
            }
        }
    }
    for i in 0..SIDE {
        for j in 0..SIDE / 4 {
            let (mut own, (words, stride)) =
                (zip_halves(sums[i / 2][2 * j], sums[i / 2][2 * j + 1])[i % 2], &mut product.sums);
            if product.adds {
                own = vaddq_f32(own, four((words, *stride), row + i, column + 4 * j));
            }
            words[(row + i) * *stride + column + 4 * j..][..4].copy_from_slice(&cast::<_, [f32; 4]>(own));
        }
    }
}
