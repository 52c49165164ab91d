//! A problem for each entry of the tile tables: every class of head size, for few rows, some and many.

use crate::devices::On;
use crate::generate;
use crate::support::{check, is_full_run};
use attn_cases::Case;
use attn_launch::{Config, DType};

/// Each is named "head size, cache type, rows", with spaces between.
pub fn all(cache_type: DType) -> impl Iterator<Item = (String, Case)> {
    let query_type = if cache_type.is_fp8() { DType::BF16 } else { cache_type };
    let classes =
        [64, 128, 192, 256, 576].into_iter().flat_map(|size| [16, 64, 300].map(|rows| (size, rows)));
    // MLA has one tile for all but the fewest rows.
    classes.filter(|class| *class != (576, 300)).map(move |(size, rows)| {
        let config = Config::new(query_type, 4, 1, size)
            .with_cache_type(cache_type)
            .with_page_size(16)
            .with_causal(true);
        let config = if size == 576 { config.with_values_in_keys(512) } else { config };
        (format!("{size} {cache_type} {rows}"), generate::plain(config, rows / 4, 800))
    })
}

fn run(cache_type: DType, on: On) {
    let gpu = on.open_with(|device| device.multiprocessors = 1);
    for (name, case) in all(cache_type).step_by(if is_full_run() { 1 } else { 4 }) {
        check(&name, &case, &gpu);
    }
}

/// Hopper has one more class, for more rows than the emulator can afford.
#[test]
#[ignore = "needs an H100: cargo xtask pack"]
fn cuda_three_warpgroups() {
    let model = Config::new(DType::BF16, 7, 1, 128).with_causal(true);
    let paged = |size| Config::new(DType::BF16, 7, 1, size).with_causal(true).with_page_size(16);
    let narrow = [64, 128].map(|size| paged(size).with_cache_type(DType::E4M3));
    for config in [model, paged(128).with_window_left(150), paged(72), paged(80)].into_iter().chain(narrow) {
        let gpu = On::Cuda(attn_launch::Target::Hopper).open_with(|device| device.multiprocessors = 5);
        check(&format!("{config:?}"), &generate::plain(config, 600, 700), &gpu);
    }
}

/// Tiles of 16 keys, and values whose columns end inside a group of blocks.
#[test]
#[ignore = "needs the emulator: cargo xtask test --full"]
fn hip_gfx942_short_tiles_and_odd_widths() {
    let gpu = On::Hip(attn_launch::Target::Gfx942).open_with(|device| device.multiprocessors = 1);
    let (bf16, f32) = (DType::BF16, DType::F32);
    for (dtype, size, value_size, q_len) in [
        (bf16, 576, 512, 2),
        (bf16, 512, 512, 12),
        (f32, 256, 256, 9),
        (bf16, 72, 88, 75),
        (bf16, 136, 152, 75),
    ] {
        let config = Config::new(dtype, 4, 1, size).with_value_size(value_size).with_causal(true);
        check(
            &format!("{dtype} {size}/{value_size}"),
            &generate::plain(config.with_page_size(16), q_len, 200),
            &gpu,
        );
    }
}

/// TMA packs 128 fp8 values where 64 will lie, and rows end anywhere in that.
fn packed_rows(on: On) {
    let gpu = on.open_with(|device| device.multiprocessors = 1);
    let sizes = [(48, 48, 1), (80, 144, 3), (192, 128, 9), (320, 256, 2)];
    for (size, value_size, q_len) in sizes.into_iter().take(if is_full_run() { 4 } else { 1 }) {
        let config = Config::new(DType::BF16, 4, 1, size).with_value_size(value_size);
        let config = config.with_cache_type(DType::E5M2).with_page_size(8).with_window_left(450);
        check(&format!("{size}/{value_size}"), &generate::plain(config, q_len, 700), &gpu);
    }
}

on_every_target! {
    [gpus]
    bf16 = |on| run(DType::BF16, on);
    f16 = |on| run(DType::F16, on);
    e4m3 = |on| run(DType::E4M3, on);
    packed = packed_rows;
}
