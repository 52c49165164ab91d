//! How a chip's block is arranged for a problem: its threads, and its shared memory.

use super::arch::Arch;
use crate::abi::{Aux, Format, MAILBOX_SLOTS, Problem, SLOT_CHUNKS, Tiles, shares_prefixes};
use crate::layout::{Allocator, Fragment, Landing, Operand, Stages, ThreadMap, TileType, Warps};
use attn_spec::{Config, DType};

/// A block's threads are its workers, then any expanders, then any producers.
#[derive(Clone, Copy, Debug)]
pub struct Block {
    pub(crate) arch: Arch,
    pub(crate) tiles: Tiles,
    pub(crate) warps: Warps,
    /// Whether threads may have to copy keys. Past their end, dense keys lie outside the tensor, where TMA reads zeros.
    pub(crate) gathers: bool,
    /// The keys that one TMA copy moves, if there are any.
    pub(crate) tma_keys: Option<u32>,
    /// The tiles in a stretch, if they are surveyed.
    pub(crate) stretch: Option<u32>,
    /// Whether a list may put any keys side by side in a tile. Otherwise a tile's keys are neighbours.
    pub(crate) scatters: bool,
    /// Whether an item's tiles are taken from the last. ALiBi favours those, so no later tile then moves the maximum.
    pub(crate) goes_backwards: bool,
    pub(crate) shares_prefixes: bool,
    /// Whether one warpgroup computes the probabilities for another that has the same rows.
    pub(crate) shares_probs: bool,
    /// Whether warps that have the same rows each compute a part of the scores.
    pub(crate) shares_scores: bool,
    /// Whether half the warps run a phase behind. That takes three stages, which need no work once they have landed.
    pub(crate) staggers: bool,

    pub(crate) queries: Stages,
    pub(crate) keys: Stages,
    /// The keys' stages again, if values are in the keys.
    pub(crate) values: Stages,
    /// The two parts of the keys' tile, if they come from two tensors.
    pub(crate) key_parts: Option<[TileType; 2]>,
    /// The word from which the tokens' own scales lie, if they have any.
    pub(crate) token_scales: Option<u32>,
    /// Where products in fp8 keep their second level of sums.
    pub(crate) bank: Option<u32>,
    /// Where shared probabilities or scores pass, where items are posted, and where the chip's own chunks start.
    pub(crate) relay: u32,
    pub(crate) mailbox: u32,
    pub(crate) scratch: u32,
    pub(crate) chunks: u32,
    /// One for the meeting of splits, then the chip's own, then any scales.
    pub(crate) words: u32,
}

/// The tiles of the queries, of the keys as their first cache has them, and of the second cache.
fn tile_types(arch: Arch, problem: &Problem, tiles: Tiles, warps: Warps) -> [TileType; 3] {
    let is_f32 = problem.key_type() == DType::F32;
    let landing = |stored: Format, has_late_copies: bool| match has_late_copies {
        _ if is_f32 && !arch.multiplies_f32 => Landing::Split,
        _ if problem.is_loose() || (is_f32 && stored.dtype != DType::F32) => Landing::Expanded,
        _ if !stored.is_narrow() || problem.fp8_products => Landing::Ready,
        false => Landing::Expanded,
        _ if problem.tma_keys.is_none() => Landing::Raw,
        _ => Landing::Packed,
    };
    let [head_padding, value_padding] = problem.padding.map(|padding| problem.is_loose().then_some(padding));
    let queries = TileType {
        operand: Operand::Queries,
        dtype: problem.key_type(),
        rows: tiles.rows,
        columns: 0,
        padding: head_padding,
        panels: 0,
        spread: 1,
        swizzle: arch.swizzle,
        stored: problem.query_format(),
        landing: landing(problem.query_format(), false),
        loaders: if arch.producers > 0 { arch.producers } else { warps.threads() },
        row_loaders: 8,
        is_held: arch.holds_queries,
    }
    .with_columns(problem.head_size);

    let mut landings = [problem.cache, problem.second].map(|stored| landing(stored, arch.copies_anywhere));
    // A pipeline holds the pieces of both caches in registers, or of neither.
    if landings.contains(&Landing::Expanded) {
        landings = [Landing::Expanded; 2];
    }
    let value_panels = queries.with_columns(warps.across * warps.columns).panels;
    let panels = queries.panels.max(if problem.values_in_keys { value_panels } else { 0 });
    let stored = problem.cache;
    let mut keys = TileType {
        operand: Operand::Keys,
        rows: tiles.keys,
        panels,
        stored,
        landing: landings[0],
        ..queries
    };
    // Eight neighbours read 128 bytes in a row, where the copy can put them anywhere.
    keys.row_loaders = match stored.shuffled {
        Some(_) if arch.copies_anywhere => 1,
        None if keys.widens_late() && panels > 1 => 8,
        _ => 8 / keys.chunks(stored.piece_values.min(problem.second.piece_values)).max(1),
    };
    let map = ThreadMap::copying(TileType { panels: panels.max(value_panels), ..keys });
    // Pieces that are less than a chunk are refused later.
    let can_hold = !problem.is_loose() && keys.piece_chunks() > 0;
    keys.is_held = can_hold && (arch.holds_copies)(landings[0], map.passes() * map.accesses());
    let landing = arch.fp8_products.filter(|_| problem.fp8_products).map_or(landings[1], |fp8| fp8.values);
    let second = TileType { stored: problem.second, landing, ..keys };
    if problem.has_rope_cache {
        return [queries, keys, second.split(problem.value_size, Operand::KeyRope).1];
    }
    let (dtype, columns) = (problem.value_type(), problem.value_size);
    [
        queries,
        keys,
        TileType {
            operand: Operand::Values,
            dtype,
            columns,
            padding: value_padding,
            panels: value_panels,
            ..second
        },
    ]
}

