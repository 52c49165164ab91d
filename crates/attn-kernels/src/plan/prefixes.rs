//! The items of shared prefixes. They come first in the list, so that their members' own items tend to end last, and merge.

use super::cost::{round_up, share_out};
use super::divide::{Share, Unit};
use super::groups::{Board, Member};
use super::reduce::{Reduce, holds_for_any, list, over_block};
use super::request::{Request, TileRange};
use super::work::offsets_fall;
use crate::abi::{
    Chunk, Item, MOST_MEMBERS, PLAN_THREADS, PREFIX_LEVELS, PlanScalars, PlanSlices, PrefixScalars, Window,
    chunk, div_ceil, record,
};
use cubecl::prelude::*;

/// The keys that a prefix must spare each member, to pay for its merge.
const LEAST_SPARED: u32 = 384;
/// The part of a block's share of the work that an item of a prefix may be.
const LONGEST_SHARE: f32 = 0.75;

/// The keys that a group shares, beyond those of earlier levels.
#[derive(CubeType)]
struct Prefix {
    first_tile: u32,
    /// 0 if they are not worth sharing.
    tiles: u32,
    /// The members in a row tile, and the row tiles of one KV head.
    together: u32,
    row_tiles: u32,
}

#[cube]
impl Prefix {
    fn new(member: &Member, request: &Request, board: &Board, scalars: &PlanScalars) -> Prefix {
        let first_key = scalars
            .window
            .first_key(board.positions[member.leader as usize] as i32, request.lengths.key_offset);
        let first_tile = request.own_tile.max(first_key / scalars.tile_keys);
        let tiles = (member.common / scalars.tile_keys).max(first_tile) - first_tile;
        let (size, together) =
            (member.size.max(1), (scalars.tile_rows / request.rows.max(1)).clamp(1, MOST_MEMBERS));
        let row_tiles = div_ceil(size, together);
        let spared = tiles * scalars.tile_keys / size * (size - row_tiles);
        Prefix { first_tile, tiles: select(spared >= LEAST_SPARED, tiles, 0u32), together, row_tiles }
    }

    /// The `n`th of the group's items. Those that read the same keys are neighbours.
    fn item(
        &self,
        n: u32,
        splits: u32,
        first_member: u32,
        size: u32,
        request: &Request,
        scalars: &PlanScalars,
    ) -> Item {
        let (first, unit) = (n % self.row_tiles * self.together, n / self.row_tiles);
        let end = self.first_tile + self.tiles;
        let first_clear = select(scalars.window.left < Window::UNBOUNDED, end, 0u32);
        let range = TileRange { first: self.first_tile, count: self.tiles, first_clear, end_clear: end };
        let rows = (size - first).min(self.together) * request.rows;
        let share = Share {
            split: unit / scalars.kv_heads,
            splits,
            partials: 0u32,
            partial_row: 0u32,
            first_item: 0u32,
        };
        let mut item = Unit { kv_head: unit % scalars.kv_heads, first_row: 0u32, rows, range }
            .item(&share, request, scalars);
        item.split += request.prefix_results;
        item.counter = first_member + first;
        item.kv_len = end * scalars.tile_keys;
        item.streams = (self.row_tiles == 1) as u32;
        item.whole = 0;
        item.is_prefix = 1;
        item
    }
}

/// For one block.
#[cube]
pub fn list_prefixes(slices: &mut PlanSlices, scalars: &PlanScalars, table: &[u32], room: &PrefixScalars) {
    let (me, fall) = (UNIT_POS_X, offsets_fall(slices, scalars));
    let mut board = Board::new();
    let mut demands = list::<u32>();
    let mut items = 0u32;
    let mut partials = 0.0f32;
    for first in range_stepped(0u32, scalars.batch.requests, PLAN_THREADS) {
        let count = (scalars.batch.requests - first).min(PLAN_THREADS);
        let mut request = Request::read(first + me.min(count - 1), fall, slices, scalars);
        let mut member = board.join(&request, me < count, scalars);
        for level in 0..PREFIX_LEVELS {
            board.divide(&mut member, count, table, room.wide, scalars);
            if !holds_for_any(member.size > 1) {
                break;
            }
            board.compare(&mut member, &request, count, table, room.wide, scalars);
            let prefix = Prefix::new(&member, &request, &board, scalars);
            let splits = choose_splits(&prefix, &member, &request, me < count, scalars);

            let own_items = prefix.row_tiles * scalars.kv_heads * splits;
            demands[me as usize] = select(member.rank == 0, own_items, 0u32);
            let results = select(splits > 0, splits + (request.prefix_results == 0) as u32, 0u32);
            let more_items = over_block(demands[me as usize] as f32, Reduce::Sum);
            let more_partials = over_block((results * request.rows * scalars.kv_heads) as f32, Reduce::Sum);
            // Sums of so few are exact.
            if items as f32 + more_items <= room.item_capacity as f32
                && partials + more_partials <= room.partial_capacity as f32
            {
                if splits > 0 {
                    // Groups lie in the order of their leaders.
                    let mut first_item = items;
                    let mut first_member = record(room.records, scalars.batch.requests) as u32
                        + level * scalars.batch.requests
                        + first;
                    for other in 0..count as usize {
                        let is_before = board.leaders[other] < member.leader;
                        first_item += select(is_before, demands[other], 0u32);
                        first_member += is_before as u32;
                    }
                    let meeting = record(room.records, request.lengths.number) as u32 + 1;
                    slices.items[(first_member + member.rank) as usize] = chunk(
                        request.lengths.number,
                        request.lengths.first_token,
                        request.lengths.position as u32,
                        meeting,
                    );
                    for n in range_stepped(member.rank, own_items, member.size) {
                        let mut item = prefix.item(n, splits, first_member, member.size, &request, scalars);
                        item.position = board.positions[member.leader as usize] as i32;
                        item.first_entry = board.first_entries[member.leader as usize];
                        item.write(&mut slices.items, Item::place(first_item + n));
                    }
                    request.own_tile = prefix.first_tile + prefix.tiles;
                    request.prefix_results += splits;
                }
                items += more_items as u32;
                partials += more_partials;
            }
            sync_cube();
        }
        if me < count {
            slices.items[record(room.records, first + me)] =
                chunk(request.own_tile, request.prefix_results, 0u32, 0u32);
        }
    }
    if me == 0 {
        slices.items[room.records as usize] = Chunk::new(items);
    }
}

/// For all threads together. It is 0 for a prefix of no tiles.
#[cube]
fn choose_splits(
    prefix: &Prefix,
    member: &Member,
    request: &Request,
    exists: bool,
    scalars: &PlanScalars,
) -> u32 {
    let tiles = prefix.tiles as f32;
    let own = (request.longest(scalars) as f32 - tiles).max(0.0) * request.units(scalars) as f32;
    let shared = tiles * (prefix.row_tiles * scalars.kv_heads) as f32 / member.size.max(1) as f32;
    let work = over_block(select(exists, own * scalars.costs.streamed_tile + shared, 0.0f32), Reduce::Sum);
    let wanted = round_up((tiles * scalars.blocks as f32 / (LONGEST_SHARE * work.max(1.0))).min(tiles));
    select(prefix.tiles > 0, share_out(wanted as u32, tiles, scalars).0, 0u32)
}
