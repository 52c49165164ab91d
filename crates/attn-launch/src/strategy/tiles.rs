//! Tile shapes: the ideal for each chip, cut down to the shared memory at hand.

use super::blueprint;
use attn_kernels::{Arch, Tiles};
use attn_spec::{Config, DeviceInfo, Error, Lack, Result};

const fn shape(rows: u32, warp_rows: u32, column_warps: u32, keys: u32, stages: u32) -> Tiles {
    Tiles { rows, warp_rows, column_warps, keys, stages, query_stages: 1, overlapped: false }
}

/// The most rows of each of the classes that the tables below tell apart.
pub(crate) const ROW_CLASSES: [usize; 4] = [16, 64, 4096, usize::MAX];

pub(crate) fn row_class(rows: usize) -> usize {
    ROW_CLASSES.partition_point(|limit| *limit < rows)
}

fn is_narrow(config: &Config) -> bool {
    config.cache_type.bytes() == 1
}

/// Memory is fastest with about 96 KiB of stages in each multiprocessor: more in flight makes it slower. Threads that
/// gather are slower to refill a stage than the copy engine, and need a third more.
fn decode_stages(config: &Config) -> u32 {
    let bytes: usize = if config.page_size.is_multiple_of(8) { 96 << 10 } else { 128 << 10 };
    let value_size = if config.values_in_keys { 0 } else { config.value_size };
    bytes.div_ceil(64 * 2 * (config.head_size + value_size)).clamp(2, 6) as u32
}

/// Registers set these limits. A third warpgroup hides more of the softmax and reads keys less often, but its
/// larger items fill the device less evenly.
fn hopper(config: &Config, rows: usize) -> Tiles {
    // The warpgroups that expand a narrow cache take registers.
    let narrow = is_narrow(config);
    let tiles = match (rows, config.value_size) {
        (_, 257..) => shape(64, 16, 2, 64, 4),
        (..=64, ..=128) if narrow => shape(64, 16, 1, 128, 4),
        (..=64, _) if narrow => shape(64, 16, 1, 64, 6),
        (..=64, _) => shape(64, 16, 1, 64, decode_stages(config)),
        (_, ..=64) if narrow => shape(128, 16, 1, 128, 4),
        (_, ..=128) if narrow => shape(128, 16, 1, 96, 3),
        _ if narrow => shape(128, 16, 1, 48, 3),
        (_, ..=64) => shape(192, 16, 1, 128, 4),
        (4097.., ..=128) if config.head_size <= 128 => shape(192, 16, 1, 80, 3),
        (_, ..=128) => shape(128, 16, 1, 128, 2),
        (_, ..=192) => shape(128, 16, 1, 96, 2),
        _ => shape(128, 16, 1, 80, 2),
    };
    // With values in the keys, overlapping would hold two stages at once and starve the copies. With small
    // heads it would take the registers of a producer that mixes bulk copies and gathers.
    let mixes_copies = config.page_size.is_multiple_of(8) || config.window_left.is_some();
    let in_order = config.values_in_keys
        || tiles.column_warps > 1
        || (mixes_copies && tiles.rows * tiles.keys > 128 * 128);
    Tiles { query_stages: 2, overlapped: !in_order, ..tiles }
}

/// With few rows, warps can only divide the columns, 32 at a time.
fn column_warps(value_size: usize) -> u32 {
    if value_size.div_ceil(64).is_multiple_of(2) || value_size > 256 { 4 } else { 2 }
}

fn sm80(device: &DeviceInfo, config: &Config, rows: usize) -> Tiles {
    // The chips with little shared memory also have slower tensor cores, which warps of 16 rows can feed.
    let consumer = device.shared_memory < 128 << 10;
    match (rows, config.value_size) {
        (..=16, size @ ..=128) => shape(16, 16, column_warps(size), 64, 2),
        (..=16, size) => shape(16, 16, column_warps(size), 32, 2),
        (_, 257..) => shape(32, 16, 4, 32, 2),
        // As many keys as leave room for a second block.
        (_, 129..) => shape(64, 16, 1, if device.shared_memory < 200 << 10 { 32 } else { 64 }, 1),
        (..=64, _) => shape(64, 16, 1, 64, 2),
        (_, ..=64) => shape(128, 32, 1, 96, 1),
        _ if consumer => shape(128, 16, 1, 64, 2),
        _ => shape(128, 32, 1, 48, 1),
    }
}

