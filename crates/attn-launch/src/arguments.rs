//! From checked operands to the launch that runs a plan's items.

use crate::batch::{local_window, spans, window};
use crate::bind::{Step, has_aligned_eights, heads_first, is_aligned, require_writable, shuffled_format};
use crate::executor::{Access, Binding, Executor, Launch, TensorMap};
use crate::strategy::outline::{is_offset, is_uniform, typical_rows};
use crate::work::Work;
use attn_kernels::{
    AttendBuffers, AttendScalars, Aux, Blueprint, CoverageLayout, Hook, Kernel, Paging, Problem, Regions,
    Scoring, Window,
};
use attn_spec::{Batch, CacheLayout, Config, DType, LseBase, Mistake, Operands, Queries, Result, Tensor};
use std::f32::consts::LOG2_E;

/// The blocks of a second launch that merge what one block has left.
const MERGERS: u32 = 2;

/// The optional tensors that are given, in the order of [`Aux`], with their names.
type AuxTensors<'a, B> = Vec<(Aux, &'static str, Tensor<&'a B>)>;

impl<'a, E: Executor> Work<'a, E> {
    /// The launches of one run.
    pub(crate) fn launches(
        &self,
        operands: &Operands<&'a E::Buffer>,
        custom: Option<Hook>,
    ) -> Result<Vec<Launch<'a, E::Buffer>>> {
        let operands = &operands.clone().paged();
        let given = aux_tensors(operands, &self.config, &self.batch)?;
        let bp = self.blueprint(operands, &given, custom);
        bp.validate()?;
        let tree = given
            .iter()
            .find(|aux| aux.0 == Aux::Tree && bp.problem.tree_window && self.tree_outreaches_items());
        // A run that needs other items lists them in its own workspace, since other streams may be reading the plan's.
        let list = if tree.is_some() { self.workspace } else { self.list };
        let (buffers, scalars) = self.attend_arguments(operands, &bp.problem, list)?;
        let mut attend = Launch::new(Kernel::Attend(bp), self.strategy.room.blocks, buffers, scalars);
        if bp.problem.binds_workspace_whole {
            let [_, _, partial_out, partial_stats, carry, _] =
                self.strategy.room.layout().map(|byte| (byte / 16) as u32);
            attend.push([], Regions { partial_out, partial_stats, carry });
        }
        let out =
            self.binder().bind_rows("out", &by_request(&operands.out, 4, &self.batch), bp.problem.out())?;
        attend.push([out.binding.clone()], out.layout());
        let extras = operands.extras.iter().map(|extra| ("extras", extra));
        for (name, tensor) in given.iter().map(|aux| (aux.1, &aux.2)).chain(extras) {
            let (binding, layout) = self.binder().bind_view(name, tensor)?;
            attend.push(binding, layout);
        }
        let listing = tree.map(|tree| self.listing(tree.2.shape[3].saturating_mul(32), list)).transpose()?;
        let (blocks, unmapped) = (self.strategy.room.blocks, Problem { tma_keys: None, ..bp.problem });
        let surveys = bp.problem.skips_tiles && self.strategy.room.coverage.stretches > 0;
        let survey = surveys.then(|| {
            attend.again(Kernel::Survey(Blueprint { problem: unmapped, ..bp }), self.strategy.survey_grid())
        });
        let merge = self
            .strategy
            .merges_apart
            .then(|| attend.again(Kernel::MergeSplits(unmapped, bp.arch), [blocks, MERGERS]));
        attend.maps.extend(
            bp.problem
                .tma_keys
                .iter()
                .flat_map(|keys| caches(operands).map(|cache| tensor_map(cache, *keys))),
        );
        // Other items would change the bits of the plan's other runs.
        let restoring =
            tree.filter(|_| std::ptr::eq(list, self.list)).map(|_| self.listing(0, list)).transpose()?;
        let [listing, restoring] = [listing, restoring].map(|launches| launches.into_iter().flatten());
        Ok(listing.chain(survey).chain([attend]).chain(merge).chain(restoring).collect())
    }

    /// Whether a tree mask could bring keys into a row's window that its item lacks. An item with all of a request's
    /// rows lacks none, since the drafts' positions stay between the first's and the last's place.
    fn tree_outreaches_items(&self) -> bool {
        let Self { config, batch, strategy, .. } = self;
        let rows = typical_rows(config, batch);
        !is_uniform(batch) || rows > strategy.tiles.rows as usize
    }

    fn blueprint(
        &self,
        operands: &Operands<&E::Buffer>,
        given: &AuxTensors<E::Buffer>,
        custom: Option<Hook>,
    ) -> Blueprint {
        let (config, arch) = (&self.config, self.binder().arch);
        let (batch, plain) = (&self.batch, arch.problem(config));
        let q_size = operands.q.shape[operands.q.shape.len() - 1] as u32;
        let ids = batch.keys.page_ids().map(|(_, ids)| ids.dtype);
        let paging = Paging {
            page_size: config.page_size as u32,
            wide: ids == Some(DType::I64),
            has_table: ids.is_some(),
        };
        let mut problem = Problem {
            out_type: operands.out.dtype,
            rope_size: plain.head_size - q_size.next_multiple_of(8),
            paging: batch.keys.is_paged().then_some(paging),
            is_offset: is_offset(batch),
            key_stride: batch.key_stride as u32,
            scales_by_request: [&operands.q_scale, &operands.k_scale]
                .iter()
                .any(|scale| scale.device().is_some_and(|scales| scales.shape.len() == 2)),
            custom,
            extras: std::array::from_fn(|i| operands.extras.get(i).map(|extra| extra.dtype)),
            lse: operands.lse.is_some(),
            ..plain
        };
        if config.cache_layout == CacheLayout::Shuffled {
            problem.cache =
                shuffled_format(&operands.k, [config.value_size, config.head_size - config.value_size]);
            problem.second = problem.cache;
        } else if config.cache_layout == CacheLayout::Plain
            && caches(operands).iter().any(|cache| cache.dtype.is_fp8() && !is_aligned::<E>(cache, 16))
        {
            (problem.cache, problem.second) = (problem.cache.in_eights(), problem.second.in_eights());
        }
        given.iter().for_each(|(aux, _, tensor)| problem.aux[*aux as usize] = Some(tensor.dtype));
        problem.tree_window = config.is_local() && problem.has(Aux::Tree);

        let foldable = operands.known_scale(config) > 1e-20 && arch.is_ieee && !problem.changes_scores();
        problem.scoring = match config.soft_cap {
            Some(_) => Scoring::Capped,
            None if foldable => Scoring::Raw,
            None => Scoring::Scaled,
        };
        let mut bp = Blueprint { problem, arch, tiles: (arch.tiling.adapted)(self.strategy.tiles, &problem) };
        bp.problem.tma_keys = tma_keys(&bp, caches(operands));
        if problem.suits_survey(bp.tiles.keys) {
            // Tiles may have been tuned to the last byte.
            let skipping = Blueprint { problem: Problem { skips_tiles: true, ..bp.problem }, ..bp };
            bp.problem.skips_tiles = skipping.block().shared_bytes() <= self.gpu.device().shared_memory;
        }
        bp
    }

    fn attend_arguments(
        &self,
        operands: &Operands<&'a E::Buffer>,
        problem: &Problem,
        list: &'a E::Buffer,
    ) -> Result<(AttendBuffers<Binding<'a, E::Buffer>>, AttendScalars)> {
        let (Self { gpu, config, batch, .. }, binder) = (self, self.binder());
        operands.lse.iter().try_for_each(|lse| require_writable::<E>("lse", lse.buffer))?;
        // Ragged requests all index one run of tokens.
        let uniform_len = match batch.queries {
            Queries::Uniform { len } if batch.requests > 1 => len,
            _ => 0,
        };
        let rows = |name, tensor: Option<&Tensor<&'a E::Buffer>>, rank, step| {
            let bound = binder.bind(name, tensor, step)?;
            if tensor.is_some_and(|tensor| tensor.shape.len() < rank) {
                bound.with_requests(name, uniform_len)
            } else {
                Ok(bound)
            }
        };
        let piece = if problem.is_loose() {
            Step::Skewed(1)
        } else {
            Step::Run(problem.query_format().piece_values as usize)
        };
        let q = rows("q", Some(&operands.q), 4, piece)?;
        let q_rope = rows("q_rope", operands.q_rope.as_ref(), 4, piece)?;
        let cache = |name, tensor, format| match problem.is_loose() {
            true => binder.bind(name, tensor, Step::Skewed(1)),
            false => binder.bind_cache(name, tensor, format),
        };
        let (name, second) = operands.second_cache().unzip();
        let k = cache("k", Some(&operands.k), problem.cache)?;
        let second = match problem.cache.has_group_scales {
            true => cache("k", Some(&operands.k), problem.cache)?,
            false => cache(name.unwrap_or_default(), second, problem.second)?,
        };
        // Their addresses have 32 bits.
        binder.bind_indices("key_lists", operands.key_lists.as_ref())?;
        binder.bind_indices("key_list_lens", operands.key_list_lens.as_ref())?;
        let lse = rows("lse", operands.lse.as_ref(), 3, Step::Element)?;
        let table = binder.bind("page ids", self.batch.keys.page_ids().map(|(_, ids)| ids), Step::Element)?;

        // Whatever a tree does, no key left of the first query's window may be read.
        let local = local_window(config, batch, 0);
        let scalars = AttendScalars {
            q: q.leading(),
            q_rope: q_rope.leading(),
            k: k.leading(),
            second: second.leading(),
            first_q: q.first,
            first_q_rope: q_rope.first,
            first_k: k.first,
            first_second: second.first,
            lse: lse.leading(),
            uniform_len: uniform_len as u32,
            pages: operands.k.shape[0].min(i32::MAX as usize) as u32,
            item_capacity: self.strategy.room.items,
            merges_apart: self.strategy.merges_apart.into(),
            window: Window {
                left: local.left,
                ..window(config, batch, if problem.tree_window { usize::MAX } else { 0 })
            },
            tree_window: local,
            scale: operands.known_scale(config),
            base_2_scale: operands.known_scale(config) * LOG2_E,
            cap: config.soft_cap.unwrap_or(0.0),
            per_cap: config.soft_cap.map_or(0.0, f32::recip),
            lse_per_nat: if config.lse_base == LseBase::Two { LOG2_E } else { 1.0 },
            v_scale: operands.value_scale().host().unwrap_or(1.0),
            covers_nothing: operands.mask.iter().chain(&operands.bias).any(Tensor::is_empty).into(),
            aligned_grids: [(Aux::Mask, &operands.mask), (Aux::Bias, &operands.bias)]
                .into_iter()
                .map(|(aux, grid)| {
                    u32::from(batch.key_stride == 1 && grid.as_ref().is_some_and(has_aligned_eights::<E>))
                        << aux as u32
                })
                .sum(),
            coverage: CoverageLayout {
                sharing_heads: if varies_by_head(operands, problem) { 1 } else { config.kv_heads as u32 },
                ..self.strategy.room.coverage
            },
        };
        let [items, counters, partial_out, partial_stats, carry] = self.attend_regions(list, problem);
        let buffers = AttendBuffers {
            q: q.binding,
            q_rope: q_rope.binding,
            k_words: if problem.cache.has_scales() { k.binding.words() } else { gpu.absent() },
            k: k.binding,
            second: second.binding,
            table: table.binding,
            items,
            lse: gpu.written(lse.binding),
            partial_out,
            partial_stats,
            carry,
            counters,
            status: gpu.status_words(),
        };
        Ok((buffers, scalars))
    }

    fn attend_regions(&self, list: &'a E::Buffer, problem: &Problem) -> [Binding<'a, E::Buffer>; 5] {
        let mut regions = self.regions(list);
        if problem.binds_workspace_whole {
            regions[0].len = self.strategy.room.bytes() / 16;
            regions[1..].fill(self.gpu.written(self.gpu.absent()));
        } else {
            regions[0].access = Access::Read;
        }
        regions
    }
}

