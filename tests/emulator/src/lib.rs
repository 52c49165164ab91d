//! A stand-in for `libamdhip64` and `libhiprtc` that compiles each kernel for the host and runs it there, so
//! that a `Driver` or the real `cubecl-hip` executes the real generated source with no GPU.
//!
//! Device memory is host memory, and every call finishes before it returns. `host/` models the chip, and
//! `machine_code` is a mode that runs its real instructions.

#![allow(non_snake_case, missing_docs, reason = "the names and their meanings are HIP's")]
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
mod translate;

/// HIP's and HIPRTC's status for success.
const SUCCESS: i32 = 0;
