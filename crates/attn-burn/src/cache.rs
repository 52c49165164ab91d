//! One layer's paged keys and values.

use crate::Plan;
use crate::bridge::{Bridge, View};
use attn_launch::{Attention, Cache, CacheLayout, Config, Error, Gpu, Mistake, PageOrder, Result, Write};
use burn::{backend::StreamId, prelude::*};
use burn_cubecl::cubecl::{client::Client, future::block_on, server::Handle};
use std::sync::{Mutex, PoisonError};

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
    pages: Cache<Handle>,
    scales: [f32; 2],
    last_stream: Mutex<StreamId>,
}

impl PagedCache {
    /// Allocates `pages`. An f32 config runs on the portable target, which is exact but uses no tensor cores.
    pub fn new(config: &Config, pages: usize, device: &Device) -> Result<Self> {
        let bridge = Bridge::of(device)?;
        let order = if config.cache_layout == CacheLayout::Plain {
            PageOrder::TokenMajor
        } else {
            PageOrder::HeadMajor
        };
        let attention = Attention::new(&bridge.gpu, config.clone())?;
        let pages = bridge.gpu.allocate_cache(config, pages, order)?;
        Ok(Self { bridge, attention, pages, scales: [1.0; 2], last_stream: Mutex::new(StreamId::current()) })
    }

    /// Queues `call` after the earlier ones. Each thread has a stream of its own, and CubeCL does not order writes in
    /// place across streams.
    fn queue(&self, call: impl FnOnce(&Gpu<Client>) -> Result<()>) -> Result<()> {
        let (gpu, mut last) =
            (&self.bridge.gpu, self.last_stream.lock().unwrap_or_else(PoisonError::into_inner));
        if *last != StreamId::current() {
            let finished = last.executes(|| block_on(gpu.executor().sync()));
            finished.map_err(|error| Error::Device(error.to_string()))?;
            *last = StreamId::current();
        }
        gpu.watched(|| call(gpu))
    }

    /// Sets the factors that dequantise keys and values, before any are written. MLA has one, so give it twice.
    pub fn with_scales(self, k_scale: f32, v_scale: f32) -> Result<Self> {
        if self.attention.config().values_in_keys && k_scale != v_scale {
            return Err(Error::invalid(
                "v_scale",
                v_scale,
                format_args!("{k_scale}, as the values are in the keys"),
            ));
        }
        Ok(Self { scales: [k_scale, v_scale], ..self })
    }

    /// Writes `[tokens, kv_heads, size]` keys and values, of any float type, at their `slots`. A token with a
    /// negative slot is skipped.
    pub fn append(&mut self, k: Tensor<3>, v: Tensor<3>, slots: Tensor<1, Int>) -> Result<()> {
        let (k, v, slots) =
            (self.tokens("k", k)?, self.tokens("v", v)?, self.bridge.elements("slots", slots)?);
        let write = self.pages.append(k.borrowed(), v.borrowed(), slots.borrowed())?;
        self.queue(|gpu| gpu.append(&write.with_scales(self.scales[0], self.scales[1])))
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
        let (size, value_size) = (latent.dims()[2], self.attention.config().value_size);
        Mistake::Shape.unless(size == value_size, "latent size", size, value_size)?;
        let (latent, rope) = (self.tokens("latent", latent)?, self.tokens("rope", rope)?);
        let write = Write::new(latent, rope, self.bridge.elements("slots", slots)?, self.pages.clone());
        let write = write.with_scales(1.0, self.scales[0], self.scales[1]);
        self.queue(|gpu| gpu.write(&write.map(|buffer| buffer)))
    }

    /// The kernel rounds new tokens to the cache's type, but does not widen them.
    fn tokens(&self, name: &str, tokens: Tensor<3>) -> Result<View> {
        match self.attention.config().cache_type {
            attn_launch::DType::F32 => self.bridge.floats(name, tokens, self.attention.config().cache_type),
            _ => self.bridge.rows(name, tokens),
        }
    }

    /// Attends `[tokens, heads, head_size]` queries, after their own keys were appended. They are cast to the
    /// config's type if need be, and the result has their own.
    pub fn attend(&self, plan: &Plan, q: Tensor<3>) -> Result<Tensor<3>> {
        self.attend_parts(plan, q, None)
    }

    /// [`Self::attend`], for queries whose latent and rope parts are separate tensors.
    pub fn attend_mla(&self, plan: &Plan, q: Tensor<3>, q_rope: Tensor<3>) -> Result<Tensor<3>> {
        self.attend_parts(plan, q, Some(q_rope))
    }

    fn attend_parts(&self, plan: &Plan, q: Tensor<3>, q_rope: Option<Tensor<3>>) -> Result<Tensor<3>> {
        let Self { bridge, attention, pages, scales, .. } = self;
        let config = attention.config();
        plan.require_for(bridge, config)?;
        let ([tokens, ..], out_type) = (q.dims(), q.dtype());
        let q = bridge.floats("q", q, config.query_type)?;
        let (result, out) = bridge.output([tokens, config.heads, config.value_size], out_type)?;
        let q_rope = q_rope.map(|rope| bridge.floats("q_rope", rope, config.query_type)).transpose()?;
        let mut operands =
            pages.operands(q.borrowed(), out.borrowed()).with_scales(1.0, scales[0], scales[1]);
        operands.q_rope = q_rope.as_ref().map(View::borrowed);
        self.queue(|_| attention.run(&plan.items, &operands))?;
        Ok(result)
    }

    /// Copies page `from[i]` over page `to[i]`, as when a request forks. No page may be written twice, or both
    /// read and written.
    pub fn copy_pages(&mut self, from: Tensor<1, Int>, to: Tensor<1, Int>) -> Result<()> {
        let (from, to) = (self.bridge.elements("from", from)?, self.bridge.elements("to", to)?);
        let copies = self.pages.page_copies(from.borrowed(), to.borrowed());
        self.queue(|gpu| copies.iter().try_for_each(|copy| gpu.copy_pages(copy)))
    }
}