/// For heads up to each size: the tiles for up to 16 rows, for up to 64, and for more.
const GFX950: [(usize, [Tiles; 3]); 5] = [
    (64, [shape(16, 16, 2, 256, 2), shape(64, 16, 1, 128, 2), shape(256, 32, 1, 64, 2)]),
    (128, [shape(16, 16, 4, 128, 2), shape(64, 16, 1, 128, 2), shape(256, 32, 1, 64, 2)]),
    (192, [shape(16, 16, 2, 96, 2), shape(64, 16, 1, 64, 2), shape(128, 32, 1, 64, 2)]),
    (256, [shape(16, 16, 4, 64, 2), shape(64, 16, 1, 32, 2), shape(128, 32, 1, 32, 2)]),
    (usize::MAX, [shape(16, 16, 4, 32, 3), shape(64, 16, 2, 32, 2), shape(64, 16, 2, 32, 2)]),
];

fn gfx950(config: &Config, rows: usize) -> Tiles {
    let size = config.head_size.max(config.value_size);
    let (_, by_rows) = GFX950[GFX950.partition_point(|(limit, _)| *limit < size)];
    let tiles = by_rows[usize::from(rows > 16) + usize::from(rows > 64)];
    // fp8 is converted on its way through registers, so it is a second block that hides latency, not a stage.
    if is_narrow(config) { Tiles { keys: tiles.keys.min(64), stages: 1, ..tiles } } else { tiles }
}

fn ideal(device: &DeviceInfo, arch: Arch, config: &Config, rows: usize) -> Tiles {
    match arch {
        Arch::Hopper => hopper(config, rows),
        Arch::Sm80 | Arch::Sm89 => sm80(device, config, rows),
        Arch::Gfx950 => gfx950(config, rows),
        Arch::Portable if rows <= 16 || config.value_size > 256 => {
            shape(16, 16, column_warps(config.value_size), 32, 1)
        }
        Arch::Portable => shape(64, 16, 1, 32, 1),
    }
}

fn key_step(arch: Arch) -> u32 {
    if matches!(arch, Arch::Gfx950 | Arch::Portable) { 32 } else { 16 }
}

fn least_stages(arch: Arch) -> u32 {
    if arch == Arch::Hopper { 2 } else { 1 }
}

/// `ideal`, less whatever does not fit: first stages, then keys, then rows.
fn fit(device: &DeviceInfo, arch: Arch, config: &Config, ideal: Tiles) -> Result<Tiles> {
    let least_rows = if arch == Arch::Hopper { 64 } else { ideal.warp_rows };
    let mut smaller = Vec::new();
    for rows in (least_rows..=ideal.rows).rev().step_by(least_rows as usize) {
        for keys in (32..=ideal.keys).rev().step_by(key_step(arch) as usize) {
            for stages in (least_stages(arch)..=ideal.stages).rev() {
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
    if arch == Arch::Portable {
        // For wide heads in the 16 or 32 KiB of a small GPU.
        let least = [(16, 16), (16, 8), (8, 8), (4, 8)];
        smaller.extend(least.map(|(rows, keys)| shape(rows, rows, column_warps(config.value_size), keys, 1)));
    }
    let mut needed = 0;
    for tiles in smaller {
        needed = blueprint(config, arch, tiles).shared_bytes();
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
    let compromise = if matches!(arch, Arch::Sm80 | Arch::Sm89) { 64 } else { 4096 };
    let rows = if config.batch_invariant { compromise } else { rows };
    fit(device, arch, config, ideal(device, arch, config, rows))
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
        let keys = |keys: u32| keys.next_multiple_of(key_step(arch)).max(32);
        let mut variants = vec![
            base,
            Tiles { keys: keys(base.keys / 2), stages: 2 * base.stages, ..base },
            Tiles { keys: keys(base.keys * 3 / 4), stages: base.stages + 1, ..base },
            Tiles { stages: base.stages + 1, ..base },
            Tiles { stages: base.stages - 1, ..base },
            Tiles { overlapped: false, ..base },
        ];
        // More keys take more registers, and where wgmma runs out of those it stops being asynchronous.
        let more_keys =
            Tiles { keys: keys(base.keys * 3 / 2).min(128.max(base.keys)), overlapped: false, ..base };
        variants.extend((arch != Arch::Hopper || config.value_size <= 128).then_some(more_keys));
        for tiles in variants.into_iter().filter_map(|variant| fit(device, arch, config, variant).ok()) {
            found.extend((!found.contains(&tiles)).then_some(tiles));
        }
    }
    found
}
