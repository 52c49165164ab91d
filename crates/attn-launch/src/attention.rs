//! The public attention call, and the launch that runs a plan's items.

use crate::Gpu;
use crate::bind::{Bound, Step};
use crate::executor::{Binding, Executor, Launch, TensorMap};
use crate::plan::{Plan, window};
use crate::strategy::{self, Strategy};
use attn_kernels::{Arch, AttendBuffers, AttendScalars, Blueprint, Kernel, Paging, Scoring, Strides, Tiles};
use attn_spec::{Batch, Config, DType, Error, LseBase, Operands, Queries, Result, Tensor};
use std::f32::consts::{LN_2, LOG2_E};

/// Rows of 16-bit elements move 16 bytes at a time.
const EIGHT: Step = Step::Run(8);

/// One model's attention on one GPU. A kernel is compiled when a call first needs it.
pub struct Attention<'g, E: Executor> {
    pub(crate) gpu: &'g Gpu<E>,
    pub(crate) config: Config,
    tiles: Option<Tiles>,
}

impl<'g, E: Executor> Attention<'g, E> {
    /// Checks the config, and that its tiles fit the GPU.
    pub fn new(gpu: &'g Gpu<E>, config: Config) -> Result<Self> {
        config.check()?;
        strategy::tiles::choose(gpu.device(), gpu.arch(), &config, 1)?;
        Ok(Self { gpu, config, tiles: None })
    }

    /// Overrides the choice of tiles, which the caller vouches for.
    #[doc(hidden)]
    pub fn with_tiles(self, tiles: Option<Tiles>) -> Self {
        Self { tiles, ..self }
    }

    /// Other tiles that could run `batch`.
    #[doc(hidden)]
    pub fn alternative_tiles(&self, batch: &Batch<&E::Buffer>) -> Result<Vec<Tiles>> {
        let Self { gpu, config, .. } = self;
        Ok(strategy::tiles::alternatives(gpu.device(), gpu.arch(), config, self.strategy(batch)?.tiles))
    }

    /// How `batch` would be run.
    #[doc(hidden)]
    pub fn strategy(&self, batch: &Batch<&E::Buffer>) -> Result<Strategy> {
        let Self { gpu, config, .. } = self;
        batch.check(config, |buffer| E::size(buffer))?;
        let chosen = || {
            strategy::tiles::choose(gpu.device(), gpu.arch(), config, strategy::typical_rows(config, batch))
        };
        let tiles = self.tiles.map_or_else(chosen, Ok)?;
        Strategy::new(gpu.device(), strategy::blueprint(config, gpu.arch(), tiles), config, batch)
    }

    /// The workspace that [`Self::plan`] needs. It depends on the batch's shapes, not on its lengths.
    pub fn workspace_bytes(&self, batch: &Batch<&E::Buffer>) -> Result<usize> {
        let [.., bytes] = self.strategy(batch)?.workspace_layout();
        Ok(bytes)
    }

    /// Balances a step's work on the device, without waiting for it. The workspace may hold anything.
    pub fn plan<'a>(&self, batch: &Batch<&'a E::Buffer>, workspace: &'a mut E::Buffer) -> Result<Plan<'a, E>>
    where
        'g: 'a,
    {
        Plan::launch(self, batch, workspace)
    }

    /// Queues one layer's attention, as one launch. Outputs must not overlap inputs or each other.
    pub fn run(&self, plan: &Plan<E>, operands: &Operands<&E::Buffer>) -> Result<()> {
        let Self { gpu, config, .. } = self;
        if !std::ptr::eq(plan.gpu, *gpu) || plan.config != *config {
            return Err(Error::invalid(
                "plan",
                "one for another config or GPU",
                "one that this attention made",
            ));
        }
        operands.check(config, &plan.batch, |buffer| E::size(buffer))?;
        let (buffers, scalars) = self.arguments(plan, operands)?;

        let page_ids = plan.page_ids().map(|(_, ids)| ids.dtype);
        let mut bp = Blueprint {
            out_type: operands.out.dtype,
            paging: page_ids
                .map(|dtype| Paging { page_size: config.page_size as u32, wide: dtype == DType::I64 }),
            scoring: scoring(config, operands).0,
            bias_type: operands.relative_bias.as_ref().map(|bias| bias.dtype),
            masked: operands.mask.is_some(),
            lse: operands.lse.is_some(),
            ..strategy::blueprint(config, gpu.arch(), plan.strategy.tiles)
        };
        let cache = [&operands.k, operands.v.as_ref().unwrap_or(&operands.k)];
        bp.bulk_keys = bulk_keys(&bp, cache);
        gpu.executor().launch(Launch {
            kernel: Kernel::Attend(bp),
            grid: [plan.strategy.blocks, 1],
            maps: bp
                .bulk_keys
                .into_iter()
                .flat_map(|keys| cache.map(|tensor| tensor_map(tensor, keys)))
                .collect(),
            buffers: buffers.into(),
            scalars: bytemuck::cast_slice(&[scalars]),
        })
    }

