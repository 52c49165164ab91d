//! The merge of separate calls' results, and writing rows out.

use crate::fold::{Mass, nats};
use crate::number::{decode, decode_one, encode};
use crate::slice::{require_rows, token_byte_at};
use crate::{Cpu, Slice};
use attn_spec::{DType, LseBase, Merge, Result, Tensor};

/// Writes means as an output's elements, by way of `numbers`. Adding zero drops a zero's sign, which hidden keys could change.
#[inline(always)]
pub fn encode_means(dtype: DType, means: &[f64], numbers: &mut [f32], bytes: &mut [u8]) {
    numbers.iter_mut().zip(means).for_each(|(number, mean)| *number = *mean as f32 + 0.0);
    encode(dtype, numbers, bytes);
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
        let take = |name, tensor: &mut Tensor<Slice<'a>>| -> Result<_> {
            let bytes = tensor.buffer.take_mut(name)?;
            Ok(tensor.map(|_| bytes))
        };
        require_rows("out", out)?;
        Ok(Self { out: take("out", out)?, lse: lse.map(|lse| take("lse", lse)).transpose()?, base })
    }

    /// `out` is already encoded, so that threads hold a lock only to copy it.
    pub fn write(&mut self, token: usize, head: usize, out: &[u8], mass: Mass) {
        let start = token_byte_at(&self.out, 2, token, [head, 0]);
        self.out.buffer[start..][..out.len()].copy_from_slice(out);
        if let Some(tensor) = &mut self.lse {
            let start = token_byte_at(tensor, 1, token, [head, 0]);
            encode(DType::F32, &[mass.lse(self.base)], &mut tensor.buffer[start..]);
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

        let (mut sums, mut values, mut bytes) =
            (vec![0.0; size], vec![0.0; size], vec![0; size * out.dtype.bytes()]);
        for (token, head) in (0..out.len() / size).map(|row| (row / heads, row % heads)) {
            let mut mass = Mass::NONE;
            sums.fill(0.0);
            for part in &parts {
                decode(
                    part.out.dtype,
                    &part.out.buffer[token_byte_at(&part.out, 2, token, [head, 0])..],
                    &mut values,
                );
                let score =
                    decode_one(DType::F32, &part.lse.buffer[token_byte_at(&part.lse, 1, token, [head, 0])..]);
                // Other libraries mark an empty part with plus infinity.
                if !score.is_infinite() {
                    mass.fold(&mut sums, Mass::of(f64::from(score) * nats(lse_base)), values.iter().copied());
                }
            }
            encode_means(out.dtype, &sums, &mut values, &mut bytes);
            outputs.write(token, head, &bytes, mass);
        }
        Ok(())
    }
}
