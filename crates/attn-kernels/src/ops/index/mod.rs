//! The indexer. It makes attention's first product with the sides exchanged: keys are the rows, and (token, head) pairs the
//! columns, so that a lane sums most of a token's heads by itself. A block keeps a few tokens, and streams a share of their keys.

mod blueprint;
mod keys;
mod run;

use super::flat::flat_block;
use crate::abi::{PieceWords, div_ceil};
use crate::chip::{self, Block, partner};
use crate::kv::{Row, copy_pieces};
use crate::layout::{Place, RegisterTile, Smem, ThreadMap, Tile, part};
use crate::plan::report_falling_offsets;
pub use blueprint::*;
use cubecl::prelude::*;
use keys::{NAN, fetch, look_up, own_row, own_rows};
use run::Run;

#[cube]
pub fn index(args: &mut IndexArgs, #[comptime] block: Block) {
    let (bp, tokens) = comptime![(args.bp, args.bp.tokens())];
    chip::declare_attention(block);
    let mut smem = chip::shared_memory(block);
    smem.item_rows = bp.tiles.rows;
    let groups = div_ceil(args.scalars.tokens, tokens).max(1);
    // The last tokens see the most keys, and so start first.
    let (first, share) = ((groups - 1 - flat_block() % groups) * tokens, flat_block() / groups);
    let end = args.scalars.first_token + (first + tokens).min(args.scalars.tokens);
    let mut token = args.scalars.first_token + first;
    while token < end && share < args.scalars.shares {
        let run = Run::find(token, end, args, &mut smem, block);
        mark_unseen(&run, share, args, block);
        let all = div_ceil(run.keys, bp.tiles.rows);
        let each = div_ceil(all, args.scalars.shares).max(args.scalars.least_tiles);
        if share * each < all {
            walk(&run, share * each, all.min(share * each + each), args, &mut smem, block);
        }
        token += run.tokens;
    }
    if flat_block() == 0 {
        report_falling_offsets(&args.slices.batch, &args.scalars.batch, &args.slices.status, block.workers());
    }
    chip::report_cut_loops(&args.slices.status, block.arch);
}

/// Where a token's scores start.
#[cube]
fn row_of(token: u32, args: &IndexArgs) -> usize {
    (token - args.scalars.first_token) as usize * args.scalars.score_stride as usize
}

#[cube]
fn mark_unseen(run: &Run, share: u32, args: &mut IndexArgs, #[comptime] block: Block) {
    for n in 0..run.tokens {
        let (seen, threads) = (run.seen(n, args), block.workers());
        if comptime![args.bp.fills] {
            let (start, bits) = (
                row_of(run.first + n, args),
                select(run.spoilt == 1, NAN, comptime![f32::NEG_INFINITY.to_bits()].runtime()),
            );
            for key in range_stepped(
                seen + share * threads + UNIT_POS_X,
                args.scalars.columns,
                args.scalars.shares * threads,
            ) {
                args.slices.scores[start + key as usize] = bits;
            }
        } else if share + UNIT_POS_X == 0 {
            args.slices.seen[(run.first + n - args.scalars.first_token) as usize] = seen;
        }
    }
}

/// Copies the run's queries, and gives half the weight of each of a lane's columns.
#[cube]
fn load_tokens(run: &Run, args: &IndexArgs, smem: &mut Smem, #[comptime] block: Block) -> Array<f32> {
    let (bp, fragment) = comptime![(args.bp, block.score_fragment())];
    let (per_row, padded) = comptime![(fragment.per_row(bp.tiles.keys), bp.tiles.keys / bp.product_tokens())];
    let mut weights = Array::<f32>::new(per_row * bp.tiles.stages as usize);
    #[unroll]
    for product in 0..bp.tiles.stages {
        let (tile, first) = (Tile::in_stage(product, block.keys), product * bp.product_tokens());
        for pass in 0..comptime![ThreadMap::copying(block.keys.ty).passes()] {
            let to = Place::copying(&tile, pass);
            let (token, head) = (first + to.row / padded, to.row % padded);
            let live = token < run.tokens && head < bp.heads;
            let start = select(live, args.scalars.q.offset(0u32, run.first + token, head), 0usize);
            copy_pieces::<PieceWords>(
                &args.slices.q,
                0u32,
                Row { start, slot: 0u32, live },
                &to,
                &args.slices.table,
                smem,
                block.arch,
            );
        }
        #[unroll]
        for n in 0..per_row {
            let (token, head) = (
                first + fragment.column(n) / padded,
                fragment.column(n) % padded + part(block.warps) * fragment.run as u32,
            );
            let weight = args.views.index(0usize).get(run.first + token, head, 0u32, 0u32);
            weights[product as usize * per_row + n] = select(head < bp.heads, 0.5 * weight, 0.0f32);
        }
    }
    weights
}

#[cube]
fn assign(to: &mut Array<u32>, from: &Array<u32>) {
    #[unroll]
    for i in 0..to.len() {
        to[i] = from[i];
    }
}