/// Whether a survey may find other tiles hidden for one KV head than for another.
fn varies_by_head<B>(operands: &Operands<B>, problem: &Problem) -> bool {
    problem.custom.is_some_and(Hook::judges_tiles)
        || operands.mask.iter().chain(&operands.bias).any(|grid| grid.shape[1] > 1)
}

fn caches<B>(operands: &Operands<B>) -> [&Tensor<B>; 2] {
    [&operands.k, operands.second_cache().map_or(&operands.k, |second| second.1)]
}

/// A tensor of query tokens with `rank` axes, of which the first is the request.
fn by_request<B: Clone, C>(tensor: &Tensor<B>, rank: usize, batch: &Batch<C>) -> Tensor<B> {
    if tensor.shape.len() == rank {
        return tensor.clone();
    }
    let mut tensor = tensor.clone().with_axis(0);
    if let Queries::Uniform { len } = batch.queries {
        tensor.shape[..2].copy_from_slice(&[batch.requests, len]);
        tensor.strides[0] = tensor.strides[1].saturating_mul(len);
    }
    tensor
}

fn aux_tensors<'a, B>(
    operands: &Operands<&'a B>,
    config: &Config,
    batch: &Batch<&'a B>,
) -> Result<AuxTensors<'a, B>> {
    let tree = operands.tree_mask.as_ref().map(|tree| tree_words(by_request(tree, 3, batch).with_axis(2)));
    let relative_bias = operands.relative_bias.as_ref().map(|bias| by_request(bias, 4, batch));
    // Each gets the axes that it may lack, of which the heads' is the last but so many.
    let by_list = |tensor: &Tensor<&'a B>, trailing: usize| {
        let whole =
            if tensor.shape.len() == 1 + trailing { tensor.clone().with_axis(1) } else { tensor.clone() };
        by_request(&whole, 3 + trailing, batch)
    };
    let has_columns = |tensor: &Tensor<_>| tensor.shape[3] > 0;
    let all = [
        (Aux::QueryScale, "q_scale", operands.q_scale.device().map(heads_first)),
        (Aux::KeyScale, "k_scale", operands.k_scale.device().map(heads_first)),
        (Aux::ValueScale, "v_scale", operands.value_scale().device().map(heads_first)),
        (Aux::KeyTokenScales, "k_token_scales", operands.k_token_scales.clone()),
        (Aux::ValueTokenScales, "v_token_scales", operands.v_token_scales.clone()),
        (Aux::KeyLists, "key_lists", operands.key_lists.as_ref().map(|lists| by_list(lists, 1))),
        (Aux::KeyListLens, "key_list_lens", operands.key_list_lens.as_ref().map(|lens| by_list(lens, 0))),
        (Aux::Spans, "spans", spans(config, batch)),
        (Aux::Mask, "mask", operands.mask.clone()),
        (Aux::Tree, "tree_mask", tree.transpose()?.filter(has_columns)),
        (Aux::Bias, "bias", operands.bias.clone()),
        (Aux::RelativeBias, "relative_bias", relative_bias.filter(has_columns)),
        (
            Aux::DistanceBias,
            "distance_bias",
            operands.distance_bias.clone().map(|bias| bias.with_axis(1).with_axis(1)),
        ),
        (Aux::Slopes, "alibi_slopes", operands.alibi_slopes.as_ref().map(heads_first)),
        (Aux::Sinks, "sinks", operands.sinks.clone()),
    ];
    Ok(all.into_iter().filter_map(|(aux, name, tensor)| Some((aux, name, tensor?))).collect())
}

