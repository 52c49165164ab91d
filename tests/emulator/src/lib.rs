//! A stand-in for the runtime and the compiler of HIP and of CUDA. It compiles each kernel for the host and runs it
//! there, so that a `Driver` or a real CubeCL client executes the real generated source with no GPU.
//!
//! Device memory is host memory, and every call finishes before it returns. `host/` models the chip, and
//! `machine_code` is a mode that runs its real instructions.

#![allow(non_snake_case, missing_docs, reason = "the names and their meanings are the vendors'")]
#![allow(clippy::missing_safety_doc, reason = "each function's contract is that of its namesake")]

/// Exports one body under several names. C callers may pass further arguments, which are ignored.
macro_rules! export {
    ($([$($name:ident),*] $parameters:tt $body:block)*) => {$($(
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $name $parameters -> i32 $body
    )*)*};
}

mod chip;
mod cuda;
mod device;
mod launch;
mod machine_code;
#[path = "../../../crates/attn-launch/src/executor/driver/names.rs"]
mod names;
mod program;
mod ptx;
mod translate;

/// Every library's status for success.
const SUCCESS: i32 = 0;
