//! What x86 has beyond portable vectors.

use super::{Kernels, Task};
use pulp::x86::{V3, V4};
use pulp::{cast, f32x8, f32x16};
use raw_cpuid::CpuId;
use std::arch::x86_64::{__m256, __m512, __m512bh, _mm256_cvtph_ps, _mm512_dpbf16_ps};
use std::arch::x86_64::{_CMP_NLT_UQ, _MM_FROUND_NO_EXC, _MM_FROUND_TO_NEG_INF};
use std::mem::transmute;
use std::sync::LazyLock;

/// Exists only on a processor that has AVX2, FMA and F16C.
#[derive(Clone, Copy)]
pub struct Avx2(V3);

impl Avx2 {
    pub fn try_new() -> Option<Self> {
        V3::try_new().filter(|_| is_x86_feature_detected!("f16c")).map(Self)
    }
}

/// In each half, the sums of that half of four vectors.
#[inline(always)]
fn sum_halves(V3 { avx, .. }: V3, vectors: [f32x8; 4]) -> __m256 {
    let [a, b, c, d] = cast(vectors);
    let ab = avx._mm256_add_ps(avx._mm256_unpacklo_ps(a, b), avx._mm256_unpackhi_ps(a, b));
    let cd = avx._mm256_add_ps(avx._mm256_unpacklo_ps(c, d), avx._mm256_unpackhi_ps(c, d));
    avx._mm256_add_ps(avx._mm256_shuffle_ps::<0x44>(ab, cd), avx._mm256_shuffle_ps::<0xee>(ab, cd))
}

impl Kernels for Avx2 {
    type Simd = V3;

    #[inline(always)]
    fn simd(self) -> V3 {
        self.0
    }

    #[inline(always)]
    fn within<R>(self, call: impl FnOnce() -> R) -> R {
        #[inline]
        #[target_feature(enable = "avx2,fma,f16c,bmi1,bmi2,lzcnt")]
        fn compiled<R>(call: impl FnOnce() -> R) -> R {
            call()
        }
        // SAFETY: `try_new` found these features.
        unsafe { compiled(call) }
    }

    #[inline(always)]
    fn widen_f16(self, codes: [u16; 16]) -> [f32; 16] {
        let [low, high] = cast(codes);
        // SAFETY: `try_new` found the instruction.
        cast(unsafe { [_mm256_cvtph_ps(low), _mm256_cvtph_ps(high)] })
    }

    #[inline(always)]
    fn zip(self, a: f32x8, b: f32x8) -> [f32x8; 2] {
        let (avx, a, b) = (self.0.avx, cast(a), cast(b));
        let (low, high) = (avx._mm256_unpacklo_ps(a, b), avx._mm256_unpackhi_ps(a, b));
        cast([avx._mm256_permute2f128_ps::<0x20>(low, high), avx._mm256_permute2f128_ps::<0x31>(low, high)])
    }

    /// The horizontal addition is slow on AMD's processors.
    #[inline(always)]
    fn sum_each(self, [first, second]: [[f32x8; 4]; 2]) -> [[f32; 4]; 2] {
        let (avx, first, second) = (self.0.avx, sum_halves(self.0, first), sum_halves(self.0, second));
        let lows = avx._mm256_permute2f128_ps::<0x20>(first, second);
        cast(avx._mm256_add_ps(lows, avx._mm256_permute2f128_ps::<0x31>(first, second)))
    }
}

/// A vector with half as many quarters of each of two: the sums of those that `A` picks and those that `B` does.
#[inline(always)]
fn add_quarters<const A: i32, const B: i32>(V4 { avx512f, .. }: V4, a: __m512, b: __m512) -> __m512 {
    avx512f._mm512_add_ps(avx512f._mm512_shuffle_f32x4::<A>(a, b), avx512f._mm512_shuffle_f32x4::<B>(a, b))
}

/// A quarter for each of four vectors, with the same sum.
#[inline(always)]
fn to_quarters(simd: V4, vectors: [f32x16; 4]) -> __m512 {
    let [a, b, c, d] = cast(vectors);
    let (ab, cd) = (add_quarters::<0x44, 0xee>(simd, a, b), add_quarters::<0x44, 0xee>(simd, c, d));
    add_quarters::<0x88, 0xdd>(simd, ab, cd)
}

impl Kernels for V4 {
    type Simd = Self;
    const MAY_HAVE_UNIT: bool = true;

    #[inline(always)]
    fn simd(self) -> Self {
        self
    }

    #[inline(always)]
    fn widen_f16(self, codes: [u16; 16]) -> [f32; 16] {
        cast(self.avx512f._mm512_cvtph_ps(cast(codes)))
    }

