//! Checked tensors as kernel arguments, and the limits that kernels put on their layout.

use crate::Gpu;
use crate::executor::{Binding, Executor};
use attn_kernels::{Arch, Axis, Format, Grain, IndexList, RowsLayout, RowsType, Strides, ViewLayout};
use attn_spec::{DType, Error, Lack, Mistake, Result, Tensor};

/// A tensor's place, and its strides in the steps by which a kernel indexes it.
pub struct Bound<'a, B> {
    pub binding: Binding<'a, B>,
    /// 0 on an axis that has nowhere to step to, and past the last axis.
    pub strides: [u32; 4],
    /// The steps from the start of the binding to that of the tensor.
    pub first: u32,
}

impl<B> Bound<'_, B> {
    pub fn leading(&self) -> Strides {
        Strides { outer: self.strides[0], token: self.strides[1], head: self.strides[2] }
    }

    pub fn layout(&self) -> RowsLayout {
        RowsLayout { first: self.first, strides: self.leading() }
    }

    /// For a tensor whose first axis is its tokens: adds requests of `len`, if their stride fits.
    pub fn with_requests(self, name: &str, len: usize) -> Result<Self> {
        let [token, head, last, _] = self.strides;
        let too_far = || {
            Mistake::Layout.error(name, format_args!("requests of {len} x {token} steps"), "fewer than 2^32")
        };
        Ok(Self { strides: [token.checked_mul(len as u32).ok_or_else(too_far)?, token, head, last], ..self })
    }
}

/// What a kernel's index into a tensor counts.
#[derive(Clone, Copy)]
pub enum Step {
    /// Single elements, which it picks out of aligned words.
    Element,
    /// Runs of this many elements along the last axis.
    Run(usize),
    /// The same, from a start that need not suit a binding.
    Skewed(usize),
}

/// Whether a tensor's start, its rows' length and its other strides are multiples of so many `bytes`.
pub fn is_aligned<E: Executor>(tensor: &Tensor<&E::Buffer>, bytes: usize) -> bool {
    let stepped = tensor.shape.iter().zip(&tensor.strides).rev().skip(1).filter(|axis| *axis.0 > 1);
    let mut lengths = stepped.map(|axis| axis.1).chain(tensor.shape.last()).chain([&tensor.offset]);
    E::start(tensor.buffer).is_multiple_of(bytes)
        && lengths.all(|len| len.is_multiple_of(bytes / tensor.dtype.bytes()))
}

/// How a kernel can reach runs of `count` elements, which start at multiples of that.
pub fn rows_type<E: Executor>(tensor: &Tensor<&E::Buffer>, count: usize, is_written: bool) -> RowsType {
    let fits = |bytes| count * tensor.dtype.bytes() >= bytes && is_aligned::<E>(tensor, bytes);
    let grain = match count > 1 && tensor.shape.last().is_some_and(|size| size.is_multiple_of(count)) {
        true if fits(16) => Grain::Chunks,
        true if fits(4) => Grain::Words,
        _ => Grain::Elements,
    };
    RowsType { dtype: tensor.dtype, grain, is_written }
}

/// A list by head, or such a list for each request, as `[heads, requests]`.
pub fn heads_first<B: Clone>(tensor: &Tensor<B>) -> Tensor<B> {
    let mut turned = tensor.clone();
    turned.shape.reverse();
    turned.strides.reverse();
    turned
}

/// Whether each eight elements from the start of a row lie together, and are aligned as one load of them needs.
pub fn has_aligned_eights<E: Executor>(tensor: &Tensor<&E::Buffer>) -> bool {
    let (bytes, mut axes) = (tensor.dtype.bytes(), tensor.shape.iter().zip(&tensor.strides).rev());
    (E::start(tensor.buffer) + tensor.offset * bytes).is_multiple_of((8 * bytes).min(16))
        && axes.next().is_some_and(|axis| *axis.1 == 1)
        && axes.all(|(len, stride)| *len == 1 || stride.is_multiple_of(8))
}

pub fn saturated(count: usize) -> u32 {
    count.min(1 << 31) as u32
}

pub fn require_writable<E: Executor>(name: &str, buffer: &E::Buffer) -> Result<()> {
    Mistake::ReadOnly.unless(
        E::is_writable(buffer),
        name,
        "a buffer that is lent for reading",
        "one that can be written",
    )
}

/// How kernels move the rows of a shuffled cache, which have two parts of `sizes`.
pub fn shuffled_format<B>(cache: &Tensor<B>, sizes: [usize; 2]) -> Format {
    Format {
        shuffled: Some((cache.shape[1] as u32, sizes.map(|size| size as u32))),
        ..Format::new(cache.dtype)
    }
}

/// Binds tensors for a kernel of `arch`.
pub struct Binder<'a, E: Executor> {
    pub gpu: &'a Gpu<E>,
    pub arch: Arch,
}

impl<E: Executor> Gpu<E> {
    pub(crate) fn binder(&self) -> Binder<'_, E> {
        Binder { gpu: self, arch: self.arch() }
    }
}

