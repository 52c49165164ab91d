//! A kernel's descriptor, which says what its waves find in their registers when they start.

use super::wave::{WAVE, Wave};
use crate::code::Register;
use anyhow::{Result, ensure};

/// The flags of the only two pointers that are supplied.
const DISPATCH_POINTER: u32 = 1 << 1;
const ARGUMENT_POINTER: u32 = 1 << 3;

pub struct Descriptor {
    pub lds_bytes: u32,
    pub argument_bytes: usize,
    /// From the descriptor to the first instruction.
    pub entry_offset: i64,
    pointers: u32,
    /// Which of the block's three coordinates follow the pointers.
    axes: u32,
}

impl Descriptor {
    pub fn parse(bytes: &[u8; 64]) -> Result<Self> {
        let word = |at: usize| u32::from_le_bytes(bytes.as_chunks().0[at / 4]);
        ensure!(word(4) == 0, "the kernel uses scratch memory, which is not modelled");
        ensure!(
            word(56) & !(DISPATCH_POINTER | ARGUMENT_POINTER) == 0,
            "the kernel asks for unknown registers"
        );
        Ok(Self {
            lds_bytes: word(0),
            argument_bytes: word(8) as usize,
            entry_offset: (word(16) as i32).into(),
            pointers: word(56),
            axes: word(52) >> 7 & 7,
        })
    }

    /// The wave `number` of a block whose threads lie along one axis.
    pub fn start(&self, dispatch: u64, arguments: u64, block: [u32; 3], number: usize) -> Wave {
        let pointers = [(DISPATCH_POINTER, dispatch), (ARGUMENT_POINTER, arguments)];
        let pointers = pointers.into_iter().filter(|(flag, _)| self.pointers & flag != 0);
        let axes = (0..3).filter(|axis| self.axes >> axis & 1 == 1).map(|axis| block[axis].into());
        let mut wave = Wave::new();
        for (n, word) in pointers.flat_map(|(_, pointer)| [pointer, pointer >> 32]).chain(axes).enumerate() {
            wave.set_scalar(Register(n), 1, word);
        }
        wave.set_scalar(Register::EXEC, 2, u64::MAX);
        wave.set_vector(Register::V0, 0, u64::MAX, |lane| (WAVE * number + lane) as u32);
        wave
    }
}
