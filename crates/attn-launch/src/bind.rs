//! Checked tensors as kernel arguments, and the limits that kernels put on their layout.

use crate::Gpu;
use crate::executor::{Binding, Executor};
use attn_kernels::IndexList;
use attn_spec::{DType, Error, Result, Tensor};

/// A tensor's place, and its strides in the steps by which a kernel indexes it.
pub struct Bound<'a, B> {
    pub binding: Binding<'a, B>,
    /// 0 on an axis that has nowhere to step to, and past the last axis.
    pub strides: [u32; 4],
}

/// What a kernel's index into a tensor counts.
#[derive(Clone, Copy)]
pub enum Step {
    /// Single elements, which it picks out of aligned words.
    Element,
    /// Runs of this many elements along the last axis.
    Run(usize),
}

impl<E: Executor> Gpu<E> {
    pub(crate) fn bind<'a>(
        &'a self,
        name: &str,
        tensor: Option<&Tensor<&'a E::Buffer>>,
        step: Step,
    ) -> Result<Bound<'a, E::Buffer>> {
        let Some(tensor) = tensor.filter(|tensor| !tensor.is_empty()) else {
            return Ok(Bound { binding: self.spare(), strides: [0; 4] });
        };
        let bad_strides =
            |accepted: String| Error::invalid(name, format_args!("strides {:?}", tensor.strides), accepted);
        let (run, stepped_axes) = match step {
            Step::Element => (1, tensor.shape.len()),
            Step::Run(_) if tensor.strides.last() != Some(&1) && tensor.shape.last() != Some(&1) => {
                return Err(bad_strides("a last stride of 1".into()));
            }
            Step::Run(run) => (run, tensor.shape.len() - 1),
        };

        let mut strides = [0; 4];
        for axis in (0..stepped_axes).filter(|&axis| tensor.shape[axis] > 1) {
            let stride = tensor.strides[axis];
            let steps = u32::try_from(stride / run).ok().filter(|_| stride.is_multiple_of(run));
            strides[axis] =
                steps.ok_or_else(|| bad_strides(format!("multiples of {run}, below {run} x 2^32")))?;
        }
        let offset = tensor.offset * tensor.dtype.bytes();
        let (start, alignment) =
            (E::start(tensor.buffer) + offset, if run == 1 { 4 } else { run * tensor.dtype.bytes() });
        if !start.is_multiple_of(alignment) {
            return Err(Error::invalid(
                name,
                format_args!("a start at byte {start}"),
                format_args!("a multiple of {alignment}"),
            ));
        }
        if !self.arch().has_wide_addresses() {
            require_addressable(name, tensor, run)?;
        }
        let len = (span(tensor) * tensor.dtype.bytes()).div_ceil(alignment);
        Ok(Bound { binding: Binding { buffer: tensor.buffer, offset, len }, strides })
    }

    /// Index tensors are addressed in 32-bit words on every target.
    pub(crate) fn bind_indices<'a>(
        &'a self,
        name: &str,
        tensor: Option<&Tensor<&'a E::Buffer>>,
    ) -> Result<(Bound<'a, E::Buffer>, IndexList)> {
        let bound = self.bind(name, tensor, Step::Element)?;
        let wide = u32::from(tensor.is_some_and(|tensor| tensor.dtype == DType::I64));
        if let Some(tensor) = tensor.filter(|tensor| span(tensor) > 1 << 30) {
            return Err(Error::invalid(
                name,
                format_args!("a span of {} entries", span(tensor)),
                "at most 2^30",
            ));
        }
        let list = IndexList { stride: bound.strides[0] << wide, wide };
        Ok((bound, list))
    }
}

/// The elements from a checked tensor's first to its last.
fn span<B>(tensor: &Tensor<B>) -> usize {
    let last =
        || tensor.shape.iter().zip(&tensor.strides).map(|(len, stride)| (len - 1) * stride).sum::<usize>();
    if tensor.is_empty() { 0 } else { last() + 1 }
}

/// Refuses a tensor that a 32-bit index, counting runs of `run` elements, cannot cover.
pub fn require_addressable<B>(name: &str, tensor: &Tensor<B>, run: usize) -> Result<()> {
    let (span, limit) = (span(tensor), run << 32);
    if span > limit {
        return Err(Error::Unsupported(format!(
            "{name} spans {span} elements: the portable target reaches {limit}"
        )));
    }
    Ok(())
}
