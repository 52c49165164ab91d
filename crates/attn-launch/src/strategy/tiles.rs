//! Tile shapes: the ideal for each chip, cut down to the shared memory at hand.

use super::blueprint;
use attn_kernels::{Arch, Tiles};
use attn_spec::{Config, DeviceInfo, Error, Lack, Result};

/// The most rows of each of the classes that the chips' tables tell apart.
pub(crate) const ROW_CLASSES: [usize; 4] = [16, 64, 4096, usize::MAX];

pub(crate) fn row_class(rows: usize) -> usize {
    ROW_CLASSES.partition_point(|limit| *limit < rows)
}

fn ideal(device: &DeviceInfo, arch: Arch, config: &Config, rows: usize) -> Tiles {
    (arch.tiling.ideal)(config, rows, device.shared_memory)
}

/// `ideal`, less whatever does not fit: first stages, then keys, then rows.
fn fit(device: &DeviceInfo, arch: Arch, config: &Config, ideal: Tiles) -> Result<Tiles> {
    let least_rows = ideal.warp_rows * arch.tiling.product_warps;
    let mut smaller = Vec::new();
    for rows in (least_rows..=ideal.rows).rev().step_by(least_rows as usize) {
        for keys in (ideal.keys.min(32)..=ideal.keys).rev().step_by(arch.tiling.key_step as usize) {
            for stages in (arch.tiling.least_stages..=ideal.stages.min(arch.tiling.most_stages)).rev() {
                let query_stages = (1..=ideal.query_stages).rev();
                smaller.extend(query_stages.map(|query_stages| Tiles {
                    rows,
                    keys,
                    stages,
                    query_stages,
                    ..ideal
                }));
            }
        }
    }
    smaller.extend((arch.tiling.last_resorts)(config));
    let mut needed = 0;
    for tiles in smaller {
        needed = blueprint(config, arch, tiles).block().shared_bytes();
        if needed <= device.shared_memory {
            return Ok(tiles);
        }
    }
    let (Config { head_size, value_size, .. }, DeviceInfo { name, shared_memory, .. }) = (config, device);
    Err(Error::Unsupported(Lack::Capacity(format!(
        "heads of {head_size}/{value_size} need {needed} bytes of shared memory: {name} has {shared_memory}"
    ))))
}

/// The tiles for requests of about `rows` rows.
pub(crate) fn choose(device: &DeviceInfo, arch: Arch, config: &Config, rows: usize) -> Result<Tiles> {
    // One kernel for every batch leaves nothing that could round differently. Its tiles are a compromise.
    let rows = if config.batch_invariant { arch.tiling.invariant_rows } else { rows };
    let tiles =
        fit(device, arch, config, ideal(device, arch, config, rows.min(config.list_rows().unwrap_or(rows))))?;
    // A tile that lies inside one listed block is copied and masked as a whole.
    let least = if config.fp8_products { 64 } else { 32 };
    let divides = |keys: &u32| {
        config.sparsity.is_some_and(|sparsity| sparsity.keys.is_multiple_of(*keys as usize))
            && keys.is_multiple_of(if config.fp8_products { least } else { arch.tiling.key_step })
    };
    Ok(Tiles { keys: (least..=tiles.keys).rfind(divides).unwrap_or(tiles.keys), ..tiles })
}

/// All the tiles that tuning may choose for `rows`, the chosen ones first: the ideals of this class of rows and
/// its neighbours, with other numbers of keys and stages.
pub(crate) fn candidates(device: &DeviceInfo, arch: Arch, config: &Config, rows: usize) -> Vec<Tiles> {
    let class = row_class(rows);
    let near = ROW_CLASSES.iter().enumerate().filter(|(other, _)| other.abs_diff(class) <= 1);
    let mut ideals: Vec<_> = near.map(|(_, rows)| ideal(device, arch, config, *rows)).collect();
    // Fewer rows in a tile than a request has would read its keys many times, and many more would idle.
    let own = ideal(device, arch, config, rows);
    ideals.retain(|other| if rows > 64 { other.rows >= 64 } else { other.rows == own.rows });

    let mut found = Vec::from_iter(choose(device, arch, config, rows).ok());
    for base in ideals {
        let keys = |keys: u32| keys.next_multiple_of(arch.tiling.key_step).max(32);
        let mut variants = vec![
            base,
            Tiles { keys: keys(base.keys / 2), stages: 2 * base.stages, ..base },
            Tiles { keys: keys(base.keys * 3 / 4), stages: base.stages + 1, ..base },
            Tiles { stages: base.stages + 1, ..base },
            Tiles { stages: base.stages - 1, ..base },
            Tiles { overlapped: false, ..base },
        ];
        let more_keys =
            Tiles { keys: keys(base.keys * 3 / 2).min(128.max(base.keys)), overlapped: false, ..base };
        variants.extend((config.value_size <= arch.tiling.widest_with_more_keys).then_some(more_keys));
        for tiles in variants.into_iter().filter_map(|variant| fit(device, arch, config, variant).ok()) {
            found.extend((!found.contains(&tiles)).then_some(tiles));
        }
    }
    found
}
