//! What x86 has beyond portable vectors.

use super::{Kernels, Task, Vectors};
use pulp::x86::{V3, V4};
use pulp::{Simd, cast, f32x8, f32x16};
use std::arch::x86_64::{__cpuid, __m512, __m512bh, _mm512_dpbf16_ps};
use std::mem::transmute;
use std::sync::LazyLock;

impl Vectors for V3 {
    #[inline(always)]
    fn sum_each(self, [a, b, c, d]: [f32x8; 4]) -> [f32; 4] {
        let (ab, cd) = (self.avx._mm256_hadd_ps(cast(a), cast(b)), self.avx._mm256_hadd_ps(cast(c), cast(d)));
        let [low, high] = cast(self.avx._mm256_hadd_ps(ab, cd));
        cast(self.sse._mm_add_ps(low, high))
    }
}

impl Vectors for V4 {
    #[inline(always)]
    fn sum_each(self, vectors: [f32x16; 4]) -> [f32; 4] {
        let (half, [a, b, c, d]): (V3, [[f32x8; 2]; 4]) = (*self, cast(vectors));
        half.sum_each([
            half.add_f32s(a[0], a[1]),
            half.add_f32s(b[0], b[1]),
            half.add_f32s(c[0], c[1]),
            half.add_f32s(d[0], d[1]),
        ])
    }
}

pub fn is_intel() -> bool {
    // In a virtual machine each `cpuid` is a trip to the hypervisor.
    static IS_INTEL: LazyLock<bool> = LazyLock::new(|| __cpuid(0).ebx.to_le_bytes() == *b"Genu");
    *IS_INTEL
}

pub fn is_zen5_or_later() -> bool {
    const ZEN5: u32 = 0x1a;
    static FAMILY: LazyLock<u32> = LazyLock::new(|| {
        let signature = __cpuid(1).eax;
        (signature >> 8 & 0xf) + (signature >> 20 & 0xff)
    });
    !is_intel() && *FAMILY >= ZEN5
}

/// Exists only on a processor that has AVX-512 BF16.
#[derive(Clone, Copy)]
pub struct Bf16(V4);

impl Bf16 {
    pub fn try_new() -> Option<Self> {
        V4::try_new().filter(|_| is_x86_feature_detected!("avx512bf16")).map(Self)
    }

    pub fn run<T: Task>(self, task: T) -> T::Output {
        #[target_feature(enable = "avx512bf16,avx512bw,avx512cd,avx512dq,avx512vl,bmi1,bmi2,lzcnt")]
        fn compiled<T: Task>(kernels: Bf16, task: T) -> T::Output {
            task.run(kernels)
        }
        // SAFETY: `try_new` found these features.
        unsafe { compiled(self, task) }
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
    fn add_pair_products(self, a: f32x16, b: f32x16, sum: f32x16) -> f32x16 {
        // SAFETY: `try_new` found the instruction, and these types are all 64 bytes of any bits.
        let sum: __m512 = unsafe {
            _mm512_dpbf16_ps(cast(sum), transmute::<f32x16, __m512bh>(a), transmute::<f32x16, __m512bh>(b))
        };
        cast(sum)
    }
}
