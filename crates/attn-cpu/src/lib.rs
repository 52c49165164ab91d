//! Attention for LLM inference on CPUs: the problems of `attn-spec`, on borrowed slices.
//!
//! Work runs on the rayon pool of the caller. Results do not depend on its number of threads, and every index
//! is checked before anything is written.
//!
//! ```
//! use attn_cpu::{Batch, Config, Cpu, DType, Keys, Operands, Queries, Slice, Tensor};
//!
//! let (q, cache, mut out) = (vec![0u8; 2 * 4 * 64], vec![0u8; 2 * 100 * 64], vec![0u8; 2 * 4 * 64]);
//! let rows = |bytes| Tensor::new(bytes, DType::BF16, [1, 4, 64]);
//! let keys = |bytes| Tensor::new(Slice::Shared(bytes), DType::BF16, [1, 100, 1, 64]);
//! let operands = Operands::new(rows(Slice::Shared(&q)), keys(&cache), keys(&cache), rows(Slice::Mut(&mut out)));
//! let batch = Batch::new(1, Queries::Uniform { len: 1 }, Keys::Dense { len: 100 });
//! Cpu::new().attend(&Config::new(DType::BF16, 4, 1, 64), &batch, operands)?;
//! # Ok::<(), attn_cpu::Error>(())
//! ```

mod attention;
mod copy;
mod fold;
mod format;
mod index;
mod isa;
mod merge;
mod number;
mod slice;
mod widen;
mod write;

pub use attn_spec::*;
pub use isa::Isa;
pub use slice::Slice;

/// This machine's processor, and the instructions to use on it.
#[derive(Clone, Copy, Debug)]
pub struct Cpu {
    isa: Isa,
}

impl Cpu {
    /// Uses the fastest instructions that the processor has.
    pub fn new() -> Self {
        Self { isa: Isa::fastest() }
    }

    /// Forces an instruction set that the processor has.
    pub fn with_isa(self, isa: Isa) -> Result<Self> {
        let missing =
            || Error::Unsupported(Lack::Instructions(format!("this processor does not have {isa}")));
        isa.is_available().then_some(Self { isa }).ok_or_else(missing)
    }

    fn run<T: isa::Task>(&self, task: T) -> T::Output {
        self.isa.run(task).expect("a `Cpu` has an available set")
    }

    /// The instructions in use.
    pub fn isa(&self) -> Isa {
        self.isa
    }
}

impl Default for Cpu {
    fn default() -> Self {
        Self::new()
    }
}
