//! One layer's paged keys and values.

use crate::bridge::Bridge;
use crate::call::{Call, Outputs, any_size};
use crate::order::Order;
use crate::requests::{Layer, Plan};
use crate::view::{Buffer, Reading, Source, View, read_as, rows, unmade, view};
use attn_launch::score::{Score, TileScore};
use attn_launch::{
    Attention, Cache, CacheLayout, Config, DType, Error, Mistake, Operands, PageOrder, Result, Scale, Slots,
    Write,
};
use burn::prelude::*;
use burn_cubecl::cubecl::{client::Client, server::Handle};

/// One layer's keys and values, in pages.
///
/// It owns its memory, which is no Burn tensor: so a write is always in place, rows are not padded, and the type
/// can be one that Burn lacks, such as fp8. Slot `n` is token `n % page_size` of page `n / page_size`.
///
/// Calls take effect in order. One from another thread than the last first waits for the device.
#[derive(Debug)]
pub struct PagedCache {
    bridge: &'static Bridge,
    attention: Attention<Client>,
    pages: Cache<Buffer>,
    /// Those of the keys and values. In MLA the second is unset, so that it follows any that a call gives the keys.
    scales: [Scale<Buffer>; 2],
    order: Order,
}

impl PagedCache {
    /// Allocates `pages`.
    pub fn new(config: &Config, pages: usize, device: &Device) -> Result<Self> {
        let bridge = Bridge::of(device)?;
        let order = if config.cache_layout == CacheLayout::Shuffled {
            PageOrder::HeadMajor
        } else {
            PageOrder::TokenMajor
        };
        let attention = Attention::new(&bridge.gpu, config.clone())?;
        let pages = bridge.gpu.allocate_cache(config, pages, order)?;
        let pages = pages.map(|handle| Buffer(Source::Own(bridge, handle.clone())));
        Ok(Self { bridge, attention, pages, scales: [Scale::Unset, Scale::Unset], order: Order::new(bridge) })
    }

    /// Sets the factors that dequantise keys and values, before any are written. MLA has one, so give it twice. Scales by head
    /// or request are options of each call.
    pub fn with_scales(self, k_scale: f32, v_scale: f32) -> Result<Self> {
        let is_mla = self.attention.config().values_in_keys;
        if is_mla && k_scale != v_scale {
            return Err(Error::invalid(
                "v_scale",
                v_scale,
                format_args!("{k_scale}, as the values are in the keys"),
            ));
        }
        Ok(Self { scales: [k_scale.into(), if is_mla { Scale::Unset } else { v_scale.into() }], ..self })
    }

    /// Passes every score through `S`, which reads [`Operands::extras`].
    pub fn with_score<S: Score>(self) -> Self {
        Self { attention: self.attention.with_score::<S>(), ..self }
    }

    /// The same, for a function that says which tiles it hides or leaves untouched.
    pub fn with_tile_score<S: TileScore>(self) -> Self {
        Self { attention: self.attention.with_tile_score::<S>(), ..self }
    }

    /// Writes `[tokens, kv_heads, size]` keys and values, of any float type, at their `slots`. A token with a
    /// negative slot is skipped.
    pub fn append(&mut self, k: Tensor<3>, v: Tensor<3>, slots: Tensor<1, Int>) -> Result<()> {
        if self.pages.v.is_none() {
            return Err(Error::invalid(
                "cache",
                "an MLA cache",
                "one with separate values, or a call of write_mla_cache",
            ));
        }
        self.write(k, v, view(slots), |write| write)
    }

    /// [`Self::append`] for MLA, whose row is a token's `latent` part, which is also its value, then its `rope`.
    pub fn write_mla_cache(
        &mut self,
        latent: Tensor<3>,
        rope: Tensor<3>,
        slots: Tensor<1, Int>,
    ) -> Result<()> {
        if self.pages.v.is_some() {
            return Err(Error::invalid(
                "cache",
                "one with separate values",
                "an MLA cache, or a call of append",
            ));
        }
        self.write(latent, rope, view(slots), |write| write)
    }

    /// Either of those, with `options` such as a norm or RoPE. `slots` is the [`view`] of a list, or the step's
    /// [`&Requests`](crate::Requests), which then give each token's slot and position.
    pub fn write(
        &mut self,
        k: Tensor<3>,
        v: Tensor<3>,
        slots: impl Into<Slots<Buffer>>,
        options: impl FnOnce(Write<Buffer>) -> Write<Buffer>,
    ) -> Result<()> {
        self.submit_write(None, [k, v], slots.into(), options).map(drop)
    }

    /// The same, and in that launch the queries after their norm and RoPE.
    pub fn write_with_queries(
        &mut self,
        [q, k, v]: [Tensor<3>; 3],
        slots: impl Into<Slots<Buffer>>,
        options: impl FnOnce(Write<Buffer>) -> Write<Buffer>,
    ) -> Result<Tensor<3>> {
        Ok(self.submit_write(Some(q), [k, v], slots.into(), options)?.tensor())
    }

