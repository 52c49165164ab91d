//! The check of what the attention kernel assumes.

use crate::support::described;
use attn_kernels::{Aux, Blueprint, Format, Paging, Problem, Scoring, Tiles};
use attn_launch::strategy::{Arch, Choice, tuning::Shape};
use attn_launch::{Attention, Batch, Config, DType};
use itertools::iproduct;

#[test]
fn what_the_kernel_assumes_away_is_refused_in_words() {
    let (gpu, config) = (described("H100"), Config::new(DType::BF16, 8, 2, 128));
    let tiles =
        Attention::new(&gpu, config.clone()).unwrap().strategy(&Batch::dense(1, 512, 512)).unwrap().tiles;
    let sound =
        Blueprint { problem: Problem::new(&config), arch: Arch::of(gpu.device(), gpu.target()), tiles };
    assert_eq!(sound.validate(), Ok(()));

    type Damage = fn(&mut Blueprint);
    let cases: [(Damage, &str); 12] = [
        (|bp| bp.problem.head_size = 100, "whole eights"),
        (|bp| (bp.problem.values_in_keys, bp.problem.value_size) = (true, 256), "fit in their keys"),
        (|bp| bp.problem.cache = Format::new(DType::F32), "f32 in the queries and both caches"),
        (|bp| bp.problem.cache = Format::new(DType::Nvfp4), "shuffled layout"),
        (
            |bp| (bp.problem.scoring, bp.problem.aux[Aux::Bias as usize]) = (Scoring::Raw, Some(DType::F32)),
            "scaled",
        ),
        (|bp| bp.problem.tree_window = true, "a tree mask"),
        (|bp| bp.problem.rope_size = 8, "whole panels"),
        (
            |bp| {
                (bp.problem.tma_keys, bp.problem.paging) =
                    (Some(16), Some(Paging { page_size: 8, wide: false, has_table: true }))
            },
            "TMA",
        ),
        (|bp| bp.tiles.rows = 48, "whole warps"),
        (|bp| bp.tiles.warp_rows = 0, "whole warps"),
        (|bp| bp.tiles.keys = 0, "steps of keys"),
        (|bp| bp.tiles.stages = 1, "stages"),
    ];
    for (damage, need) in cases {
        let mut damaged = sound;
        damage(&mut damaged);
        let refusal = damaged.validate().expect_err(need).to_string();
        assert!(refusal.contains(need), "{refusal}");
    }
}

/// Or else a table would load, and the calls that it serves would fail.
#[test]
fn the_kernel_takes_all_tiles_that_a_table_may_name() {
    let rows = [4, 8, 16, 32, 48, 64, 80, 96, 112, 128, 192, 256];
    let keys = [8, 16, 32, 48, 64, 80, 96, 112, 128, 160, 256];
    let all_tiles = iproduct!(rows, [4, 8, 16, 32], [1, 2, 4], keys, [1, 2, 6], [1, 2], [false, true]).map(
        |(rows, warp_rows, column_warps, keys, stages, query_stages, overlapped)| Tiles {
            rows,
            warp_rows,
            column_warps,
            keys,
            stages,
            query_stages,
            overlapped,
        },
    );
    let config = |size| Config::new(DType::BF16, 8, 1, size);
    let configs = [
        config(64),
        config(128).with_cache_type(DType::E4M3),
        config(256),
        config(512),
        config(576).with_values_in_keys(512),
        Config::new(DType::F32, 8, 1, 128),
    ];
    for (gpu, config) in iproduct!(
        &["A100", "H100", "MI355X", "MI300X", "RX 7900", "integrated", "Vulkan", "software Vulkan"]
            .map(described),
        &configs
    ) {
        let (device, target) = (gpu.device(), gpu.target_for(config));
        let shape = Shape::new(target, config, &Batch::<&usize>::dense(1, 1, 9));
        let named =
            all_tiles.clone().filter(|tiles| shape.accepts(device, Choice { tiles: *tiles, waves: None }));
        let (problem, arch) = (Problem::new(config), Arch::of(device, target));
        let checks =
            Vec::from_iter(named.map(|tiles| (tiles, Blueprint { problem, arch, tiles }.validate())));
        assert!(!checks.is_empty(), "{device} takes no tiles for {config:?}");
        assert_eq!(checks.iter().find(|check| check.1.is_err()), None, "{device}: {config:?}");
    }
}
