//! Finds which of a unit's key tiles the mask, the bias and the user's function hide whole, or leave untouched.

use super::bias::hides;
use super::grid::{Eight, has_whole_eights, read};
use crate::abi::number::element;
use crate::abi::{
    Args, Aux, Chunk, FLAT_THREADS, Item, Span, View, bits_before, div_ceil, judge_tile, tiles_of,
};
use crate::chip::Block;
use attn_spec::DType;
use cubecl::prelude::*;

/// The rows of a grid that a thread has in flight together. More would take the registers of other blocks.
const BATCH: u32 = 8;

/// A chunk of coverage for each of the mask, the bias and the user's function.
type Findings = Shared<[Atomic<u32>]>;

/// For all threads together. A unit's first item stands for it. Units that share their coverage take turns at its
/// stretches, and so do the blocks along the grid's second axis.
#[cube]
pub fn survey_unit(item: &Item, is_listed: bool, args: &mut Args, #[comptime] block: Block) {
    let (size, keys) = comptime![(block.stretch.unwrap(), block.tiles.keys)];
    let findings = Findings::new_slice(12usize);
    let heads = args.scalars.coverage.sharing_heads;
    let mut rounds = Shared::<[u32]>::new_slice(1usize);
    sync_cube();
    if UNIT_POS_X == 0 {
        let is_mine = is_listed && item.leads();
        let stretches = div_ceil(item.kv_len, size * keys).min(args.scalars.coverage.stretches);
        rounds[0] = select(is_mine, (stretches + heads - 1 - item.kv_head % heads) / heads, 0u32);
    }
    for round in range_stepped(CUBE_POS_Y, workgroup_uniform_load(&rounds[0]), CUBE_COUNT_Y) {
        let stretch = round * heads + item.kv_head % heads;
        if UNIT_POS_X < 12 {
            findings[UNIT_POS_X as usize].store(0u32);
        }
        sync_cube();
        let queries = (
            item.query_and_head(0u32, args.problem.group).0,
            item.query_and_head(item.rows, args.problem.group).0,
        );
        let (first, count) = tiles_of(
            args.first_key(item, item.position + queries.0 as i32),
            args.end_key(item, item.request, item.position + queries.1 as i32),
            keys,
        );
        let origin = stretch * size;
        let tiles = Tiles {
            origin,
            first: first.max(origin) - origin,
            end: (first + count).clamp(origin, origin + size) - origin,
        };
        read_grid(&findings, &tiles, queries, item, args, Aux::Mask, block);
        read_grid(&findings, &tiles, queries, item, args, Aux::Bias, block);
        ask_hook(&findings, &tiles, queries, item, args, keys);
        sync_cube();
        if UNIT_POS_X == 0 {
            let at = args.coverage_start(item, block.tiles.rows) + stretch;
            args.slices.carry[at as usize] = combine(&findings, &tiles, args);
        }
        sync_cube();
    }
}

/// Those of the stretch from tile `origin` that the window shows.
#[derive(CubeType)]
struct Tiles {
    origin: u32,
    first: u32,
    end: u32,
}

#[cube]
fn note(findings: &Findings, #[comptime] source: usize, tile: u32, found: (bool, bool)) {
    let (word, bit) = (4 * source + tile as usize / 32, 1u32 << (tile % 32));
    if found.0 {
        findings[word].fetch_or(bit);
    }
    if found.1 {
        findings[word + 2].fetch_or(bit);
    }
}

#[cube]
fn combine(findings: &Findings, tiles: &Tiles, args: &Args) -> Chunk {
    let problem = comptime![args.problem];
    let given = comptime![[
        problem.has(Aux::Mask),
        problem.has(Aux::Bias),
        problem.custom.is_some_and(|hook| hook.judges_tiles())
    ]];
    let mut coverage = Chunk::empty();
    #[unroll]
    for word in 0..2usize {
        let mut shown = u32::MAX.runtime();
        let mut touched = 0u32;
        #[unroll]
        for source in 0..3usize {
            if comptime![given[source]] {
                shown &= findings[4 * source + word].load();
                touched |= findings[4 * source + word + 2].load();
            }
        }
        // A tree mask can bring other tiles into an item.
        let unknown =
            bits_before(tiles.first, word as u32) | (bits_before(tiles.end, word as u32) ^ u32::MAX);
        coverage.insert(word, shown | unknown);
        coverage.insert(word + 2, touched | unknown);
    }
    coverage
}

