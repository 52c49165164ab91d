//! The memory of a call, and the way into its tensors.

use attn_spec::{DType, Error, Result, Tensor};

/// The bytes of a tensor's buffer. They need no alignment.
#[derive(Debug)]
#[non_exhaustive]
pub enum Slice<'a> {
    /// For an input.
    Shared(&'a [u8]),
    /// For an output, or an input.
    Mut(&'a mut [u8]),
    /// A buffer that cannot be borrowed twice: for the values, RoPE keys or keys' scales of a write's cache that of its keys, for its
    /// `v_token_scales` that of `k_token_scales`, and for a `PageCopy`'s `source` that of `target`.
    Same,
}

impl<'a> Slice<'a> {
    pub(crate) fn bytes(&self) -> &[u8] {
        match self {
            Self::Shared(bytes) => bytes,
            Self::Mut(bytes) => bytes,
            Self::Same => &[],
        }
    }

    /// The bytes, with `other`'s for [`Self::Same`].
    pub(crate) fn bytes_or<'b>(&'b self, other: &'b Self) -> &'b [u8] {
        if matches!(self, Self::Same) { other.bytes() } else { self.bytes() }
    }

    /// Takes the bytes of an output.
    pub(crate) fn take_mut(&mut self, name: &str) -> Result<&'a mut [u8]> {
        match std::mem::replace(self, Self::Same) {
            Self::Mut(bytes) => Ok(bytes),
            _ => Err(Error::invalid(name, "a buffer that cannot be written", "Slice::Mut")),
        }
    }
}

pub type Host<'a> = Tensor<&'a [u8]>;

/// Refuses a tensor whose rows are not contiguous.
pub fn require_rows<B>(name: &str, tensor: &Tensor<B>) -> Result<()> {
    let wrong = || Error::invalid(name, format_args!("strides {:?}", tensor.strides), "a last stride of 1");
    ([&tensor.strides, &tensor.shape].iter().any(|axes| axes.last() == Some(&1)) || tensor.is_empty())
        .then_some(())
        .ok_or_else(wrong)
}

/// Where the element at `at` starts. Axes that are left out count as 0, and those of length 1 are broadcast.
#[inline(always)]
pub fn byte_at<B>(tensor: &Tensor<B>, at: &[usize]) -> usize {
    let axes = at.iter().zip(&tensor.shape).zip(&tensor.strides);
    let steps: usize = axes.map(|((at, len), stride)| if *len == 1 { 0 } else { at * stride }).sum();
    (tensor.offset + steps) * tensor.dtype.bytes()
}

/// [`byte_at`] for a tensor whose tokens are one axis or two, and which has `axes` after them.
pub fn token_byte_at<B>(tensor: &Tensor<B>, axes: usize, token: usize, at: [usize; 2]) -> usize {
    match tensor.shape[..tensor.shape.len() - axes] {
        [_, len] => byte_at(tensor, &[token / len, token % len, at[0], at[1]]),
        _ => byte_at(tensor, &[token, at[0], at[1]]),
    }
}

/// The bytes from each element of a tensor's last axis on, in the row at the byte `start`.
#[inline(always)]
pub fn along<'a>(tensor: &Host<'a>, start: usize) -> impl Fn(usize) -> &'a [u8] {
    let last = tensor.shape.len() - 1;
    let step = if tensor.shape[last] > 1 { tensor.strides[last] * tensor.dtype.bytes() } else { 0 };
    move |at| &tensor.buffer[start + at * step..]
}

#[inline(always)]
pub fn integer_at(tensor: &Host, at: &[usize]) -> i64 {
    let bytes = &tensor.buffer[byte_at(tensor, at)..];
    if tensor.dtype == DType::I64 {
        i64::from_le_bytes(first(bytes))
    } else {
        i32::from_le_bytes(first(bytes)).into()
    }
}

#[inline(always)]
pub fn first<const N: usize>(bytes: &[u8]) -> [u8; N] {
    *bytes.first_chunk().expect("the view was checked against its buffer")
}
