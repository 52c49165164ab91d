//! The requests of one step, and their plan.

use crate::bridge::Bridge;
use attn_launch::{Attention, Batch, Config, Error, Keys, Queries, Result};
use burn::prelude::*;
use burn_cubecl::cubecl::{client::Client, server::Handle};

/// The requests of one step: prefill chunks and decodes, in any mix.
pub struct Requests {
    bridge: &'static Bridge,
    batch: Batch<Handle>,
    workspace: Option<Handle>,
}

/// A step's work, balanced on the device. It serves every layer that has its config.
pub struct Plan<'a> {
    pub(crate) bridge: &'static Bridge,
    pub(crate) config: Config,
    pub(crate) attention: Attention<'static, Client>,
    pub(crate) items: attn_launch::Plan<'a, Client>,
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
        let (bridge, [requests]) = (Bridge::of(&key_lens.device())?, key_lens.dims());
        let queries = Queries::Ragged { indptr: bridge.elements("query_indptr", query_indptr)?, tokens };
        let (table, lens) =
            (bridge.rows("page_table", page_table, 1)?, bridge.elements("key_lens", key_lens)?);
        Ok(Self {
            bridge,
            batch: Batch::new(requests, queries, Keys::Table { table, lens, rows: None }),
            workspace: None,
        })
    }

    /// Plans the step, without waiting for the device. Layers of two configs need a `Requests` each.
    pub fn plan(&mut self, config: &Config) -> Result<Plan<'_>> {
        let (gpu, batch) = (&self.bridge.gpu, self.batch.map(|buffer| buffer));
        let attention = Attention::new(gpu, config.clone())?;
        let workspace = self.workspace.insert(gpu.allocate(attention.workspace_bytes(&batch)?)?);
        let items = gpu.watched(|| attention.plan(&batch, workspace))?;
        Ok(Plan { bridge: self.bridge, config: config.clone(), attention, items })
    }
}

impl Plan<'_> {
    pub(crate) fn require_for(&self, bridge: &Bridge, config: &Config) -> Result<()> {
        let other = || Error::invalid("plan", "one for another config or device", "one for this cache's");
        (std::ptr::eq(self.bridge, bridge) && self.config == *config).then_some(()).ok_or_else(other)
    }
}