/// Each thread goes down eight columns at a time, until they have turned out both shown and touched.
#[cube]
fn read_grid(
    findings: &Findings,
    tiles: &Tiles,
    queries: (u32, u32),
    item: &Item,
    args: &Args,
    #[comptime] grid: Aux,
    #[comptime] block: Block,
) {
    if let Some(dtype) = comptime![args.problem.aux[grid as usize]] {
        let (view, eights) = (args.aux(grid), block.tiles.keys / 8);
        let by_head = view.layout.b.last > 0;
        let rows = select(by_head, item.rows, (queries.1 - queries.0).min(view.layout.c.last) + 1);
        for column in range_stepped(tiles.first * eights + UNIT_POS_X, tiles.end * eights, FLAT_THREADS) {
            let stride = comptime![args.problem.key_stride];
            let place = item.key_offset + 8 * stride * (tiles.origin * eights + column);
            let mut row = 0u32;
            let mut shown = false;
            let mut touched = false;
            while row < rows && !(shown && touched) {
                let per_row = comptime![2 * dtype.bytes()];
                let mut batch = Sequence::<Eight>::new();
                #[unroll]
                for n in 0..BATCH {
                    batch.push(Eight {
                        row: row_start(view, (row + n).min(rows - 1), queries.0, item, args),
                        place,
                    });
                }
                let words = read(view, &batch, has_whole_eights(place, 8u32, args, grid), stride, block.arch);
                #[unroll]
                for n in 0..BATCH as usize * per_row {
                    let found = judge_word(words.index(n / per_row)[n % per_row], dtype);
                    shown |= found.0;
                    touched |= found.1;
                }
                row += BATCH;
            }
            note(findings, comptime![(grid == Aux::Bias) as usize], column / eights, (shown, touched));
        }
    }
}

/// The item's `n`th row of a grid, or where heads share their rows, that of its `n`th query.
#[cube]
fn row_start(view: &View, n: u32, first_query: u32, item: &Item, args: &Args) -> usize {
    let (query, head) = item.query_and_head(n, args.problem.group);
    view.row(item.request, head, select(view.layout.b.last > 0, query, first_query + n))
}

/// Whether any element of a word (shows its key, changes its score).
#[cube]
fn judge_word(word: u32, #[comptime] dtype: DType) -> (bool, bool) {
    if dtype == DType::Bool {
        (word != 0, (((word & 0x7f7f_7f7f) + 0x7f7f_7f7f) | word) & 0x8080_8080u32 != 0x8080_8080u32)
    } else if dtype == DType::F32 {
        (!hides(element(word, 0u32, dtype)), word & 0x7fff_ffff != 0)
    } else {
        (!(hides(element(word, 0u32, dtype)) & hides(element(word, 1u32, dtype))), word & 0x7fff_7fff != 0)
    }
}

#[cube]
fn ask_hook(
    findings: &Findings,
    tiles: &Tiles,
    queries: (u32, u32),
    item: &Item,
    args: &Args,
    #[comptime] keys: u32,
) {
    if let Some(hook) = comptime![args.problem.custom.filter(|hook| hook.judges_tiles())] {
        if UNIT_POS_X >= tiles.first && UNIT_POS_X < tiles.end {
            let (group, stride, has_tree) =
                comptime![(args.problem.group, args.problem.key_stride, args.problem.has(Aux::Tree))];
            let (first_key, origin) =
                ((tiles.origin + UNIT_POS_X) * keys, item.position + item.key_offset as i32);
            // A tree mask moves a draft back, at most to the first.
            let place = item.key_offset + first_key * stride;
            let least_key = if has_tree { place.min(origin.max(0) as u32) } else { place };
            let span = Span {
                request: item.request,
                first_head: item.kv_head * group,
                last_head: item.kv_head * group + (group - 1),
                first_query: queries.0,
                last_query: queries.1,
                first_position: if has_tree { origin } else { origin + queries.0 as i32 },
                last_position: origin + queries.1 as i32,
                first_key: least_key,
                last_key: item.key_offset + ((first_key + keys).min(item.kv_len) - 1) * stride,
            };
            let (is_hidden, is_untouched) = judge_tile(&span, &args.extras, hook);
            note(findings, 2usize, UNIT_POS_X, (!is_hidden, !is_untouched));
        }
    }
}
