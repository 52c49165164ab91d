//! The launch that merges the results of separate calls.

use crate::Gpu;
use crate::bind::{Step, require_writable, rows_type};
use crate::executor::{Executor, Launch};
use attn_kernels::{Kernel, MergeBlueprint, MergeScalars};
use attn_spec::{Merge, Result, require_apart};

impl<E: Executor> Gpu<E> {
    /// Queues a merge. A merge of no tokens compiles the kernel ahead.
    pub fn merge(&self, merge: &Merge<&E::Buffer>) -> Result<()> {
        merge.check(|buffer| E::size(buffer))?;
        merge.lse.iter().try_for_each(|lse| require_writable::<E>("lse", lse.buffer))?;
        let outputs =
            Vec::from_iter([("out", &merge.out)].into_iter().chain(merge.lse.iter().map(|lse| ("lse", lse))));
        let inputs = merge.parts.iter().flat_map(|part| [("a part", &part.out), ("a part", &part.lse)]);
        require_apart(&outputs, inputs, |buffer| E::place(buffer))?;
        let bp = MergeBlueprint {
            arch: self.arch(),
            parts: std::array::from_fn(|i| {
                merge.parts.get(i).map(|part| rows_type::<E>(&part.out, 8, false))
            }),
            out: rows_type::<E>(&merge.out, 8, true),
            lse: merge.lse.is_some(),
        };
        let len = |from_end| merge.out.shape.iter().rev().nth(from_end).map_or(1, |len| (*len as u32).max(1));
        let (size, eights) = (len(0), len(0).div_ceil(8));
        let scalars = MergeScalars {
            requests: if merge.out.is_empty() { 0 } else { len(3) },
            len: len(2),
            heads: len(1),
            size,
            eights,
            log2_per_lse: merge.lse_base.per_log2().recip(),
            lse_per_log2: merge.lse_base.per_log2(),
        };
        let pieces = merge.out.len() / size as usize * eights as usize;
        let mut launch = Launch::flat(Kernel::Merge(bp), ("out", pieces), [], scalars)?;
        let parts = merge
            .parts
            .iter()
            .enumerate()
            .map(|(i, part)| (format!("parts[{i}]."), &part.out, Some(&part.lse)));
        let results = [(String::new(), &merge.out, merge.lse.as_ref())].into_iter().chain(parts);
        for ((prefix, out, lse), ty) in
            results.zip([bp.out].into_iter().chain(bp.parts.into_iter().flatten()))
        {
            let values = self.binder().bind_rows(&format!("{prefix}out"), out, ty)?;
            let lse = self.binder().bind(&format!("{prefix}lse"), lse, Step::Element)?;
            let lse = if out.shape.len() == 3 { lse.with_requests("lse", 0)? } else { lse };
            launch.push([values.binding.clone()], values.layout());
            launch.push(
                [if ty.is_written { self.written(lse.binding.clone()) } else { lse.binding.clone() }],
                lse.leading(),
            );
        }
        self.executor().launch(launch)
    }
}