    fn submit_write(
        &self,
        q: Option<Tensor<3>>,
        [k, v]: [Tensor<3>; 2],
        slots: Slots<Buffer>,
        options: impl FnOnce(Write<Buffer>) -> Write<Buffer>,
    ) -> Result<Outputs> {
        let (config, size) = (self.attention.config(), k.dims()[2]);
        Mistake::Shape.unless(
            !config.values_in_keys || size == config.value_size,
            "latent size",
            size,
            config.value_size,
        )?;
        let write = Write::new(self.tokens("k", k)?, self.tokens("v", v)?, slots, Cache::latent(unmade()));
        let [k_scale, v_scale] = self.scales.clone();
        let mut write = options(write.with_scales(Scale::Unset, k_scale, v_scale));
        if write.q.is_some() {
            return Err(Error::invalid("q", "a tensor", "none: `write_with_queries` takes it"));
        }
        let weights =
            [&mut write.q_norm, &mut write.k_norm].into_iter().flatten().flat_map(|norm| &mut norm.weight);
        let table = write.rope.as_mut().map(|rope| &mut rope.table);
        weights.chain(table).for_each(|tensor| read_as(tensor, Reading::Rows));
        let mut call = Call::new(self.bridge, "write");
        write.cache = self.pages.clone();
        write.q = q.map(|q| call.output(&q.dims(), q.dtype()).map(|out| [rows(q), out])).transpose()?;
        let write = call.place(|place| write.map_tensors(place))?;
        write.check(any_size)?;
        self.order.queue(call, true, |call| {
            call.submit(move |gpu, bound| gpu.write(&write.map_tensors(|tensor| bound.view(tensor))))
        })
    }

    /// The kernel rounds new tokens to the cache's type, but does not widen them.
    fn tokens(&self, name: &str, tokens: Tensor<3>) -> Result<View> {
        let is_wide = self.attention.config().cache_type == DType::F32;
        Ok(rows(if is_wide { self.bridge.cast(name, tokens, DType::F32)? } else { tokens }))
    }

    /// Attends `[tokens, heads, head_size]` queries, after their own keys were appended. They are cast to the
    /// config's type if need be, and the result has their own.
    pub fn attend(&self, plan: &Plan, q: Tensor<3>) -> Result<Tensor<3>> {
        self.attend_with(plan, q, |operands| operands)
    }

    /// [`Self::attend`], for queries whose latent and rope parts are separate tensors.
    pub fn attend_mla(&self, plan: &Plan, q: Tensor<3>, q_rope: Tensor<3>) -> Result<Tensor<3>> {
        let q_rope = self.bridge.cast("q_rope", q_rope, self.attention.config().query_type)?;
        self.attend_with(plan, q, |operands| operands.with_q_rope(view(q_rope)))
    }

    /// [`Self::attend`], with `options` such as a mask, a bias or sinks.
    pub fn attend_with(
        &self,
        plan: &Plan,
        q: Tensor<3>,
        options: impl FnOnce(Operands<Buffer>) -> Operands<Buffer>,
    ) -> Result<Tensor<3>> {
        Ok(self.run(plan, q, options, false)?.tensor())
    }

    /// The same, and each row's log-sum-exp, for [`merge`](crate::merge).
    pub fn attend_with_lse(
        &self,
        plan: &Plan,
        q: Tensor<3>,
        options: impl FnOnce(Operands<Buffer>) -> Operands<Buffer>,
    ) -> Result<(Tensor<3>, Tensor<2>)> {
        self.run(plan, q, options, true).map(|mut outputs| (outputs.tensor(), outputs.tensor()))
    }

    fn run(
        &self,
        plan: &Plan,
        q: Tensor<3>,
        options: impl FnOnce(Operands<Buffer>) -> Operands<Buffer>,
        has_lse: bool,
    ) -> Result<Outputs> {
        let Self { bridge, attention, pages, scales, order } = self;
        let [k_scale, v_scale] = scales.clone();
        let layer = Layer { attention, keys: pages, order: Some(order) };
        plan.run(bridge, layer, q, |operands| options(operands.with_scales(1.0, k_scale, v_scale)), has_lse)
    }

    /// Copies page `from[i]` over page `to[i]`, as when a request forks. No page may be written twice, or both
    /// read and written.
    pub fn copy_pages(&mut self, from: Tensor<1, Int>, to: Tensor<1, Int>) -> Result<()> {
        let (call, lists) = (Call::new(self.bridge, "copy"), [view(from), view(to)]);
        let (pages, [from, to]) =
            call.place(|place| (self.pages.map_tensors(place), lists.each_ref().map(place)))?;
        pages.page_copies(from.borrowed(), to.borrowed()).iter().try_for_each(|copy| copy.check(any_size))?;
        let copied = self.order.queue(call, true, |call| {
            call.submit(move |gpu, bound| {
                let pages =
                    pages.map_tensors(|tensor| bound.view(tensor).map(|handle| Handle::clone(handle)));
                pages
                    .page_copies(bound.view(&from), bound.view(&to))
                    .iter()
                    .try_for_each(|copy| gpu.copy_pages(copy))
            })
        });
        copied.map(drop)
    }
}