    /// One instruction takes the fraction of `x`, and one scales by 2 to the rest. The polynomial is the best for fractions.
    #[inline(always)]
    fn exp2<const SHIFT: i32>(self, x: f32x16) -> f32x16 {
        let (avx, x) = (self.avx512f, cast(x));
        let fraction = self.avx512dq._mm512_reduce_ps::<{ _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC }>(x);
        let unit = f32::from_bits(((127 + SHIFT) as u32) << 23);
        let mut power = avx._mm512_set1_ps(1.867_13e-3 * unit);
        for term in [9.017_031e-3, 5.579_991_3e-2, 0.240_164_44, 0.693_151_3, 1.0] {
            power = avx._mm512_fmadd_ps(power, fraction, avx._mm512_set1_ps(term * unit));
        }
        let counts = avx._mm512_cmp_ps_mask::<_CMP_NLT_UQ>(x, avx._mm512_set1_ps((-100 - SHIFT) as f32));
        cast(avx._mm512_maskz_scalef_ps(counts, power, x))
    }

    #[inline(always)]
    fn zip(self, a: f32x16, b: f32x16) -> [f32x16; 2] {
        let (avx, a, b) = (self.avx512f, cast(a), cast(b));
        let first = cast([0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23]);
        let last = avx._mm512_add_epi32(first, avx._mm512_set1_epi32(8));
        cast([avx._mm512_permutex2var_ps(a, first, b), avx._mm512_permutex2var_ps(a, last, b)])
    }

    /// Shuffles are the limit, so each serves two vectors.
    #[inline(always)]
    fn sum_each(self, [first, second]: [[f32x16; 4]; 2]) -> [[f32; 4]; 2] {
        let (avx, a, b) = (self.avx512f, to_quarters(self, first), to_quarters(self, second));
        let halves = avx._mm512_add_ps(avx._mm512_unpacklo_ps(a, b), avx._mm512_unpackhi_ps(a, b));
        let sums = avx._mm512_add_ps(halves, avx._mm512_permute_ps::<0x4e>(halves));
        let order = cast([0, 4, 8, 12, 1, 5, 9, 13, 0, 0, 0, 0, 0, 0, 0, 0]);
        cast(avx._mm512_castps512_ps256(avx._mm512_permutexvar_ps(order, sums)))
    }
}

/// Exists only on a processor that has AVX-512 BF16.
#[derive(Clone, Copy)]
pub struct Bf16(V4);

impl Bf16 {
    pub fn try_new() -> Option<Self> {
        V4::try_new().filter(|_| is_x86_feature_detected!("avx512bf16")).map(Self)
    }
}

impl Kernels for Bf16 {
    type Simd = V4;
    const HAS_PAIRS: bool = true;

    #[inline(always)]
    fn simd(self) -> V4 {
        self.0
    }

    #[inline(always)]
    fn within<R>(self, call: impl FnOnce() -> R) -> R {
        #[inline]
        #[target_feature(enable = "avx512bf16,avx512bw,avx512cd,avx512dq,avx512vl,bmi1,bmi2,lzcnt")]
        fn compiled<R>(call: impl FnOnce() -> R) -> R {
            call()
        }
        // SAFETY: `try_new` found these features.
        unsafe { compiled(call) }
    }

    #[inline(always)]
    fn widen_f16(self, codes: [u16; 16]) -> [f32; 16] {
        self.0.widen_f16(codes)
    }

    #[inline(always)]
    fn exp2<const SHIFT: i32>(self, x: f32x16) -> f32x16 {
        self.0.exp2::<SHIFT>(x)
    }

    #[inline(always)]
    fn sum_each(self, vectors: [[f32x16; 4]; 2]) -> [[f32; 4]; 2] {
        self.0.sum_each(vectors)
    }

    #[inline(always)]
    fn zip(self, a: f32x16, b: f32x16) -> [f32x16; 2] {
        self.0.zip(a, b)
    }

    #[inline(always)]
    fn run_unpaired<T: Task>(self, task: T) -> T::Output {
        self.0.run_unpaired(task)
    }

    #[inline(always)]
    fn add_pair_products(self, a: f32x16, b: f32x16, sum: f32x16) -> f32x16 {
        // SAFETY: `try_new` found the instruction, and these types are all 64 bytes of any bits.
        let sum: __m512 = unsafe {
            _mm512_dpbf16_ps(cast(sum), transmute::<f32x16, __m512bh>(a), transmute::<f32x16, __m512bh>(b))
        };
        cast(sum)
    }
}

pub fn is_intel() -> bool {
    // In a virtual machine each `cpuid` is a trip to the hypervisor.
    static IS_INTEL: LazyLock<bool> = LazyLock::new(|| {
        CpuId::new().get_vendor_info().is_some_and(|vendor| vendor.as_str() == "GenuineIntel")
    });
    *IS_INTEL
}

pub fn is_zen5_or_later() -> bool {
    const ZEN5: u32 = 0x1a;
    static FAMILY: LazyLock<u32> =
        LazyLock::new(|| CpuId::new().get_feature_info().map_or(0, |info| info.family_id().into()));
    !is_intel() && *FAMILY >= ZEN5
}
