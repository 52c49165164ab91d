//! The tests that cross crates.
//!
//! Those that need more than Rust are ignored by default, and their names say what they need: `hip_` that AMD
//! chip or its emulator, `emulator_` the latter, `toolkit_` the vendors' compilers, `wgpu_` a Vulkan driver,
//! `spirv_` one with cooperative matrices, `cuda_` an H100, and `cpu_avx512` a processor that has it.

#[macro_use]
mod devices;

mod bad_entries;
mod blueprints;
mod case_files;
mod coopmat;
mod cpu;
mod custom;
mod driver;
mod emulator;
mod errors;
mod extremes;
mod failures;
mod forms;
mod fp8_products;
mod generate;
mod handles;
mod hard_cases;
mod hidden_tiles;
mod hosts;
mod invariance;
mod machine_code;
mod models;
mod overlaps;
mod plans;
mod random;
mod refusals;
mod schedules;
mod sequences;
mod serving;
mod shards;
mod simple;
mod single_precision;
mod sparse;
#[path = "../../crates/attn-launch/examples/sparse/layer.rs"]
mod sparse_layer;
mod stream;
mod streams;
mod support;
mod support_table;
mod tile_classes;
mod trees;
mod tuning;
mod vectors;
mod webgpu;
