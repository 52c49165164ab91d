//! What kind of work an instruction is, from its name.

/// A kind of instruction. Sizes are the bytes of one lane.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    /// An MFMA.
    Matrix,
    /// `exp`, `log`, `rcp` and the like.
    Transcendental,
    /// Arithmetic on two f32 at once.
    Packed,
    /// Any other vector instruction.
    Vector,
    /// An access to LDS, or a permutation through it.
    Lds(u32),
    /// A load from global memory, to registers or LDS.
    Load(u32),
    /// A store, an atomic or a command to a cache.
    Store,
    /// A load to scalar registers.
    ScalarLoad,
    /// `s_waitcnt`.
    Wait,
    /// `s_barrier`.
    Barrier,
    /// `s_branch`, or a conditional one.
    Branch,
    /// `s_endpgm`.
    End,
    /// Any other scalar instruction.
    Scalar,
}

/// The size that a word of the name gives, as in `dwordx4` and `b64`.
pub fn bytes(name: &str) -> u32 {
    let size = |word: &str| match word {
        "dwordx2" | "dwordx3" | "dwordx4" => word[6..].parse().ok().map(|words: u32| 4 * words),
        "short" | "ushort" | "sshort" => Some(2),
        "byte" | "ubyte" | "sbyte" => Some(1),
        _ => word.strip_prefix(['b', 'u', 'i'])?.parse().ok().map(|bits: u32| bits / 8),
    };
    let is_pair = name.starts_with("ds_read2") || name.starts_with("ds_write2");
    name.split('_').find_map(size).unwrap_or(4) << u32::from(is_pair)
}

impl Class {
    pub(super) fn of(name: &str) -> Option<Self> {
        let words: Vec<_> = name.split('_').collect();
        Some(match words[..] {
            ["v", "mfma", ..] => Self::Matrix,
            ["v", "exp" | "log" | "rcp" | "rsq" | "sqrt" | "sin" | "cos", ..] => Self::Transcendental,
            ["v", "pk", _, "f32"] => Self::Packed,
            ["v", ..] => Self::Vector,
            ["ds", ..] => Self::Lds(bytes(name)),
            ["global" | "buffer" | "flat" | "scratch", "load", ..] => Self::Load(bytes(name)),
            ["global" | "buffer" | "flat" | "scratch", ..] => Self::Store,
            ["s", "load", ..] | ["s", "buffer", "load", ..] => Self::ScalarLoad,
            ["s", "waitcnt"] => Self::Wait,
            ["s", "barrier"] => Self::Barrier,
            ["s", "branch" | "cbranch", ..] => Self::Branch,
            ["s", "endpgm"] => Self::End,
            ["s", ..] => Self::Scalar,
            _ => return None,
        })
    }
}
