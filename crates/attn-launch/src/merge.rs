//! The launch that merges the results of separate calls.

use crate::Gpu;
use crate::bind::{Step, require_writable};
use crate::executor::{Binding, Executor, Launch};
use attn_kernels::{Kernel, MergeBlueprint, MergeScalars, PartialBuffers, PartialScalars};
use attn_spec::{Merge, Result, Tensor, require_apart};

impl<E: Executor> Gpu<E> {
    /// Queues a merge. A merge of no tokens compiles the kernel ahead.
    pub fn merge(&self, merge: &Merge<&E::Buffer>) -> Result<()> {
        merge.check(|buffer| E::size(buffer))?;
        require_writable::<E>("out", merge.out.buffer)?;
        merge.lse.iter().try_for_each(|lse| require_writable::<E>("lse", lse.buffer))?;
        let outputs =
            Vec::from_iter([("out", &merge.out)].into_iter().chain(merge.lse.iter().map(|lse| ("lse", lse))));
        let inputs = merge.parts.iter().flat_map(|part| [("a part", &part.out), ("a part", &part.lse)]);
        require_apart(&outputs, inputs, |buffer| E::place(buffer))?;
        let bp = MergeBlueprint {
            arch: self.arch(),
            parts: std::array::from_fn(|i| merge.parts.get(i).map(|part| part.out.dtype)),
            out_type: merge.out.dtype,
            lse: merge.lse.is_some(),
        };
        let len = |from_end| merge.out.shape.iter().rev().nth(from_end).map_or(1, |len| (*len as u32).max(1));
        let scalars = MergeScalars {
            requests: if merge.out.is_empty() { 0 } else { len(3) },
            len: len(2),
            heads: len(1),
            eights: (merge.out.shape[merge.out.shape.len() - 1] / 8).clamp(1, u32::MAX as usize) as u32,
            log2_per_lse: merge.lse_base.per_log2().recip(),
            lse_per_log2: merge.lse_base.per_log2(),
        };
        let mut launch = Launch::flat(Kernel::Merge(bp), ("out", merge.out.len() / 8), [], scalars)?;
        let parts = merge
            .parts
            .iter()
            .enumerate()
            .map(|(i, part)| (format!("parts[{i}]."), &part.out, Some(&part.lse)));
        let (PartialBuffers { out, lse }, strides) = self.bind_partial("", &merge.out, merge.lse.as_ref())?;
        launch.push(PartialBuffers { out: self.written(out), lse: self.written(lse) }, strides);
        for (prefix, out, lse) in parts {
            let (buffers, strides) = self.bind_partial(&prefix, out, lse)?;
            launch.push(buffers, strides);
        }
        self.executor().launch(launch)
    }

    fn bind_partial<'a>(
        &'a self,
        prefix: &str,
        out: &Tensor<&'a E::Buffer>,
        lse: Option<&Tensor<&'a E::Buffer>>,
    ) -> Result<(PartialBuffers<Binding<'a, E::Buffer>>, PartialScalars)> {
        let bind = |name: &str, tensor, step| {
            let bound = self.binder().bind(&format!("{prefix}{name}"), tensor, step)?;
            if out.shape.len() == 3 { bound.with_requests(name, 0) } else { Ok(bound) }
        };
        let (values, lse) = (bind("out", Some(out), Step::Eight)?, bind("lse", lse, Step::Element)?);
        let strides = PartialScalars { out: values.leading(), lse: lse.leading() };
        Ok((PartialBuffers { out: values.binding, lse: lse.binding }, strides))
    }
}
