//! The instruction sets, and the little that the products need of each.

#[cfg(target_arch = "aarch64")]
mod neon;
mod prefetching;
pub mod units;
#[cfg(target_arch = "x86_64")]
mod x86;

pub use prefetching::CacheLevel;

use crate::number::{exp2_each, from_f16};
use attn_spec::Error;
use pulp::Simd;
use strum::VariantArray;
use units::MatrixUnit;

/// An instruction set, the widest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::Display, strum::EnumString, VariantArray)]
#[strum(serialize_all = "lowercase", parse_err_ty = Error, parse_err_fn = unknown)]
#[non_exhaustive]
pub enum Isa {
    /// AVX-512, with Intel's matrix unit for bf16, where Linux allows that.
    Amx,
    /// AVX-512, with its dot product of bf16 pairs.
    Avx512Bf16,
    /// AVX-512 F, BW, CD, DQ and VL.
    Avx512,
    /// AVX2 with FMA and F16C.
    Avx2,
    /// 64-bit Arm's, with its matrix product of bf16.
    NeonBf16,
    /// 64-bit Arm's.
    Neon,
    /// Any processor's.
    Scalar,
}

/// Vectors of f32, and what an instruction set may do better than portable vectors can.
pub trait Kernels: Copy {
    type Simd: Simd;
    /// Whether it has a product of words that each hold two bf16.
    const HAS_PAIRS: bool = false;
    /// Whether it may come with a matrix unit.
    const MAY_HAVE_UNIT: bool = false;

    fn simd(self) -> Self::Simd;

    /// Makes a call with these instructions, for which it must be inlined with all that it calls. Without optimisation it has a
    /// frame of its own, since every inlined copy of a product would add to one frame, and overflow a thread's stack.
    #[inline(always)]
    fn within<R>(self, call: impl FnOnce() -> R) -> R {
        self.simd().vectorize(call)
    }

    /// Runs a task that multiplies no pairs. Sets that differ only in those share its code, which takes long to compile.
    #[inline(always)]
    fn run_unpaired<T: Task>(self, task: T) -> T::Output {
        run(self, task)
    }

    /// Adds the dot product of each lane's two pairs to `sum`.
    fn add_pair_products(self, _: Lanes<Self>, _: Lanes<Self>, _sum: Lanes<Self>) -> Lanes<Self> {
        unreachable!("only called if `HAS_PAIRS`")
    }

    /// `sum + a * b`, for lanes that hold numbers or `PAIRS`.
    #[inline(always)]
    fn add_products<const PAIRS: bool>(
        self,
        a: Lanes<Self>,
        b: Lanes<Self>,
        sum: Lanes<Self>,
    ) -> Lanes<Self> {
        if PAIRS { self.add_pair_products(a, b, sum) } else { self.simd().mul_add_e_f32s(a, b, sum) }
    }

    /// The sum of each vector's lanes.
    #[inline(always)]
    fn sum_each(self, vectors: [[Lanes<Self>; 4]; 2]) -> [[f32; 4]; 2] {
        let mut sums = [[0.0; 4]; 2];
        for (sum, vector) in sums.as_flattened_mut().iter_mut().zip(vectors.as_flattened()) {
            *sum = self.simd().reduce_sum_f32s(*vector);
        }
        sums
    }

    /// The lanes of two vectors in turn.
    fn zip(self, a: Lanes<Self>, b: Lanes<Self>) -> [Lanes<Self>; 2];

    /// As [`exp2_each`].
    #[inline(always)]
    fn exp2<const SHIFT: i32>(self, x: Lanes<Self>) -> Lanes<Self> {
        exp2_each::<_, SHIFT>(self.simd(), x)
    }

    /// The numbers that f16 codes stand for.
    #[inline(always)]
    fn widen_f16(self, codes: [u16; 16]) -> [f32; 16] {
        codes.map(from_f16)
    }
}

pub type Lanes<K> = <<K as Kernels>::Simd as Simd>::f32s;

