//! Tiles that are hidden whole are never read: their pages may be bad, and nothing is reported.

use crate::devices::On;
use crate::generate;
use crate::support::{assert_matches, check, reference};
use attn_cases::{Case, Operation};
use attn_launch::score::prelude::*;
use attn_launch::{Attention, Config, DType, Keys};
use attn_ref::number::{byte_offset, encode};
use std::ops::Range;

const KEYS: usize = 20_000;
const PAGE: usize = 16;
/// No tile has more keys.
const TILE: usize = 256;
/// Runs of keys that lie in several stretches, with empty ones between. Only the second has a whole tile.
const SHOWN: [Range<u32>; 3] = [3..9, 700..1500, 18_000..18_050];

fn is_shown(key: usize) -> bool {
    SHOWN.iter().any(|run| run.contains(&(key as u32)))
}

/// Shows [`SHOWN`].
struct Runs;

#[cube]
fn meets(first: u32, last: u32, #[comptime] run: usize) -> bool {
    last >= comptime![SHOWN[run].start] && first < comptime![SHOWN[run].end]
}

#[cube]
fn meets_any(first: u32, last: u32) -> bool {
    meets(first, last, 0usize) || meets(first, last, 1usize) || meets(first, last, 2usize)
}

#[cube]
impl Score for Runs {
    const EXTRAS: usize = 0;

    fn score(score: f32, _pair: &Pair, _extras: &Sequence<View>) -> f32 {
        score
    }

    fn is_visible(pair: &Pair, _extras: &Sequence<View>) -> bool {
        meets_any(pair.key, pair.key)
    }
}

#[cube]
impl TileScore for Runs {
    fn hides(span: &Span, _extras: &Sequence<View>) -> bool {
        !meets_any(span.first_key, span.last_key)
    }

    fn leaves_untouched(span: &Span, _extras: &Sequence<View>) -> bool {
        meets(span.last_key, span.first_key, 1usize)
    }
}

/// One request that sees only [`SHOWN`], by a mask or by a bias of `dtype`.
fn hidden_by(dtype: DType, config: Config, queries: usize) -> Case {
    let mut case = generate::with_lens(config, &[(queries, KEYS)]);
    let Operation::Attend { operands, .. } = &mut case.operation else { unreachable!() };
    let [hidden, shown] = if dtype == DType::Bool { [0.0, 1.0] } else { [f64::NEG_INFINITY, 0.0] };
    let grid = case
        .buffers
        .tabulate(dtype, &[1, 1, queries, KEYS], |i| if is_shown(i % KEYS) { shown } else { hidden });
    *if dtype == DType::Bool { &mut operands.mask } else { &mut operands.bias } = Some(grid);
    case
}

fn with_bad_pages(mut case: Case) -> Case {
    let Operation::Attend { batch, .. } = &case.operation else { unreachable!() };
    let Keys::Table { table, .. } = &batch.keys else { unreachable!() };
    for page in 0..KEYS / PAGE {
        if !((page * PAGE).saturating_sub(TILE)..(page + 1) * PAGE + TILE).any(is_shown) {
            encode(table.dtype, -1.0, &mut case.buffers.0[table.buffer][byte_offset(table, &[0, page])..]);
        }
    }
    case
}

/// So many heads on one multiprocessor are not split. Splits would each keep one tile.
fn unsplit() -> Config {
    Config::new(DType::BF16, 12, 12, 8).with_page_size(PAGE)
}

fn a_mask_or_a_bias_skips_them(on: On) {
    let gpu = on.runner_with(Some(1));
    for (dtype, queries) in [(DType::Bool, 9), (DType::BF16, 9), (DType::F32, 1)] {
        let case = hidden_by(dtype, unsplit(), queries);
        let results = gpu.run(&with_bad_pages(case.clone()));
        assert_matches(&format!("hidden by {dtype}"), &case, &results, &reference(&case));
        assert!(gpu.status().is_ok(), "{dtype} did not skip");
    }
}

fn splits_and_row_tiles_each_find_their_own(on: On) {
    let config = Config::new(DType::BF16, 4, 2, 8).with_page_size(PAGE).with_causal(true);
    check("a masked chunk", &hidden_by(DType::Bool, config, 150), &*on.runner());
}

fn a_score_function_skips_them(on: On) {
    let gpu = on.open_with(|device| device.multiprocessors = 1);
    let case = hidden_by(DType::Bool, unsplit(), 9);
    let buffers = with_bad_pages(case.clone()).upload(&gpu).unwrap();
    let Operation::Attend { config, batch, operands } = &case.operation else { unreachable!() };
    let mut operands = operands.map(|id| &buffers[*id]);
    operands.mask = None;
    let attention = Attention::new(&gpu, config.clone()).unwrap().with_tile_score::<Runs>();
    attention.run(&attention.plan_owned(batch.map(|id| buffers[*id].clone())).unwrap(), &operands).unwrap();
    assert_matches("runs", &case, &[gpu.download(operands.out.buffer).unwrap()], &reference(&case));
}

on_every_target! {
    [gpus]
    grids = a_mask_or_a_bias_skips_them;
    chunk = splits_and_row_tiles_each_find_their_own;
    score_function = a_score_function_skips_them;
}
