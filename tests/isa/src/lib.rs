//! What can be learnt from gfx950 machine code with no card. See `docs/cycles.md` and `docs/interpreter.md`.

pub mod code;
pub mod cycles;
pub mod run;