pub const fn lanes<K: Kernels>() -> usize {
    size_of::<Lanes<K>>() / size_of::<f32>()
}

/// Room for as many vectors as the widest has lanes.
pub type Square<K> = [Lanes<K>; 16];

/// Zipping its two halves, once for each bit of a lane's number, transposes a square.
#[inline(always)]
pub fn transposed<K: Kernels>(kernels: K, mut square: Square<K>) -> Square<K> {
    for _ in 0..lanes::<K>().ilog2() {
        let before = square;
        for i in 0..lanes::<K>() / 2 {
            [square[2 * i], square[2 * i + 1]] = kernels.zip(before[i], before[lanes::<K>() / 2 + i]);
        }
    }
    square
}

/// Work that is compiled once for each instruction set. `run` must be inlined, with all that it calls.
pub trait Task {
    type Output;
    fn run<K: Kernels>(self, kernels: K) -> Self::Output;
}

#[inline(never)]
fn run<K: Kernels, T: Task>(kernels: K, task: T) -> T::Output {
    kernels.within(
        #[inline(always)]
        || task.run(kernels),
    )
}

#[derive(Clone, Copy)]
struct Scalar;

impl Kernels for Scalar {
    type Simd = pulp::Scalar;
    const MAY_HAVE_UNIT: bool = true;
    const HAS_PAIRS: bool = true;

    #[inline(always)]
    fn simd(self) -> pulp::Scalar {
        pulp::Scalar
    }

    #[inline(always)]
    fn zip(self, a: f32, b: f32) -> [f32; 2] {
        [a, b]
    }

    #[inline(always)]
    fn add_pair_products(self, a: f32, b: f32, sum: f32) -> f32 {
        sum + units::pair_product(a, b)
    }
}

impl Isa {
    /// The fastest that this machine's processor has.
    pub(crate) fn fastest() -> Self {
        match Self::VARIANTS.iter().copied().find(|isa| isa.is_available()) {
            // Intel's processors multiply widened numbers faster than bf16 pairs.
            #[cfg(target_arch = "x86_64")]
            Some(Self::Avx512Bf16) if x86::is_intel() => Self::Avx512,
            widest => widest.unwrap_or(Self::Scalar),
        }
    }

    /// Whether this machine's processor has these instructions.
    pub fn is_available(self) -> bool {
        struct Nothing;
        impl Task for Nothing {
            type Output = ();
            fn run<K: Kernels>(self, _: K) {}
        }
        self.run(Nothing).is_some()
    }

    pub(crate) fn matrix_unit(self) -> Option<MatrixUnit> {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Amx => units::amx::Amx::try_new().map(MatrixUnit::Amx),
            #[cfg(target_arch = "aarch64")]
            Self::NeonBf16 => units::arm::Bf16::try_new().map(MatrixUnit::Arm),
            Self::Scalar => Some(MatrixUnit::Imitated),
            _ => None,
        }
    }

    /// `None` if the instructions are not available.
    pub(crate) fn run<T: Task>(self, task: T) -> Option<T::Output> {
        match self {
            Self::Amx | Self::NeonBf16 if self.matrix_unit().is_none() => None,
            #[cfg(target_arch = "x86_64")]
            Self::Avx512Bf16 => Some(run(x86::Bf16::try_new()?, task)),
            #[cfg(target_arch = "x86_64")]
            Self::Amx | Self::Avx512 => Some(run(pulp::x86::V4::try_new()?, task)),
            #[cfg(target_arch = "x86_64")]
            Self::Avx2 => Some(run(x86::Avx2::try_new()?, task)),
            #[cfg(target_arch = "aarch64")]
            Self::NeonBf16 | Self::Neon => Some(run(pulp::aarch64::Neon::try_new()?, task)),
            Self::Scalar => Some(run(Scalar, task)),
            _ => None,
        }
    }
}

fn unknown(name: &str) -> Error {
    Error::invalid("instruction set", name, "amx, avx512bf16, avx512, avx2, neonbf16, neon or scalar")
}
