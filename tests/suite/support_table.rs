//! The docs' table of what each target supports, from what the library launches or refuses.

use crate::simple::Simple;
use crate::support::{described, launch};
use attn_cases::Case;
use attn_kernels::Kernel;
use attn_launch::{CacheLayout, Config, DType, DryRun, Gpu, Target};

const PAGE: &str = "../docs/targets.md";

fn model(size: usize) -> Config {
    Config::new(DType::BF16, 4, 1, size).with_page_size(128)
}

fn mla(cache_type: DType, layout: CacheLayout) -> Config {
    model(576).with_values_in_keys(512).with_cache_type(cache_type).with_cache_layout(layout)
}

fn with(config: Config, add: impl FnOnce(&mut Simple)) -> Case {
    let mut case = Simple::paged(config, 1, 1, &[&[0]], &[1]);
    add(&mut case);
    case.into_case()
}

fn features() -> Vec<(&'static str, Case)> {
    use CacheLayout::{Plain, Shuffled};
    let plain = |config| with(config, |_| ());
    let listed = |config, shape: &[usize]| {
        with(config, |case| case.operands.key_lists = Some(case.buffers.output(DType::I32, shape)))
    };
    let option =
        |dtype, shape: &[usize], set: fn(&mut attn_launch::Operands<usize>, attn_launch::Tensor<usize>)| {
            with(model(128), |case| set(&mut case.operands, case.buffers.output(dtype, shape)))
        };
    vec![
        ("bf16, heads of 128", plain(model(128))),
        ("f16", plain(Config::new(DType::F16, 4, 1, 128).with_page_size(128))),
        ("f32", plain(Config::new(DType::F32, 4, 1, 128).with_page_size(128))),
        (
            "f32 queries on a narrower cache",
            plain(Config::new(DType::F32, 4, 1, 128).with_cache_type(DType::F16)),
        ),
        (
            "f32 for MLA, or heads over 256",
            plain(Config::new(DType::F32, 4, 1, 320).with_values_in_keys(256).with_page_size(128)),
        ),
        ("pages of 1 token", plain(model(128).with_page_size(1))),
        ("heads of 192/128", plain(model(192).with_value_size(128))),
        ("heads of 256", plain(model(256))),
        ("heads of 512", plain(model(512))),
        ("e4m3 cache", plain(model(128).with_cache_type(DType::E4M3))),
        ("e5m2 cache and queries", plain(Config::new(DType::E5M2, 4, 1, 128))),
        ("MLA, plain bf16", plain(mla(DType::BF16, Plain))),
        ("MLA, shuffled bf16", plain(mla(DType::BF16, Shuffled))),
        ("MLA, plain or shuffled fp8", plain(mla(DType::E4M3, Shuffled))),
        ("MLA, NVFP4", plain(mla(DType::Nvfp4, Shuffled))),
        (
            "MLA in two tensors",
            crate::generate::plain(mla(DType::BF16, Plain).with_rope_cache_type(DType::BF16), 1, 1),
        ),
        (
            "keys and values of two types",
            crate::generate::plain(model(128).with_value_cache_type(DType::E4M3), 1, 1),
        ),
        (
            "a scale for each token",
            crate::generate::plain(model(128).with_cache_type(DType::E4M3).with_token_scales(true), 1, 1),
        ),
        ("heads of any size", plain(model(59))),
        ("packed keys", crate::generate::packed(model(128), &[2])),
        (
            "left padding in pages",
            with(model(128), |case| case.batch.first_slots = Some(case.buffers.indices(&[0]))),
        ),
        ("chunks", plain(model(128).with_chunk(8))),
        (
            "spans",
            with(model(128).with_causal(true), |case| {
                case.batch.spans = Some(case.buffers.output(DType::I32, &[1, 1, 2]))
            }),
        ),
        ("a stride of keys", with(model(128), |case| case.batch.key_stride = 2)),
        ("left and right windows", plain(model(128).with_window_left(9).with_window_right(9))),
        ("soft cap", plain(model(128).with_soft_cap(30.0))),
        ("ALiBi", option(DType::F32, &[4], |to, tensor| to.alibi_slopes = Some(tensor))),
        ("sinks", option(DType::F32, &[4], |to, tensor| to.sinks = Some(tensor))),
        ("relative bias", option(DType::F32, &[1, 4, 8], |to, tensor| to.relative_bias = Some(tensor))),
        ("bias by distance", option(DType::F32, &[4, 9], |to, tensor| to.distance_bias = Some(tensor))),
        ("additive bias", option(DType::F32, &[1; 4], |to, tensor| to.bias = Some(tensor))),
        ("boolean mask", option(DType::Bool, &[1; 4], |to, tensor| to.mask = Some(tensor))),
        ("tree mask", option(DType::I64, &[1, 1], |to, tensor| to.tree_mask = Some(tensor))),
        ("your own score function", option(DType::I32, &[1], |to, tensor| to.extras = vec![tensor; 2])),
        ("scales on the device", option(DType::F32, &[1], |to, tensor| to.k_scale = tensor.into())),
        ("batch invariance", plain(model(128).with_batch_invariant(true))),
        ("MLA in 656 bytes", crate::generate::attention_from_groups(0, false)),
        ("lists of keys", listed(model(128).with_key_lists(2), &[1, 2])),
        ("lists of blocks", listed(model(128).with_block_lists(2, 128, 128), &[1, 1, 1, 2])),
        ("`index`", crate::generate::index(0, false)),
        ("`top_k`", crate::generate::top_k(0)),
        ("`write`", crate::generate::write(0)),
        ("`append`", crate::generate::append(2)),
        ("`write_mla_cache`", crate::generate::mla_write(2)),
        ("`copy_pages`", crate::generate::page_copy(0)),
        ("`merge`", crate::generate::merge(0)),
    ]
}

fn cell(gpu: &Gpu<DryRun>, case: &Case) -> &'static str {
    launch(&case.operation, gpu, &Vec::from_iter(case.buffers.0.iter().map(Vec::len)), |bytes| bytes);
    let launches = gpu.executor().take_launches();
    match launches
        .into_iter()
        .find_map(|launch| if let Kernel::Attend(bp) = launch.0 { Some(bp) } else { None })
    {
        Some(bp) if bp.problem.tma_keys.is_some() => "yes, TMA",
        Some(bp) if bp.arch != attn_kernels::Arch::of(gpu.device(), gpu.target()) => "yes, portable",
        _ => "yes",
    }
}

#[test]
fn the_docs_have_the_table() {
    let portable = described("H100").with_target(Target::Portable).unwrap();
    let gpus = [
        described("H100"),
        described("A100"),
        described("RTX 4090"),
        described("MI355X"),
        described("MI300X"),
        described("RX 7900"),
        portable,
        described("integrated"),
    ];
    let mut table =
        "| Feature | Hopper | sm_80 | sm_89, sm_120 | gfx950 | gfx942 | RDNA | Portable | Portable, 32 KiB |\n"
            .to_owned();
    table += &format!("|{}\n", " --- |".repeat(gpus.len() + 1));
    for (name, case) in features() {
        table += &format!("| {name} | {} |\n", gpus.each_ref().map(|gpu| cell(gpu, &case)).join(" | "));
    }
    assert!(
        std::fs::read_to_string(PAGE).unwrap_or_default().contains(&table),
        "{PAGE} should have:\n{table}"
    );
}
