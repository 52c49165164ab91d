//! The requests of one step, their plan, and attention by it.

use crate::bridge::Bridge;
use crate::call::{Call, Outputs, any_size};
use crate::order::Order;
use crate::view::{Buffer, Reading, Source, read_as, rows, unmade, view};
use attn_launch::{Attention, Batch, Cache, Config, Error, Keys, Mistake, Operands, Queries, Result, Slots};
use burn::prelude::*;
use burn::tensor::DType as Burn;
use burn_cubecl::cubecl::{client::Client, server::Handle};
use std::sync::Arc;

/// The requests of one step: prefill chunks and decodes, in any mix.
#[derive(Clone, Debug)]
pub struct Requests {
    bridge: &'static Bridge,
    batch: Arc<Batch<Handle>>,
}

/// A step's work, balanced on the device. It serves every layer whose config [plans alike](Config::plans_like). A clone
/// is cheap, and threads may share one.
#[derive(Clone, Debug)]
pub struct Plan {
    requests: Requests,
    attention: Attention<Client>,
    items: attn_launch::Plan<'static, Client>,
}

impl Requests {
    /// Of the step's `tokens`, request `r` owns `query_indptr[r] .. query_indptr[r + 1]`. They are the last of its
    /// `key_lens[r]` keys, which lie in the pages `page_table[r]`.
    ///
    /// The host never reads these tensors. A bad entry makes its request's rows NaN, and a later call gives the error.
    pub fn new(
        tokens: usize,
        query_indptr: Tensor<1, Int>,
        page_table: Tensor<2, Int>,
        key_lens: Tensor<1, Int>,
    ) -> Result<Self> {
        let (device, queries) = (key_lens.device(), Queries::Ragged { indptr: view(query_indptr), tokens });
        Self::from_batch(Batch::paged(queries, view(page_table), view(key_lens)), &device)
    }

    /// Whole sequences, one after another, for [`Plan::attend`]: request `r` is `indptr[r] .. indptr[r + 1]` of `tokens`.
    pub fn packed(tokens: usize, indptr: Tensor<1, Int>) -> Result<Self> {
        let device = indptr.device();
        Self::from_batch(Batch::packed(view(indptr), tokens), &device)
    }

    /// Any batch, from the [`view`]s of its tensors.
    pub fn from_batch(mut batch: Batch<Buffer>, device: &Device) -> Result<Self> {
        if let Keys::Table { table, .. } = &mut batch.keys {
            read_as(table, Reading::Rows);
        }
        let bridge = Bridge::of(device)?;
        let call = Call::new(bridge, "batch");
        let batch = call.place(|place| batch.map_tensors(place))?;
        let bound = call.resolve();
        let batch = batch.map_tensors(|tensor| bound.view(tensor).map(|handle| Handle::clone(handle)));
        Ok(Self { bridge, batch: batch.into() })
    }

    /// Plans the step, without waiting for the device.
    pub fn plan(&self, config: &Config) -> Result<Plan> {
        let gpu = &self.bridge.gpu;
        let attention = Attention::new(gpu, config.clone())?;
        let items = gpu.watched(|| attention.plan_owned(Batch::clone(&self.batch)))?;
        Ok(Plan { requests: self.clone(), attention, items })
    }
}

/// A write's tokens are these requests' queries, and the lengths already count them.
impl From<&Requests> for Slots<Buffer> {
    fn from(Requests { bridge, batch }: &Requests) -> Self {
        batch.map(|handle| Buffer(Source::Own(bridge, handle.clone()))).into()
    }
}

/// What differs between the layers that share a plan.
pub(crate) struct Layer<'a> {
    pub attention: &'a Attention<Client>,
    pub keys: &'a Cache<Buffer>,
    /// If the keys can be written.
    pub order: Option<&'a Order>,
}

impl Plan {
    /// Attends `[tokens, heads, head_size]` queries to keys and values that are in no cache: packed ones are
    /// `[tokens, kv_heads, size]`. All are cast to the config's types if need be. `options` adds any, or is `|none| none`.
    pub fn attend<const D: usize>(
        &self,
        q: Tensor<3>,
        k: Tensor<D>,
        v: Tensor<D>,
        options: impl FnOnce(Operands<Buffer>) -> Operands<Buffer>,
    ) -> Result<Tensor<3>> {
        Ok(self.run_on(q, [k, v], options, false)?.tensor())
    }

    /// The same, and each row's log-sum-exp, for [`merge`](crate::merge).
    pub fn attend_with_lse<const D: usize>(
        &self,
        q: Tensor<3>,
        k: Tensor<D>,
        v: Tensor<D>,
        options: impl FnOnce(Operands<Buffer>) -> Operands<Buffer>,
    ) -> Result<(Tensor<3>, Tensor<2>)> {
        self.run_on(q, [k, v], options, true).map(|mut outputs| (outputs.tensor(), outputs.tensor()))
    }

    fn run_on<const D: usize>(
        &self,
        q: Tensor<3>,
        [k, v]: [Tensor<D>; 2],
        options: impl FnOnce(Operands<Buffer>) -> Operands<Buffer>,
        has_lse: bool,
    ) -> Result<Outputs> {
        let (bridge, config) = (self.requests.bridge, self.attention.config());
        let (k, v) =
            (bridge.cast("k", k, config.cache_type)?, bridge.cast("v", v, config.stored_value_type())?);
        let layer = Layer { attention: &self.attention, keys: &Cache::new(rows(k), rows(v)), order: None };
        self.run(bridge, layer, q, options, has_lse)
    }

    /// Gives the result, and then any log-sum-exp.
    pub(crate) fn run(
        &self,
        bridge: &'static Bridge,
        Layer { attention, keys, order }: Layer,
        q: Tensor<3>,
        options: impl FnOnce(Operands<Buffer>) -> Operands<Buffer>,
        has_lse: bool,
    ) -> Result<Outputs> {
        let config = attention.config();
        let serves = std::ptr::eq(self.requests.bridge, bridge) && self.attention.config().plans_like(config);
        Mistake::Foreign.unless(
            serves,
            "plan",
            "one for another config or device",
            "one for this cache's",
        )?;

        let ([tokens, ..], out_type) = (q.dims(), q.dtype());
        let (q, out) = (rows(bridge.cast("q", q, config.query_type)?), unmade());
        let mut operands =
            options(keys.operands(q.borrowed(), out.borrowed()).map(|buffer| Buffer::clone(buffer)));
        if operands.lse.is_some() {
            return Err(Error::invalid("lse", "a tensor", "none: `attend_with_lse` makes it"));
        }
        operands
            .q_rope
            .iter_mut()
            .chain(&mut operands.tree_mask)
            .for_each(|tensor| read_as(tensor, Reading::Rows));
        let names = Vec::from_iter(operands.inputs().map(|(name, _)| name));
        let mut call = Call::new(bridge, (names, self.requests.batch.spans.is_some()));
        operands.out = call.output(&[tokens, config.heads, config.value_size], out_type)?;
        operands.lse = has_lse.then(|| call.output(&[tokens, config.heads], Burn::F32)).transpose()?;
        let operands = call.place(|place| operands.map_tensors(place))?;
        attention.check(&self.requests.batch, &operands, any_size)?;

        let (attention, items) = (attention.clone(), self.items.clone());
        let submit = |call: Call| {
            call.submit(move |_, bound| {
                attention.run(&items, &operands.map_tensors(|tensor| bound.view(tensor)))
            })
        };
        match order {
            Some(order) => order.queue(call, false, submit),
            None => bridge.watched(|| submit(call)),
        }
    }
}
