//! Matrix instructions. They multiply blocks of words that each hold two bf16, neighbours along the depth.

#[cfg(target_arch = "x86_64")]
pub mod amx;
#[cfg(target_arch = "aarch64")]
pub mod arm;

use std::marker::PhantomData;

/// The most rows and columns of a block.
pub const BLOCK_SIDE: usize = 2 * STEP;
/// What those and its depth are multiples of.
pub const STEP: usize = 16;

#[derive(Clone, Copy)]
pub enum MatrixUnit {
    #[cfg(target_arch = "x86_64")]
    Amx(amx::Amx),
    #[cfg(target_arch = "aarch64")]
    Arm(arm::Bf16),
    Imitated,
}

/// `sums = left x right`, or with `adds` `+=`. Each comes with the distance from one of its rows to the next.
pub struct Product<'a> {
    pub sums: (&'a mut [f32], usize),
    pub left: (&'a [f32], usize),
    pub right: (&'a [f32], usize),
    pub rows: usize,
    pub columns: usize,
    pub depth: usize,
    pub adds: bool,
}

/// A unit that this thread has set up. A thread must not have two.
pub struct Engaged(MatrixUnit, PhantomData<*const ()>);

impl MatrixUnit {
    pub fn engage(self) -> Engaged {
        #[cfg(target_arch = "x86_64")]
        if let Self::Amx(amx) = self {
            amx.configure();
        }
        Engaged(self, PhantomData)
    }
}

impl Drop for Engaged {
    fn drop(&mut self) {
        #[cfg(target_arch = "x86_64")]
        if let MatrixUnit::Amx(amx) = self.0 {
            amx.release();
        }
    }
}

impl Engaged {
    /// It calls `meanwhile` at even times.
    pub fn multiply(&self, product: Product, mut meanwhile: impl FnMut()) {
        let Product { ref sums, left, right, rows, columns, depth, .. } = product;
        let holds = |(words, stride): (&[f32], usize), rows: usize, width: usize| {
            (rows - 1) * stride + width <= words.len()
        };
        assert!(
            [rows, columns].iter().all(|side| [STEP, BLOCK_SIDE].contains(side))
                && depth > 0
                && depth.is_multiple_of(STEP)
        );
        assert!(
            holds((sums.0, sums.1), rows, columns)
                && holds(left, rows, depth)
                && holds(right, depth, columns)
        );
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            // SAFETY: the sizes were checked above, and this thread has configured the tiles.
            MatrixUnit::Amx(amx) => unsafe { amx.multiply(product, meanwhile) },
            #[cfg(target_arch = "aarch64")]
            MatrixUnit::Arm(arm) => {
                meanwhile();
                arm.multiply(product);
            }
            MatrixUnit::Imitated => {
                meanwhile();
                imitate(product);
            }
        }
    }
}

/// The dot product of two words' pairs.
#[inline(always)]
pub fn pair_product(a: f32, b: f32) -> f32 {
    let [a, b] = [a, b].map(|pair| [pair.to_bits() << 16, pair.to_bits() & 0xffff_0000].map(f32::from_bits));
    a[0] * b[0] + a[1] * b[1]
}

fn imitate(Product { sums, left, right, rows, columns, depth, adds }: Product) {
    for row in 0..rows {
        let own = &mut sums.0[row * sums.1..][..columns];
        if !adds {
            own.fill(0.0);
        }
        for (word, others) in left.0[row * left.1..][..depth].iter().zip(right.0.chunks(right.1)) {
            own.iter_mut().zip(others).for_each(|(sum, other)| *sum += pair_product(*word, *other));
        }
    }
}
