//! What a chip can do, as data. Shared code asks this, and never which chip it is on.

use crate::abi::{Problem, Tiles, declare::identified_by};
use crate::layout::{Fragment, Landing, RegisterTileExpand, Swizzle, TileType, Warps};
use attn_spec::{Chip, Config, Matrices, Target};
use cubecl::prelude::{NativeExpand, Scope};

/// An instruction set.
#[derive(Clone, Copy)]
pub struct Arch {
    pub(super) name: &'static str,
    /// The target that it serves, and on which of that target's chips.
    pub(super) target: Target,
    pub(super) suits: fn(&Chip) -> bool,
    /// Its table of tiles.
    pub tiling: &'static Tiling,
    /// Whether buffers are indexed with 64 bits.
    pub has_wide_addresses: bool,
    /// Whether a device may allow a kernel as few as eight buffers.
    pub(super) has_few_bindings: bool,
    /// Whether f32 has infinities and subnormal numbers, and divides exactly.
    pub is_ieee: bool,
    /// Whether a block can read what another has written in the same launch.
    pub shares_writes_among_blocks: bool,
    /// Whether its products take f32 as it is, and not split.
    pub(crate) multiplies_f32: bool,
    pub(crate) fp8_products: Option<Fp8Products>,
    /// The opaque matrices in which it keeps the queries and `acc`, if lanes do not.
    pub(crate) matrices: Option<Matrices>,
    pub(super) converts_fp8: bool,
    /// Whether rounding to bf16 takes fewer instructions where NaN need not be kept.
    pub(crate) rounds_bf16_slowly: bool,
    /// The independent chains of comparisons that hide the latency of one.
    pub(crate) comparison_chains: usize,
    /// Whether one instruction gives the greatest of three integers, but only of two floats.
    pub(crate) compares_three_integers: bool,
    /// Whether a warp can skip work that the others do. Otherwise its lanes meet at the block's barriers, and only
    /// what all threads have read together may decide which of those they reach.
    pub(crate) has_independent_warps: bool,
    /// Where warps are only a numbering: the neighbouring lanes that can still trade words with no barrier.
    pub(super) subgroup_lanes: u32,
    /// Whether a warp has registers of its own, with room for an item.
    pub(crate) has_scalar_registers: bool,
    /// Whether warps divide the value columns. Otherwise more partners share each row.
    pub(super) has_column_warps: bool,
    /// Whether warps that divide the value columns also divide the keys of the first product, and pass on their scores.
    pub(super) divides_scores: bool,
    /// Whether overlapped tiles run on the cooperative pipeline, with half the warps a phase behind.
    pub(crate) staggers: bool,
    /// Whether the driver may end long loops early.
    pub(super) may_cut_loops: bool,
    /// Whether it may unroll them, and cannot be told not to.
    pub(super) may_unroll_loops: bool,
    /// Whether an asynchronous copy can put any lane's piece anywhere in shared memory.
    pub(crate) copies_anywhere: bool,
    /// Whether each lane keeps its part of the queries in registers, so that they take no shared memory.
    pub(super) holds_queries: bool,
    /// Whether the next tile's pieces are loaded into registers, and wait there while this one is used. It is given how many
    /// a thread would have of the keys, or of the values.
    pub(super) holds_copies: fn(Landing, u32) -> bool,
    /// Whether held keys and values land at once, so that no barrier lies between the products.
    pub(super) lands_together: bool,
    /// Whether page ids are loaded a tile ahead. A load returns only after the copies that were issued before it, so one
    /// that is needed at once would leave no copy in flight.
    pub(crate) looks_ahead: bool,
    /// Whether the lanes that copy a row then divide those loads among them.
    pub(crate) shares_lookups: bool,
    /// Whether a thread can ask a cache for what it will read later.
    pub(crate) has_prefetch: bool,
    pub(super) has_tma: bool,
    /// Whether the attention kernel may start while the kernel before it ends.
    pub has_pdl: bool,
    /// The threads of a block that only copy. A chip with any runs the specialised pipeline.
    pub(crate) producers: u32,
    /// The threads that a multiprocessor has registers for.
    pub(super) resident_threads: u32,
    /// How many times it has the most shared memory that a block may use.
    pub(super) shared_memories: u32,
    /// Where warps divide the value columns, what those of each are a multiple of.
    pub(super) column_step: u32,
    pub(super) swizzle: Swizzle,
    /// That of `acc`, given the size of a value.
    pub(super) fragment: fn(Tiles, u32) -> Fragment,
    /// Where `pv` keeps each register of `acc`, if not in the fragment's order. It then interleaves blocks of columns
    /// in twos or fours.
    pub(crate) acc_order: Option<fn(Warps, usize) -> usize>,
    /// The (chunks, words) of shared memory that it needs for itself, given the keys' tile.
    pub(super) scratch: fn(Tiles, Warps, TileType) -> (u32, u32),
}

identified_by!(Arch.name.matrices.subgroup_lanes);

