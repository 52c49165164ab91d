//! The tests that cross crates.
//!
//! Those that need more than Rust are ignored by default, and their names say what they need: `hip_` a gfx950
//! or its emulator, `emulator_` the latter, `toolkit_` the vendors' compilers, and `cuda_` an H100.

#[macro_use]
mod support;

mod bad_entries;
mod case_files;
mod custom;
mod driver;
mod emulator;
mod generate;
mod hard_cases;
mod invariance;
mod machine_code;
mod plans;
mod random;
mod refusals;
mod sequences;
mod serving;
mod shards;
mod simple;
mod support_table;
mod tile_classes;
mod tuning;
mod vectors;
