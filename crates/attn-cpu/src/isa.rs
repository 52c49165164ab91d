//! The instruction sets, and the little that the products need of each.

use attn_spec::{Error, Result};
use pulp::Simd;
use std::{fmt, str::FromStr};

/// An instruction set.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Isa {
    /// AVX-512, with its dot product of bf16 pairs.
    Avx512Bf16,
    /// AVX-512 F, BW, CD, DQ and VL.
    Avx512,
    /// AVX2 with FMA.
    Avx2,
    /// 64-bit Arm's.
    Neon,
    /// Any processor's.
    Scalar,
}

/// Vectors of f32, and perhaps a product of words that each hold two bf16.
pub trait Kernels: Copy {
    type Simd: Simd;
    const HAS_PAIRS: bool = false;

    fn simd(self) -> Self::Simd;

    /// Adds the dot product of each lane's two pairs to `sum`.
    fn add_pair_products(self, _: Lanes<Self>, _: Lanes<Self>, _sum: Lanes<Self>) -> Lanes<Self> {
        unreachable!("only called if `HAS_PAIRS`")
    }
}

pub type Lanes<K> = <<K as Kernels>::Simd as Simd>::f32s;

pub const fn lanes<K: Kernels>() -> usize {
    size_of::<Lanes<K>>() / size_of::<f32>()
}

/// Work that is compiled once for each instruction set. `run` must be inlined, with all that it calls.
pub trait Task {
    type Output;
    fn run<K: Kernels>(self, kernels: K) -> Self::Output;
}

#[derive(Clone, Copy)]
struct Plain<S>(S);

impl<S: Simd> Kernels for Plain<S> {
    type Simd = S;

    #[inline(always)]
    fn simd(self) -> S {
        self.0
    }
}

struct WithPlain<T>(T);

impl<T: Task> pulp::WithSimd for WithPlain<T> {
    type Output = T::Output;

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) -> T::Output {
        self.0.run(Plain(simd))
    }
}

#[derive(Clone, Copy)]
struct Scalar;

impl Kernels for Scalar {
    type Simd = pulp::Scalar;
    const HAS_PAIRS: bool = true;

    #[inline(always)]
    fn simd(self) -> pulp::Scalar {
        pulp::Scalar
    }

    #[inline(always)]
    fn add_pair_products(self, a: f32, b: f32, sum: f32) -> f32 {
        let [a, b] =
            [a, b].map(|pair| [pair.to_bits() << 16, pair.to_bits() & 0xffff_0000].map(f32::from_bits));
        sum + (a[0] * b[0] + a[1] * b[1])
    }
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use super::{Kernels, Task};
    use pulp::{f32x16, x86::V4};
    use std::arch::x86_64::{__m512, __m512bh, _mm512_dpbf16_ps};
    use std::mem::transmute;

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
                _mm512_dpbf16_ps(
                    pulp::cast(sum),
                    transmute::<f32x16, __m512bh>(a),
                    transmute::<f32x16, __m512bh>(b),
                )
            };
            pulp::cast(sum)
        }
    }
}

/// Asks for the cache line of a byte that will be read soon.
#[inline(always)]
pub fn prefetch(_byte: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 has SSE, and a prefetch of any address has no effect that a program can see.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(_byte.cast());
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch of any address has no effect that a program can see.
    unsafe {
        std::arch::asm!("prfm pldl2keep, [{}]", in(reg) _byte, options(nostack, readonly, preserves_flags));
    }
}

impl Isa {
    pub(crate) const FASTEST_FIRST: [Self; 5] =
        [Self::Avx512Bf16, Self::Avx512, Self::Avx2, Self::Neon, Self::Scalar];

    /// Whether this machine's processor has these instructions.
    pub fn is_available(self) -> bool {
        struct Nothing;
        impl Task for Nothing {
            type Output = ();
            fn run<K: Kernels>(self, _: K) {}
        }
        self.run(Nothing).is_some()
    }

    /// `None` if the instructions are not available.
    pub(crate) fn run<T: Task>(self, task: T) -> Option<T::Output> {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512Bf16 => Some(x86::Bf16::try_new()?.run(task)),
            #[cfg(target_arch = "x86_64")]
            Self::Avx512 => Some(Simd::vectorize(pulp::x86::V4::try_new()?, WithPlain(task))),
            #[cfg(target_arch = "x86_64")]
            Self::Avx2 => Some(Simd::vectorize(pulp::x86::V3::try_new()?, WithPlain(task))),
            #[cfg(target_arch = "aarch64")]
            Self::Neon => Some(Simd::vectorize(pulp::aarch64::Neon::try_new()?, WithPlain(task))),
            Self::Scalar => Some(task.run(Scalar)),
            _ => None,
        }
    }
}

impl fmt::Display for Isa {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

impl FromStr for Isa {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let found = Self::FASTEST_FIRST.into_iter().find(|isa| isa.to_string() == name);
        found.ok_or_else(|| {
            Error::invalid("instruction set", name, "avx512bf16, avx512, avx2, neon or scalar")
        })
    }
}
