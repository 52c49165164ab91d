//! Intel's AMX, in assembly, as stable Rust has no intrinsics for it. The compiler never uses its eight registers.

use super::{Product, STEP};
use raw_cpuid::CpuId;
use std::arch::asm;
use std::sync::LazyLock;

/// Exists only in a process that may use AMX for bf16.
#[derive(Clone, Copy)]
pub struct Amx(());

/// What `ldtilecfg` reads.
#[repr(C, align(64))]
struct Shapes {
    palette: [u8; 16],
    row_bytes: [u16; 16],
    rows: [u8; 16],
}

/// Eight tiles of 16 rows by 16 words.
static SHAPES: Shapes = {
    let (mut shapes, mut tile) = (Shapes { palette: [0; 16], row_bytes: [0; 16], rows: [0; 16] }, 0);
    shapes.palette[0] = 1;
    while tile < 8 {
        (shapes.row_bytes[tile], shapes.rows[tile]) = (4 * STEP as u16, STEP as u8);
        tile += 1;
    }
    shapes
};

/// Linux gives a process room to save the tiles only if it asks.
#[cfg(target_os = "linux")]
fn is_permitted() -> bool {
    const ARCH_REQ_XCOMP_PERM: libc::c_long = 0x1023;
    const XFEATURE_XTILEDATA: libc::c_long = 18;
    // SAFETY: the call takes no pointer.
    unsafe { libc::syscall(libc::SYS_arch_prctl, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA) == 0 }
}

#[cfg(not(target_os = "linux"))]
fn is_permitted() -> bool {
    false
}

impl Amx {
    pub fn try_new() -> Option<Self> {
        static IS_USABLE: LazyLock<bool> = LazyLock::new(|| {
            let features = CpuId::new().get_extended_feature_info();
            features.is_some_and(|features| features.has_amx_tile() && features.has_amx_bf16())
                && is_permitted()
        });
        IS_USABLE.then_some(Self(()))
    }

    pub(super) fn configure(self) {
        // SAFETY: `try_new` found the instruction, which reads these 64 bytes.
        unsafe { asm!("ldtilecfg [{}]", in(reg) &SHAPES, options(nostack, readonly)) }
    }

    /// Spares the system saving the tiles at each switch of threads.
    pub(super) fn release(self) {
        // SAFETY: `try_new` found the instruction.
        unsafe { asm!("tilerelease", options(nostack, nomem)) }
    }

    /// # Safety
    ///
    /// The tiles must be configured, and the matrices must have the product's sizes.
    pub(super) unsafe fn multiply(self, product: Product, meanwhile: impl FnMut()) {
        // SAFETY: the caller vouches for both.
        unsafe {
            match (product.rows > STEP, product.columns > STEP) {
                (true, true) => block::<true, true>(product, meanwhile),
                (true, false) => block::<true, false>(product, meanwhile),
                (false, true) => block::<false, true>(product, meanwhile),
                (false, false) => block::<false, false>(product, meanwhile),
            }
        }
    }
}

/// Tiles 0 and 1 have the upper and lower sums, 2 and 3 those to their right; 4 and 5 the left side, and 6 and 7 the right.
#[inline(always)]
unsafe fn block<const TALL: bool, const WIDE: bool>(
    Product { sums, left, right, depth, adds, .. }: Product,
    mut meanwhile: impl FnMut(),
) {
    let (sums, left, right) =
        ((sums.0.as_mut_ptr(), sums.1), (left.0.as_ptr(), left.1), (right.0.as_ptr(), right.1));
    macro_rules! when {
        ($exists:expr, $instruction:literal $(, $matrix:ident[$row:expr, $column:expr])?) => {
            if $exists {
                asm!($instruction, $(in(reg) $matrix.0.add($row * $matrix.1 + $column), in(reg) 4 * $matrix.1,)? options(nostack))
            }
        };
    }
    // SAFETY: the caller vouches for the tiles, and for every row that is read or written.
    unsafe {
        if adds {
            when!(true, "tileloadd tmm0, [{} + {} * 1]", sums[0, 0]);
            when!(TALL, "tileloadd tmm1, [{} + {} * 1]", sums[STEP, 0]);
            when!(WIDE, "tileloadd tmm2, [{} + {} * 1]", sums[0, STEP]);
            when!(TALL && WIDE, "tileloadd tmm3, [{} + {} * 1]", sums[STEP, STEP]);
        } else {
            asm!("tilezero tmm0", "tilezero tmm1", "tilezero tmm2", "tilezero tmm3", options(nostack, nomem));
        }
        for deep in (0..depth).step_by(STEP) {
            when!(true, "tileloadd tmm4, [{} + {} * 1]", left[0, deep]);
            when!(true, "tileloadd tmm6, [{} + {} * 1]", right[deep, 0]);
            when!(true, "tdpbf16ps tmm0, tmm4, tmm6");
            when!(TALL, "tileloadd tmm5, [{} + {} * 1]", left[STEP, deep]);
            when!(TALL, "tdpbf16ps tmm1, tmm5, tmm6");
            when!(WIDE, "tileloadd tmm7, [{} + {} * 1]", right[deep, STEP]);
            when!(WIDE, "tdpbf16ps tmm2, tmm4, tmm7");
            when!(TALL && WIDE, "tdpbf16ps tmm3, tmm5, tmm7");
            meanwhile();
        }
        when!(true, "tilestored [{} + {} * 1], tmm0", sums[0, 0]);
        when!(TALL, "tilestored [{} + {} * 1], tmm1", sums[STEP, 0]);
        when!(WIDE, "tilestored [{} + {} * 1], tmm2", sums[0, STEP]);
        when!(TALL && WIDE, "tilestored [{} + {} * 1], tmm3", sums[STEP, STEP]);
    }
}
