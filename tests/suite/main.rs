//! The tests that cross crates.
//!
//! Those that need more than Rust are ignored by default, and their names say what they need: `emulated_`
//! the HIP emulator, `toolkit_` NVRTC and ptxas, and `cuda_` an H100. `cargo xtask` provides the first two.

#[macro_use]
mod support;

mod bad_entries;
mod driver;
mod generate;
mod hard_cases;
mod machine_code;
mod plans;
mod random;
mod refusals;
mod simple;
mod vectors;