/// Scores the tiles from `first` to `end`. Unless lanes hold the keys, the next tile is in flight meanwhile.
#[cube]
fn walk(run: &Run, first: u32, end: u32, args: &mut IndexArgs, smem: &mut Smem, #[comptime] block: Block) {
    let (bp, is_held) = comptime![(args.bp, block.queries.ty.is_held)];
    let mut pages = look_up(run, first, args, block);
    let weights = load_tokens(run, args, smem, block);
    let mut coming = fetch(run, first, &pages, args, smem, block);
    assign(&mut pages, &look_up(run, first + 1, args, block));
    for tile in first..end {
        let mut scales = Array::<u32>::new(comptime![own_rows(block)]);
        receive(block, bp.arch.producers > 0);
        assign(&mut scales, &coming);
        if !is_held {
            advance(run, tile + 1, end, &mut pages, &mut coming, args, smem, block);
        }
        #[unroll]
        for product in 0..bp.tiles.stages {
            let mut dots =
                RegisterTile::zeros(block.score_fragment(), block.warps.fragment.per_row(bp.tiles.keys));
            chip::qk(
                &mut dots,
                &Tile::staged(tile, block.queries),
                &Tile::in_stage(product, block.keys),
                smem,
                false,
                block,
            );
            if bp.arch.producers > 0 {
                chip::await_products(&mut dots, 0u32);
            }
            deliver(&dots, &weights, &scales, run, tile, args, smem, product, block);
        }
        if is_held {
            advance(run, tile + 1, end, &mut pages, &mut coming, args, smem, block);
        }
    }
}

/// Waits until every thread can read all that was copied, and the tensor cores too if they `read_apart`.
#[cube]
fn receive(#[comptime] block: Block, #[comptime] read_apart: bool) {
    chip::await_copies(
        false,
        comptime![Block { tiles: crate::abi::Tiles { stages: 1, ..block.tiles }, ..block }],
    );
    if read_apart {
        chip::fence_copies();
    }
    sync_cube();
}

/// Fetches `tile` if it lies before `end`, and looks up the next.
#[cube]
#[expect(clippy::too_many_arguments, reason = "CubeCL cannot keep references in a struct")]
fn advance(
    run: &Run,
    tile: u32,
    end: u32,
    pages: &mut Array<u32>,
    scales: &mut Array<u32>,
    args: &IndexArgs,
    smem: &mut Smem,
    #[comptime] block: Block,
) {
    if tile < end {
        assign(scales, &fetch(run, tile, &*pages, args, smem, block));
        assign(pages, &look_up(run, tile + 1, args, block));
    }
}

/// Sums the heads of each token of a `product`, and writes its scores.
#[cube]
#[expect(clippy::too_many_arguments, reason = "CubeCL cannot keep references in a struct")]
fn deliver(
    dots: &RegisterTile,
    weights: &Array<f32>,
    scales: &Array<u32>,
    run: &Run,
    tile: u32,
    args: &mut IndexArgs,
    smem: &mut Smem,
    #[comptime] product: u32,
    #[comptime] block: Block,
) {
    let (fragment, tokens) = comptime![(dots.fragment, args.bp.product_tokens() as usize)];
    let (heads, skipped) = comptime![(dots.per_row / tokens, product as usize * dots.per_row)];
    let (count, own) = (comptime![tokens * fragment.rows], part(block.warps));
    let mut sums = Array::<f32>::new(count);
    #[unroll]
    for i in 0..count {
        let (token, row) = comptime![(i / fragment.rows, i % fragment.rows)];
        #[unroll]
        for n in token * heads..token * heads + heads {
            // This is twice the positive part, and keeps a NaN.
            sums[i] = fma(dots.get(row, n) + dots.get(row, n).abs(), weights[skipped + n], sums[i]);
        }
    }
    // While the sums come in pairs, partners take one of each. A lane is left with those whose last bits are its own.
    let halvings = comptime![count.trailing_zeros().min(fragment.partners.ilog2())];
    #[unroll]
    for level in 0..fragment.partners.ilog2() {
        let (is_odd, distance) = ((own >> level) % 2 == 1, comptime![fragment.partner_stride << level]);
        #[unroll]
        for i in 0..comptime![count >> halvings.min(level + 1)] {
            let (even, odd) =
                if level < halvings { (sums[2 * i], sums[2 * i + 1]) } else { (sums[i], sums[i]) };
            sums[i] =
                select(is_odd, odd, even) + partner(select(is_odd, even, odd), distance, smem, block.arch);
        }
    }
    #[unroll]
    for i in 0..comptime![count >> halvings] {
        let number = comptime![(i as u32) << halvings] + own % comptime![1u32 << halvings];
        let (token, row) =
            (number / fragment.rows as u32 + product * tokens as u32, comptime![i % own_rows(block)]);
        let key = tile * block.tiles.rows + own_row(row, block);
        let seen = run.seen(token, args);
        if own >> halvings == 0 && key < seen {
            let start = row_of(run.first + token, args);
            args.slices.scores[start + key as usize] =
                u32::reinterpret(sums[i] * f32::reinterpret(scales[row]));
        }
    }
}