impl<'a, E: Executor> Binder<'a, E> {
    pub fn bind(
        &self,
        name: &str,
        tensor: Option<&Tensor<&'a E::Buffer>>,
        step: Step,
    ) -> Result<Bound<'a, E::Buffer>> {
        let Some(tensor) = tensor.filter(|tensor| !tensor.is_empty()) else {
            let binding = if tensor.is_some() { self.gpu.spare() } else { self.gpu.absent() };
            return Ok(Bound { binding, strides: [0; 4], first: 0 });
        };
        let bad_strides = |accepted: String| {
            Mistake::Layout.error(name, format_args!("strides {:?}", tensor.strides), accepted)
        };
        let (run, stepped_axes) = match step {
            Step::Element => (1, tensor.shape.len()),
            _ if tensor.strides.last() != Some(&1) && tensor.shape.last() != Some(&1) => {
                return Err(bad_strides("a last stride of 1".into()));
            }
            Step::Run(run) | Step::Skewed(run) => (run, tensor.shape.len() - 1),
        };

        let mut strides = [0; 4];
        for axis in (0..stepped_axes).filter(|&axis| tensor.shape[axis] > 1) {
            let stride = tensor.strides[axis];
            let steps = u32::try_from(stride / run).ok().filter(|_| stride.is_multiple_of(run));
            strides[axis] =
                steps.ok_or_else(|| bad_strides(format!("multiples of {run}, below {run} x 2^32")))?;
        }
        let offset = tensor.offset * tensor.dtype.bytes();
        let (start, element) = (E::start(tensor.buffer) + offset, (run * tensor.dtype.bytes()).min(16));
        let element = if run == 1 { 4 } else { element };
        let alignment = element.max(self.gpu.executor().binding_alignment());
        let skew = if matches!(step, Step::Skewed(_)) { (start % alignment).min(offset) } else { 0 };
        let step_bytes = run * tensor.dtype.bytes();
        if !((start - skew).is_multiple_of(alignment) && skew.is_multiple_of(step_bytes)) {
            return Err(Mistake::Layout.error(
                name,
                format_args!("a start at byte {start}"),
                format_args!("a multiple of {alignment}"),
            ));
        }
        if !self.arch.has_wide_addresses {
            require_addressable(
                name,
                span(tensor) + skew / tensor.dtype.bytes(),
                run.min(16 / tensor.dtype.bytes()),
            )?;
        }
        let len = (skew + span(tensor) * tensor.dtype.bytes()).div_ceil(element);
        Ok(Bound {
            binding: Binding::new(tensor.buffer, offset - skew, len),
            strides,
            first: (skew / step_bytes) as u32,
        })
    }

    /// A tensor of up to four axes as `Rows`, whose strides are those of its last leading axes.
    pub fn bind_rows(
        &self,
        name: &str,
        tensor: &Tensor<&'a E::Buffer>,
        ty: RowsType,
    ) -> Result<Bound<'a, E::Buffer>> {
        let run = if ty.grain == Grain::Chunks { 16 / ty.dtype.bytes() } else { 1 };
        let mut bound = self.bind(name, Some(tensor), Step::Skewed(run))?;
        bound.strides.rotate_right(4 - tensor.shape.len());
        if ty.is_written {
            require_writable::<E>(name, tensor.buffer)?;
            bound.binding = self.gpu.written(bound.binding);
        }
        Ok(bound)
    }

    /// A cache, in pieces. Inside a shuffled slab, kernels follow the layout and not the shape.
    pub fn bind_cache(
        &self,
        name: &str,
        cache: Option<&Tensor<&'a E::Buffer>>,
        format: Format,
    ) -> Result<Bound<'a, E::Buffer>> {
        let mut cache = cache.cloned();
        if let Some(cache) = &mut cache {
            if format.shuffled.is_some() {
                cache.shape[3] *= std::mem::replace(&mut cache.shape[1], 1);
            }
            if format.has_scales() && !self.arch.has_wide_addresses {
                require_addressable(name, span(cache), 2)?;
            }
        }
        self.bind(name, cache.as_ref(), Step::Run(format.piece_bytes() / format.dtype.bytes()))
    }

    /// A tensor that is read an element at a time.
    pub fn bind_view(
        &self,
        name: &str,
        tensor: &Tensor<&'a E::Buffer>,
    ) -> Result<([Binding<'a, E::Buffer>; 1], ViewLayout)> {
        let Bound { binding, strides, .. } = self.bind(name, Some(tensor), Step::Element)?;
        let last = |len: &usize| len.saturating_sub(1).min(i32::MAX as usize) as u32;
        let [a, b, c, d] = [0, 1, 2, 3]
            .map(|axis| Axis { stride: strides[axis], last: tensor.shape.get(axis).map_or(0, last) });
        Ok(([binding], ViewLayout { a, b, c, d }))
    }

    /// Index tensors are addressed in 32-bit words on every target.
    pub fn bind_indices(
        &self,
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
fn require_addressable(name: &str, span: usize, run: usize) -> Result<()> {
    let limit = run << 32;
    if span > limit {
        return Err(Error::Unsupported(Lack::Capacity(format!(
            "{name} spans {span} elements: the portable target reaches {limit}"
        ))));
    }
    Ok(())
}