/// The tiles whose scales are kept at once. A tile's are still in use when its keys' stage is refilled, and held pieces are
/// fetched one tile further ahead.
pub fn scale_slots(tiles: Tiles) -> u32 {
    tiles.stages + 2
}

impl Block {
    pub(crate) fn new(arch: Arch, problem: &Problem, tiles: Tiles) -> Self {
        // A lane needs whole eights of a row.
        let least_step = if arch.acc_order.is_some() { 2 * tiles.warp_rows } else { 32 };
        let column_step = if tiles.column_warps > 1 { arch.column_step } else { least_step };
        let fragment = (arch.fragment)(tiles, problem.value_size);
        let (across, column_step) = if arch.has_column_warps {
            (tiles.column_warps, column_step)
        } else {
            (1, 8 * fragment.partners)
        };
        let warps = Warps {
            fragment,
            down: tiles.rows / tiles.warp_rows,
            across,
            rows: tiles.warp_rows,
            columns: problem.value_size.div_ceil(across).next_multiple_of(column_step),
        };
        let shares_probs = arch.producers > 0 && !tiles.overlapped && tiles.column_warps == 2;
        let shares_scores =
            arch.divides_scores && warps.across > 1 && tiles.keys.is_multiple_of(warps.across * warps.rows);
        let relayed = match (shares_probs, shares_scores) {
            // Each lane's probabilities, one chunk for its softmax, and one for any gains.
            (true, _) => {
                let state = 1 + u32::from(problem.scaled_by_token()[1]);
                (warps.fragment.registers(tiles.keys) as u32 / 8 + state) * warps.threads() / 2
            }
            (_, true) => tiles.rows * tiles.keys / 4,
            _ => 0,
        };
        let [q, mut k, v] = tile_types(arch, problem, tiles, warps);
        let key_parts = problem.has_rope_cache.then(|| [k.split(problem.value_size, v.operand).0, v]);
        // The whole tile is ready only when its later part is.
        if problem.has_rope_cache && v.expands_late() {
            k.landing = v.landing;
        }
        let (scratch_chunks, scratch_words) = (arch.scratch)(tiles, warps, k);

        let (words, has_token_scales) =
            ((1 + scratch_words).next_multiple_of(4), problem.scaled_by_token().contains(&true));

        let mut room = Allocator::default();
        let queries =
            if q.is_held { Allocator::default().stages(q, 1) } else { room.stages(q, tiles.query_stages) };
        let keys = room.stages(k, tiles.stages);
        Self {
            arch,
            tiles,
            warps,
            gathers: problem.tma_keys.is_none()
                || problem.paging.is_some()
                || problem.windowed
                || problem.is_offset
                || problem.lists.is_some(),
            tma_keys: problem.tma_keys,
            stretch: problem.skips_tiles.then(|| problem.stretch_tiles(tiles.keys)),
            scatters: problem.lists.is_some_and(|lists| lists.keys % tiles.keys != 0),
            goes_backwards: problem.has(Aux::Slopes),
            shares_prefixes: shares_prefixes(
                problem.paging.is_some() && !problem.is_offset && problem.lists.is_none(),
                problem.batch_invariant,
                tiles,
            ),
            shares_probs,
            shares_scores,
            staggers: arch.staggers
                && tiles.overlapped
                && tiles.stages == 3
                && warps.down.is_multiple_of(2)
                && !k.expands_late(),
            queries,
            keys,
            values: if problem.values_in_keys { keys } else { room.stages(v, tiles.stages) },
            key_parts,
            token_scales: has_token_scales.then_some(words),
            bank: problem.has_bank.then(|| {
                room.chunks(tiles.rows * warps.columns / 8 + warps.fragment.rows as u32 * warps.threads())
            }),
            relay: room.chunks(relayed),
            mailbox: room.chunks(
                MAILBOX_SLOTS * (SLOT_CHUNKS + u32::from(problem.skips_tiles || problem.lists.is_some())),
            ),
            scratch: room.chunks(scratch_chunks),
            chunks: room.end,
            words: words + u32::from(has_token_scales) * scale_slots(tiles) * 2 * tiles.keys,
        }
    }