impl Arch {
    /// What a chip has where it says nothing else: nothing optional, and no promise beyond WGSL's.
    pub(super) const PLAIN: Self = Self {
        name: "",
        target: Target::Portable,
        suits: |_| true,
        tiling: &Tiling::PLAIN,
        has_wide_addresses: false,
        has_few_bindings: false,
        is_ieee: false,
        shares_writes_among_blocks: false,
        multiplies_f32: false,
        fp8_products: None,
        matrices: None,
        converts_fp8: false,
        rounds_bf16_slowly: false,
        comparison_chains: 4,
        compares_three_integers: false,
        has_independent_warps: false,
        subgroup_lanes: 0,
        has_scalar_registers: false,
        has_column_warps: false,
        divides_scores: false,
        staggers: false,
        may_cut_loops: false,
        may_unroll_loops: false,
        copies_anywhere: false,
        holds_queries: false,
        holds_copies: |_, _| false,
        lands_together: false,
        looks_ahead: false,
        shares_lookups: false,
        has_prefetch: false,
        has_tma: false,
        has_pdl: false,
        producers: 0,
        resident_threads: 256,
        shared_memories: 1,
        column_step: 32,
        swizzle: Swizzle::Banks32,
        fragment: |_, _| Fragment::SOLO,
        acc_order: None,
        scratch: |_, _, _| (0, 0),
    };

    /// That of a checked config on this chip, with none of what the batch and the operands add.
    pub fn problem(&self, config: &Config) -> Problem {
        let fp8 = self.fp8_products.filter(|_| suits_fp8_products(config));
        let has_bank = fp8.is_some_and(|products| products.have_bank) && !config.batch_invariant;
        Problem {
            fp8_products: fp8.is_some(),
            has_bank,
            binds_workspace_whole: self.has_few_bindings,
            ..Problem::new(config)
        }
    }
}

/// How a chip multiplies e4m3.
#[derive(Clone, Copy)]
pub(crate) struct Fp8Products {
    /// Whether they can be made in these tiles.
    pub suit: fn(Tiles) -> bool,
    pub values: Landing,
    /// Whether short runs of keys are added up in shared memory. Otherwise each is a segment.
    pub have_bank: bool,
    /// The `n`th word of a lane's probabilities.
    pub probs: fn(&Scope, &RegisterTileExpand, usize) -> NativeExpand<u32>,
}

/// Whether a config asks for products in fp8, and has values that can be transposed. Weights in e4m3 have no range for
/// the values' own scales.
pub(super) fn suits_fp8_products(config: &Config) -> bool {
    config.fp8_products && config.has_narrow_heads() && !config.token_scales
}

/// A chip's best tiles, and how far they may be changed.
#[derive(Debug)]
pub struct Tiling {
    /// Those for requests of so many rows, on a device with so many bytes of shared memory. They may not fit.
    pub ideal: fn(&Config, usize, u32) -> Tiles,
    /// Those to try, in order, where no smaller form of the ideal fits.
    pub last_resorts: fn(&Config) -> Vec<Tiles>,
    /// How much faster the ideal for the most rows is than that of the class below, where both fill the device.
    pub tall_speedup: fn(&Config) -> f32,
    /// What tiles become for a whole problem. Their rows stay, and so do their keys for all that the plan does not know.
    pub adapted: fn(Tiles, &Problem) -> Tiles,
    /// The rows whose tiles serve every batch-invariant call.
    pub invariant_rows: usize,
    /// What a warp's rows may be.
    pub warp_rows: &'static [u32],
    /// The warps that start a product together.
    pub product_warps: u32,
    /// What a tile's keys are a multiple of.
    pub key_step: u32,
    /// The fewest keys, which may be less than that.
    pub least_keys: u32,
    /// The fewest stages.
    pub least_stages: u32,
    /// The most stages.
    pub most_stages: u32,
    /// The most stages of queries.
    pub most_query_stages: u32,
    /// The widest values that leave registers for more keys than the ideal has.
    pub widest_with_more_keys: usize,
}

impl Tiling {
    /// What a chip's has where it says nothing else.
    pub(super) const PLAIN: Self = Self {
        ideal: |_, _, _| Tiles::LEAST,
        last_resorts: |_| Vec::new(),
        tall_speedup: |_| 1.0,
        adapted: |tiles, _| tiles,
        invariant_rows: 4096,
        warp_rows: &[16],
        product_warps: 1,
        key_step: 32,
        least_keys: 32,
        least_stages: 1,
        most_stages: 16,
        most_query_stages: 1,
        widest_with_more_keys: usize::MAX,
    };

    /// Whether its warps can divide these rows.
    pub fn divides(&self, tiles: Tiles) -> bool {
        self.warp_rows.contains(&tiles.warp_rows)
            && tiles.rows.is_multiple_of(tiles.warp_rows * self.product_warps)
    }
}

/// With few rows, warps can only divide the columns, 32 at a time.
pub(super) fn column_warps(config: &Config) -> u32 {
    if config.value_size.div_ceil(64).is_multiple_of(2) || config.value_size > 256 { 4 } else { 2 }
}
