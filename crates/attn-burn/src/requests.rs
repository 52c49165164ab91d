//! The requests of one step, and their plan.

use crate::bridge::Bridge;
use attn_launch::{Attention, Batch, Config, Mistake, Queries, Result};
use burn::prelude::*;
use burn_cubecl::cubecl::{client::Client, server::Handle};

/// The requests of one step: prefill chunks and decodes, in any mix.
#[derive(Clone, Debug)]
pub struct Requests {
    bridge: &'static Bridge,
    batch: Batch<Handle>,
}

/// A step's work, balanced on the device. It serves every layer whose config [plans alike](Config::plans_like). A clone
/// is cheap, and threads may share one.
#[derive(Clone, Debug)]
pub struct Plan {
    bridge: &'static Bridge,
    config: Config,
    pub(crate) items: attn_launch::Plan<'static, Client>,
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
        let bridge = Bridge::of(&key_lens.device())?;
        let queries = Queries::Ragged { indptr: bridge.elements("query_indptr", query_indptr)?, tokens };
        let (table, lens) = (bridge.rows("page_table", page_table)?, bridge.elements("key_lens", key_lens)?);
        Ok(Self { bridge, batch: Batch::paged(queries, table, lens) })
    }

    /// Plans the step, without waiting for the device.
    pub fn plan(&self, config: &Config) -> Result<Plan> {
        let Self { bridge, batch } = self;
        let attention = Attention::new(&bridge.gpu, config.clone())?;
        let items = bridge.gpu.watched(|| attention.plan_owned(batch.clone()))?;
        Ok(Plan { bridge, config: config.clone(), items })
    }
}

impl Plan {
    pub(crate) fn require_for(&self, bridge: &Bridge, config: &Config) -> Result<()> {
        let serves = std::ptr::eq(self.bridge, bridge) && self.config.plans_like(config);
        Mistake::Foreign.unless(serves, "plan", "one for another config or device", "one for this cache's")
    }
}
