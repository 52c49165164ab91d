//! Folding results over separate keys into one, and writing rows out.

use crate::number::{decode, decode_one, encode, exp2};
use crate::slice::{require_rows, token_byte_at};
use crate::{Cpu, Slice};
use attn_spec::{DType, LseBase, Merge, Result, Tensor};

/// Makes `out`, whose base-2 log-sum-exp is `lse`, the result over its own keys and another's together.
pub fn fold(out: &mut [f32], lse: &mut f32, other: impl IntoIterator<Item = f32>, other_lse: f32) {
    if other_lse == f32::NEG_INFINITY {
        return;
    }
    let peak = lse.max(other_lse);
    let (own, theirs) = (exp2(*lse - peak), exp2(other_lse - peak));
    let total = own + theirs;
    out.iter_mut().zip(other).for_each(|(out, other)| *out = *out * (own / total) + other * (theirs / total));
    *lse = peak + total.log2();
}

fn lse_per_log2(base: LseBase) -> f32 {
    if base == LseBase::Two { 1.0 } else { std::f32::consts::LN_2 }
}

/// The tensors that a call writes.
pub struct Outputs<'a> {
    out: Tensor<&'a mut [u8]>,
    lse: Option<Tensor<&'a mut [u8]>>,
    base: LseBase,
}

impl<'a> Outputs<'a> {
    /// Takes the buffers of checked tensors.
    pub fn take(
        out: &mut Tensor<Slice<'a>>,
        lse: Option<&mut Tensor<Slice<'a>>>,
        base: LseBase,
    ) -> Result<Self> {
        let take = |name, tensor: &mut Tensor<Slice<'a>>| {
            let bytes = tensor.buffer.take_mut(name)?;
            Ok(tensor.map(|_| bytes))
        };
        require_rows("out", out)?;
        Ok(Self { out: take("out", out)?, lse: lse.map(|lse| take("lse", lse)).transpose()?, base })
    }

    /// `out` is already encoded, so that threads hold a lock only to copy it. `lse` is in base 2.
    pub fn write(&mut self, token: usize, head: usize, out: &[u8], lse: f32) {
        let start = token_byte_at(&self.out, 2, token, [head, 0]);
        self.out.buffer[start..][..out.len()].copy_from_slice(out);
        if let Some(tensor) = &mut self.lse {
            let start = token_byte_at(tensor, 1, token, [head, 0]);
            encode(DType::F32, &[lse * lse_per_log2(self.base)], &mut tensor.buffer[start..]);
        }
    }
}

impl Cpu {
    /// Merges results over separate keys.
    pub fn merge(&self, mut merge: Merge<Slice>) -> Result<()> {
        merge.check(|buffer| buffer.bytes().len())?;
        merge.parts.iter().try_for_each(|part| require_rows("parts", &part.out))?;
        let mut outputs = Outputs::take(&mut merge.out, merge.lse.as_mut(), merge.lse_base)?;
        let Merge { parts, out, lse_base, .. } = merge.map(Slice::bytes);
        let (Some(&[heads, size]), false) = (out.shape.last_chunk(), out.is_empty()) else { return Ok(()) };

        let (mut sums, mut values) = (vec![0.0; size], vec![0.0; size]);
        let mut encoded = vec![0; size * out.dtype.bytes()];
        for (token, head) in (0..out.len() / size).map(|row| (row / heads, row % heads)) {
            let mut lse = f32::NEG_INFINITY;
            sums.fill(0.0);
            for part in &parts {
                decode(
                    part.out.dtype,
                    &part.out.buffer[token_byte_at(&part.out, 2, token, [head, 0])..],
                    &mut values,
                );
                let score =
                    decode_one(DType::F32, &part.lse.buffer[token_byte_at(&part.lse, 1, token, [head, 0])..]);
                fold(&mut sums, &mut lse, values.iter().copied(), score / lse_per_log2(lse_base));
            }
            encode(out.dtype, &sums, &mut encoded);
            outputs.write(token, head, &encoded, lse);
        }
        Ok(())
    }
}
