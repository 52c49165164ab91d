use crate::error::{require, require_at_most};
use crate::limits::MAX_ROWS;
use crate::{DType, LseBase, MAX_LENGTH, Result, Tensor};

/// The most parts of one [`Merge`]. Merge more in stages, through an f32 output.
pub const MAX_MERGED: usize = 16;

/// The result of attending to some of a sequence's keys.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Partial<B> {
    /// `[tokens, heads, value_size]` or `[requests, len, heads, value_size]`: bf16, f16 or f32.
    pub out: Tensor<B>,
    /// The same without the last axis, f32. Where it is infinite, the part is empty and `out` may hold anything.
    pub lse: Tensor<B>,
}

impl<B> Partial<B> {
    /// The two outputs of a call of attention.
    pub fn new(out: Tensor<B>, lse: Tensor<B>) -> Self {
        Self { out, lse }
    }
}

/// Results over separate sets of keys, combined into the result over them all.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Merge<B> {
    /// Folded in this order.
    pub parts: Vec<Partial<B>>,
    /// Written: shaped like each part's.
    pub out: Tensor<B>,
    /// Written: shaped like each part's.
    pub lse: Option<Tensor<B>>,
    /// The base of every log-sum-exp, in and out.
    pub lse_base: LseBase,
}

impl<B> Merge<B> {
    /// `lse_base` is that of the configs that made the parts.
    pub fn new(parts: impl Into<Vec<Partial<B>>>, out: Tensor<B>, lse_base: LseBase) -> Self {
        Self { parts: parts.into(), out, lse: None, lse_base }
    }

    /// Sets [`Self::lse`].
    pub fn with_lse(self, lse: Tensor<B>) -> Self {
        Self { lse: Some(lse), ..self }
    }

    /// The same merge in other buffers.
    pub fn map<'a, C>(&'a self, buffer: impl Fn(&'a B) -> C) -> Merge<C> {
        self.map_tensors(|tensor| tensor.map(&buffer))
    }

    /// The same, where views change too.
    #[doc(hidden)]
    pub fn map_tensors<'a, C>(&'a self, moved: impl Fn(&'a Tensor<B>) -> Tensor<C>) -> Merge<C> {
        let moved = &moved;
        let parts = self.parts.iter().map(|part| Partial::new(moved(&part.out), moved(&part.lse))).collect();
        Merge { parts, out: moved(&self.out), lse: self.lse.as_ref().map(moved), lse_base: self.lse_base }
    }

    /// Checks types and shapes, reading no element. `bytes` gives a buffer's size.
    #[doc(hidden)]
    pub fn check(&self, bytes: impl Fn(&B) -> usize) -> Result<()> {
        let Self { parts, out, .. } = self;
        require(
            (1..=MAX_MERGED).contains(&parts.len()),
            "parts",
            parts.len(),
            format_args!("1 to {MAX_MERGED}"),
        )?;
        out.check("out", DType::FLOATS, &[None; 4][..out.shape.len().clamp(3, 4)], &bytes)?;
        out.require_disjoint("out")?;
        let shape: Vec<_> = out.shape.iter().copied().map(Some).collect();
        let (rows, size) = (&shape[..shape.len() - 1], out.shape[shape.len() - 1]);
        require((1..=MAX_LENGTH).contains(&size), "value_size", size, format_args!("1 to {MAX_LENGTH}"))?;
        require_at_most("elements of out", out.len(), 16 * MAX_ROWS)?;
        for (i, part) in parts.iter().enumerate() {
            part.out.check(&format!("parts[{i}].out"), DType::FLOATS, &shape, &bytes)?;
            part.lse.check(&format!("parts[{i}].lse"), &[DType::F32], rows, &bytes)?;
        }
        self.lse.iter().try_for_each(|lse| {
            lse.check("lse", &[DType::F32], rows, &bytes)?;
            lse.require_disjoint("lse")
        })
    }
}