    /// One that makes only the first product, of e4m3 rows of `size`. All its threads copy, and their copies land by themselves.
    pub(crate) fn for_first_product(arch: Arch, size: u32, tiles: Tiles) -> Self {
        let config = Config::new(DType::E4M3, 1, 1, size as usize).with_values_in_keys(8);
        let problem = Problem { fp8_products: arch.fp8_products.is_some(), ..Problem::new(&config) };
        Self::new(
            Arch { producers: 0, holds_copies: |_, _| false, copies_anywhere: false, ..arch },
            &problem,
            tiles,
        )
    }

    /// All its threads.
    pub fn threads(&self) -> u32 {
        self.workers() + self.arch.producers * (1 + self.expanders())
    }

    /// The shared memory that it uses.
    pub fn shared_bytes(&self) -> u32 {
        16 * self.chunks + 4 * self.words
    }

    /// The blocks that a multiprocessor with `shared_memory` is sure to hold. NVIDIA reserves 1 KiB for each.
    pub fn resident_blocks(&self, shared_memory: u32) -> u32 {
        (self.arch.shared_memories * shared_memory / (self.shared_bytes() + 1024))
            .min(self.arch.resident_threads / self.threads())
            .max(1)
    }

    /// Whether TMA can move this kind of cache. With fp8 latents, a producer that also gathers needs spare registers.
    pub fn suits_tma(&self) -> bool {
        let takes_fp8 = self.has_spare_registers() || self.has_values();
        let suits = |ty: TileType| {
            let dtype = ty.stored.dtype;
            ty.stored == Format::new(dtype)
                && ty.padding.is_none()
                && (ty.dtype != DType::F32 || dtype == DType::F32)
                && (dtype.bytes() > 1 || (dtype.is_fp8() && takes_fp8))
        };
        self.arch.has_tma && !self.scatters && self.copied_tiles().into_iter().all(suits)
    }

    /// What is copied apart of a tile of this type.
    pub(crate) fn parts(&self, ty: TileType) -> Vec<TileType> {
        self.key_parts.filter(|_| ty.operand == Operand::Keys).map_or(vec![ty], Vec::from)
    }

    /// All that is copied for one tile of keys.
    pub(crate) fn copied_tiles(&self) -> Vec<TileType> {
        self.parts(self.keys.ty).into_iter().chain(self.has_values().then_some(self.values.ty)).collect()
    }

    /// Whether anything is made wider after it has landed.
    pub(crate) fn widens_late(&self) -> bool {
        self.keys.ty.widens_late() || self.values.ty.widens_late()
    }

    /// The threads that compute.
    pub fn workers(&self) -> u32 {
        self.warps.threads()
    }

    /// That of `acc`, with shorter runs if a lane has too few keys for those.
    pub(crate) fn score_fragment(&self) -> Fragment {
        let fragment = self.warps.fragment;
        Fragment {
            run: fragment.run.min(1 << fragment.per_row(self.tiles.keys).trailing_zeros()),
            ..fragment
        }
    }

    /// The words that a lane holds of the queries, and of pieces on their way.
    pub(crate) fn held_words(&self) -> (u32, u32) {
        let queries = self.queries.ty.panels * 32 / self.warps.fragment.partners;
        (
            queries,
            self.copied_tiles().into_iter().map(|ty| ThreadMap::copying(ty).held_words()).fold(0, u32::max),
        )
    }

    /// The chunks from one slot of the mailbox to the next.
    pub(crate) fn slot_chunks(&self) -> u32 {
        (self.scratch - self.mailbox) / MAILBOX_SLOTS
    }

    /// Whether a slot of the mailbox has a coverage.
    pub(crate) fn has_coverage(&self) -> bool {
        self.slot_chunks() > SLOT_CHUNKS
    }

    /// Whether values have tiles of their own.
    pub(crate) fn has_values(&self) -> bool {
        self.values != self.keys
    }

    /// Whether a tile's keys and values land at once, from registers.
    pub(crate) fn lands_together(&self) -> bool {
        self.arch.lands_together && self.keys.ty.is_held && self.has_values()
    }

    /// Whether the warpgroups that do not compute have registers to spare, as there is only one that does.
    pub(crate) fn has_spare_registers(&self) -> bool {
        self.workers() == self.arch.producers
    }

    /// The warpgroups that work on tiles after they have landed: where there is room, one for the keys and one for the values.
    pub(crate) fn expanders(&self) -> u32 {
        let [keys, values] = [self.keys, self.values].map(|stages| stages.ty.expands_late());
        let has_two = self.has_spare_registers() && self.has_values() && keys && values;
        u32::from(self.arch.producers > 0 && (keys || values)) << u32::from(has_two)
    }
}
