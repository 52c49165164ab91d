//! Everything about an attention kernel that is fixed when it is compiled, and the check of it.

use crate::abi::{Aux, Format, Problem, Scoring, Tiles};
use crate::algorithm::carry_chunks;
use crate::chip::{Arch, Block};
use attn_spec::{DType, Error, Lack, Result};

/// The compile-time parameters of the attention kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Blueprint {
    /// What it computes.
    pub problem: Problem,
    /// With which instructions.
    pub arch: Arch,
    /// In which tiles.
    pub tiles: Tiles,
}

impl Blueprint {
    /// Its threads and shared memory.
    pub fn block(&self) -> Block {
        Block::new(self.arch, &self.problem, self.tiles)
    }

    /// The bytes in which a block keeps its rows' state from one segment to the next.
    pub fn carry_bytes(&self) -> usize {
        let warps = self.block().warps;
        16 * (warps.threads() * carry_chunks(warps)) as usize
    }

    /// Refuses whatever the kernel assumes away.
    pub fn validate(&self) -> Result<()> {
        let Self { problem, arch, tiles } = self;
        let require = |holds: bool, need: &str| match holds {
            true => Ok(()),
            false => Err(Error::Unsupported(Lack::Feature(format!("attention on {arch:?} needs {need}")))),
        };
        let Problem { head_size, rope_size, value_size, values_in_keys, cache, second, .. } = *problem;
        require(
            [head_size, rope_size, value_size].iter().all(|size| size % 8 == 0),
            "sizes in whole eights",
        )?;
        require(!values_in_keys || value_size <= head_size, "values that fit in their keys")?;
        let is_f32 = problem.query_type == DType::F32;
        let [first_is_f32, second_is_f32] = [cache, second].map(|format| format.dtype == DType::F32);
        require(
            first_is_f32 == second_is_f32 && (is_f32 || !first_is_f32),
            "f32 in the queries and both caches, if in one cache",
        )?;
        let has_whole_latents =
            values_in_keys && value_size % 64 == 0 && value_size < head_size && cache.shuffled.is_none();
        require(
            !problem.has_rope_cache || has_whole_latents,
            "plain latents of whole panels beside RoPE keys",
        )?;
        require(
            !is_f32 || arch.multiplies_f32 || (!values_in_keys && value_size <= 256),
            "narrower heads in f32",
        )?;
        if problem.fp8_products {
            let is_e4m3 =
                problem.query_type == DType::E4M3 && [cache, second] == [Format::new(DType::E4M3); 2];
            require(
                arch.fp8_products.is_some() && is_e4m3 && !values_in_keys,
                "e4m3 rows that are aligned to 16 bytes for products in fp8",
            )?;
            require(
                arch.fp8_products.is_some_and(|products| (products.suit)(*tiles)),
                "other tiles for products in fp8",
            )?;
        }
        require(cache.shuffled.is_some() || cache.dtype != DType::Nvfp4, "NVFP4 in the shuffled layout")?;
        require(cache.shuffled.is_none() || values_in_keys, "a shuffled cache's values in its keys")?;
        let may_be_raw = arch.is_ieee && !problem.changes_scores();
        require(problem.scoring != Scoring::Raw || may_be_raw, "scores that are scaled first")?;
        require(problem.lists.is_some() == problem.has(Aux::KeyLists), "lists of keys, and their shape")?;
        require(!problem.tree_window || problem.has(Aux::Tree), "a tree mask under a tree's window")?;

        let tiling = arch.tiling;
        require(
            !problem.skips_tiles || problem.suits_survey(tiles.keys.max(1)),
            "tiles that a survey can find hidden",
        )?;
        let has_whole_warps = tiling.divides(*tiles)
            && (1..=256).contains(&tiles.rows)
            && (1..=4).contains(&tiles.column_warps);
        require(has_whole_warps, "tiles of whole warps")?;
        let is_least = tiles.keys == tiling.least_keys && tiles.keys >= tiles.warp_rows;
        let is_whole = tiles.keys.is_multiple_of(tiling.key_step)
            || is_least
            || (arch.multiplies_f32 && tiles.keys % 8 == 0);
        require(is_whole && (1..=256).contains(&tiles.keys), "tiles of whole steps of keys")?;
        let suits_matrices = tiles.keys <= 64 && !is_f32 && !values_in_keys;
        require(arch.matrices.is_none() || suits_matrices, "16-bit products of up to 64 separate keys")?;
        let has_stages = (tiling.least_stages..=tiling.most_stages).contains(&tiles.stages)
            && (1..=tiling.most_query_stages).contains(&tiles.query_stages);
        require(has_stages, "another number of stages")?;
        let may_overlap = (arch.producers > 0 || arch.staggers) && !values_in_keys && tiles.column_warps == 1;
        require(!tiles.overlapped || may_overlap, "these tiles in order")?;

        let block = self.block();
        require(
            block.threads() <= 640 || block.expanders() == 0,
            "fewer rows beside warpgroups that expand",
        )?;
        let first_chunks = block.queries.ty.chunks(head_size.saturating_sub(rope_size));
        require(rope_size == 0 || first_chunks % 8 == 0, "whole panels of `q` before `q_rope`")?;
        require(
            !block.shares_probs || block.workers() == 2 * arch.producers,
            "64 rows under two warpgroups",
        )?;
        let divides =
            |size: u32| problem.tma_keys.is_none_or(|keys| keys % 8 == 0 && size.is_multiple_of(keys));
        let has_whole_boxes =
            divides(tiles.keys) && problem.paging.is_none_or(|paging| divides(paging.page_size));
        require(
            has_whole_boxes && (problem.tma_keys.is_none() || block.suits_tma()),
            "these keys without TMA",
        )
    }
}
