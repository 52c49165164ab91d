//! Results over separate keys, combined.

use crate::bridge::Bridge;
use crate::call::{Bound, Call, any_size};
use crate::view::{rows, view};
use attn_launch::{Error, Gpu, LseBase, Merge, Partial, Result};
use burn::prelude::*;
use burn::tensor::DType as Burn;
use burn_cubecl::cubecl::client::Client;

/// The result and log-sum-exp over all the keys, from those of `attend_with_lse` over each shard of them. `lse_base` is that
/// of the shards' configs.
pub fn merge(parts: &[(Tensor<3>, Tensor<2>)], lse_base: LseBase) -> Result<(Tensor<3>, Tensor<2>)> {
    let (first, _) = parts.first().ok_or_else(|| Error::invalid("parts", 0, "at least 1"))?;
    let (bridge, shape) = (Bridge::of(&first.device())?, first.dims());
    let mut call = Call::new(bridge, "merge");
    let parts = Vec::from_iter(parts.iter().cloned().map(|(out, lse)| Partial::new(rows(out), view(lse))));
    let merge = Merge::new(parts, call.output(&shape, first.dtype())?, lse_base)
        .with_lse(call.output(&shape[..2], Burn::F32)?);
    let merge = call.place(|place| merge.map_tensors(place))?;
    merge.check(any_size)?;
    let launch =
        move |gpu: &Gpu<Client>, bound: &Bound| gpu.merge(&merge.map_tensors(|tensor| bound.view(tensor)));
    bridge.watched(|| call.submit(launch)).map(|mut outputs| (outputs.tensor(), outputs.tensor()))
}
