//! What can be learnt from gfx950 machine code with no card. `docs/cycles.md` has the method and its limits.

pub mod code;
pub mod cycles;