/// A tree mask as 32-bit words.
fn tree_words<B>(mut tree: Tensor<B>) -> Result<Tensor<B>> {
    if tree.dtype == DType::I64 {
        if tree.shape[3] > 1 && tree.strides[3] != 1 {
            return Err(Mistake::Layout.error(
                "tree_mask",
                format_args!("a last stride of {}", tree.strides[3]),
                "1",
            ));
        }
        let doubled = tree.strides.iter_mut().chain([&mut tree.shape[3], &mut tree.offset]);
        doubled.for_each(|len| *len = len.saturating_mul(2));
        (tree.dtype, tree.strides[3]) = (DType::I32, 1);
    }
    Ok(tree)
}

/// The keys that one TMA copy can move, if TMA can serve this cache at all.
fn tma_keys<B>(bp: &Blueprint, cache: [&Tensor<B>; 2]) -> Option<u32> {
    let divides = |keys: &u32| {
        bp.tiles.keys.is_multiple_of(*keys)
            && bp
                .problem
                .paging
                .is_none_or(|paging| paging.page_size.is_multiple_of(*keys) && !bp.problem.is_offset)
    };
    let mappable = |tensor: &&Tensor<B>| {
        let steps = |(len, stride): (&usize, &usize)| *len == 1 || (*stride > 0 && *len <= i32::MAX as usize);
        // Rows that start inside a sector make TMA ask so much of the L2 cache that threads are quicker.
        let has_whole_sectors = (tensor.shape[3] * tensor.dtype.bytes()).is_multiple_of(32);
        !tensor.is_empty() && has_whole_sectors && tensor.shape.iter().zip(&tensor.strides).all(steps)
    };
    let usable = bp.block().suits_tma() && cache.iter().all(mappable);
    // A box is whole periods of the swizzle, inside one page.
    (8..=bp.tiles.keys).rev().filter(|keys| usable && keys.is_multiple_of(8)).find(divides)
}

fn tensor_map<'a, B>(cache: &Tensor<&'a B>, box_keys: u32) -> TensorMap<'a, B> {
    let halves = |elements: usize| elements * cache.dtype.bytes() / 2;
    // The stride of an axis of length 1 was never checked, yet the driver wants it aligned.
    let stride =
        |axis: usize| halves(if cache.shape[axis] == 1 { cache.shape[3] } else { cache.strides[axis] });
    TensorMap {
        data: Binding::new(cache.buffer, cache.offset * cache.dtype.bytes(), 0),
        shape: [cache.shape[0], cache.shape[2], cache.shape[1], halves(cache.shape[3])],
        strides: [stride(0), stride(2), stride(1), 1],
        box_keys: box_keys as usize,
    }
}