    fn arguments<'a>(
        &'a self,
        plan: &'a Plan<E>,
        operands: &Operands<&'a E::Buffer>,
    ) -> Result<(AttendBuffers<Binding<'a, E::Buffer>>, AttendScalars)> {
        let Self { gpu, config, .. } = self;
        let Operands { mask, relative_bias: bias, .. } = operands;
        let rows = |name, tensor: Option<&Tensor<&'a E::Buffer>>, trailing: usize, step| {
            let mut bound = gpu.bind(name, tensor, step)?;
            if tensor.is_some_and(|tensor| tensor.shape.len() == trailing + 2) {
                bound.strides = with_request_axis(name, bound.strides, &plan.batch)?;
            }
            Ok::<_, Error>(bound)
        };
        let q = rows("q", Some(&operands.q), 1, EIGHT)?;
        let k = gpu.bind("k", Some(&operands.k), EIGHT)?;
        let v = gpu.bind("v", operands.v.as_ref(), EIGHT)?;
        let out = rows("out", Some(&operands.out), 1, EIGHT)?;
        let lse = rows("lse", operands.lse.as_ref(), 0, Step::Element)?;
        let bound_bias = rows("relative_bias", bias.as_ref(), 1, Step::Run(1))?;
        let bound_mask = gpu.bind("mask", mask.as_ref(), Step::Element)?;
        let table = gpu.bind("page ids", plan.page_ids().map(|(_, ids)| ids), Step::Element)?;

        let leading = |bound: &Bound<_>| Strides {
            outer: bound.strides[0],
            token: bound.strides[1],
            head: bound.strides[2],
        };
        let saturated = |len: usize| len.min(i32::MAX as usize) as u32;
        let mask_len = |axis: usize| mask.as_ref().map_or(1, |mask| saturated(mask.shape[axis]).max(1));
        let [outer, head, token, mask_key_stride] = bound_mask.strides;
        let (_, scale, unit) = scoring(config, operands);
        let scalars = AttendScalars {
            q: leading(&q),
            k: leading(&k),
            v: leading(&v),
            out: leading(&out),
            lse: leading(&lse),
            bias: leading(&bound_bias),
            mask: Strides { outer, token, head },
            mask_key_stride,
            mask_queries: mask_len(2),
            mask_keys: mask_len(3),
            bias_extent: bias
                .as_ref()
                .and_then(|bias| bias.shape.last())
                .map_or(0, |extent| saturated(*extent)),
            pages: saturated(operands.k.shape[0]),
            item_capacity: plan.strategy.item_capacity,
            window: window(config),
            scores_per_product: scale / unit,
            scores_per_one: unit.recip(),
            log2_per_score: unit * LOG2_E,
            lse_per_log2: if config.lse_base == LseBase::Two { 1.0 } else { LN_2 },
            v_scale: operands.v_scale,
        };
        let [items, counters, partial_out, partial_lse] = plan.workspace();
        let buffers = AttendBuffers {
            q: q.binding,
            k: k.binding,
            v: v.binding,
            table: table.binding,
            mask: bound_mask.binding,
            bias: bound_bias.binding,
            items,
            out: out.binding,
            lse: lse.binding,
            partial_out,
            partial_lse,
            counters,
            status: gpu.status_word(),
        };
        Ok((buffers, scalars))
    }
}

/// How products become scores, their scale, and the unit in which the kernel keeps scores.
fn scoring<B>(config: &Config, operands: &Operands<B>) -> (Scoring, f32, f32) {
    let scale = config.scale * operands.q_scale * operands.k_scale;
    match config.soft_cap {
        Some(cap) => (Scoring::Capped, scale, cap),
        None if scale > 1e-20 => (Scoring::Raw, scale, scale),
        None => (Scoring::Scaled, scale, 1.0),
    }
}

/// The strides of a tensor whose tokens are one axis, with the request axis that kernels expect.
fn with_request_axis<B>(name: &str, [token, head, last, _]: [u32; 4], batch: &Batch<B>) -> Result<[u32; 4]> {
    // Ragged requests all index one run of tokens.
    let len = match batch.queries {
        Queries::Uniform { len } if batch.requests > 1 => len as u32,
        _ => 0,
    };
    let too_far =
        || Error::invalid(name, format_args!("requests of {len} x {token} steps"), "fewer than 2^32");
    Ok([token.checked_mul(len).ok_or_else(too_far)?, token, head, last])
}

/// The keys that one copy of the copy engine can move, if it can serve this cache at all.
fn bulk_keys<B>(bp: &Blueprint, cache: [&Tensor<B>; 2]) -> Option<u32> {
    let divides = |keys: &u32| {
        bp.tiles.keys.is_multiple_of(*keys)
            && bp.paging.is_none_or(|paging| paging.page_size.is_multiple_of(*keys))
    };
    let mappable = |tensor: &&Tensor<B>| {
        let steps = |(len, stride): (&usize, &usize)| *len == 1 || (*stride > 0 && *len <= i32::MAX as usize);
        !tensor.is_empty() && tensor.shape.iter().zip(&tensor.strides).all(steps)
    };
    let usable = std::env::var_os("NOTMA").is_none()
        && bp.arch == Arch::Hopper
        && !bp.cache_type.is_fp8()
        && cache.iter().all(mappable);
    // A box is whole periods of the swizzle, inside one page.
    (8..=bp.tiles.keys).rev().filter(|keys| usable && keys.is_multiple_of(8)).find(divides)
}

fn tensor_map<'a, B>(cache: &Tensor<&'a B>, box_keys: u32) -> TensorMap<'a, B> {
    let order = [0, 2, 1, 3];
    TensorMap {
        data: Binding { buffer: cache.buffer, offset: cache.offset * cache.dtype.bytes(), len: 0 },
        shape: order.map(|axis| cache.shape[axis]),
        // The stride of an axis of length 1 was never checked, yet the driver wants it aligned.
        strides: order.map(|axis| if cache.shape[axis] == 1 { cache.shape[3] } else { cache.strides[axis] }),
        box_keys: box_keys as usize,
    }
}
