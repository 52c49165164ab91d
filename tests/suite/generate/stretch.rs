//! A random problem, taken to the ends of the contract's range of numbers. Its shapes and options stay.

use super::{Generator, case, indices};
use attn_cases::{Case, Operation};
use attn_launch::{Batch, Config, DType, Keys, MAX_LENGTH, Operands, Tensor};
use attn_ref::number::{byte_offset, decode, encode};

impl Generator {
    fn change(&mut self, tensor: &Tensor<usize>, change: impl Fn(f64) -> f64) {
        for at in indices(&tensor.shape) {
            let element = &mut self.buffers.0[tensor.buffer][byte_offset(tensor, &at)..];
            encode(tensor.dtype, change(decode(tensor.dtype, element)), element);
        }
    }

    /// One of `wide`, or for f16 of `narrow`.
    fn pick_for(&mut self, tensor: &Tensor<usize>, wide: &[f64], narrow: &[f64]) -> f64 {
        self.pick(if tensor.dtype == DType::F16 { narrow } else { wide })
    }

    /// Multiplies tensors of one type by a power of two, and gives that. Narrower types than 16 bits have no room.
    fn rescale(&mut self, parts: &[&Tensor<usize>], wide: &[f64], narrow: &[f64]) -> f32 {
        if parts.iter().any(|part| part.dtype.bytes() == 1) {
            return 1.0;
        }
        let factor = self.pick_for(parts[0], wide, narrow).exp2();
        parts.iter().for_each(|part| self.change(part, |x| x * factor));
        factor as f32
    }

    fn stretch_products(&mut self, config: &mut Config, operands: &Operands<usize>) {
        let queries = Vec::from_iter([&operands.q].into_iter().chain(&operands.q_rope));
        config.scale /= self.rescale(&queries, &[-12.0, 0.0, 60.0], &[-6.0, 0.0, 14.0]);
        let keys = Vec::from_iter([&operands.k].into_iter().chain(&operands.k_rope));
        config.scale /= self.rescale(&keys, &[-12.0, 0.0, 30.0], &[-6.0, 0.0, 14.0]);
        config.scale *= self.pick(&[1.0, 1.0, 30.0, 1e3, 1e7, 1e10, -40.0]);
        if let Some(v) = &operands.v {
            self.rescale(&[v], &[-60.0, 0.0, 100.0, 126.0], &[-8.0, 14.0]);
        }
        let exponents: &[f64] =
            if operands.out.dtype == DType::F16 { &[-20.0, 12.0] } else { &[-40.0, 25.0] };
        if let Some(scales) = &operands.k_token_scales {
            config.scale /= self.rescale(&[scales], exponents, &[]);
        }
        if let Some(scales) = &operands.v_token_scales {
            self.rescale(&[scales], exponents, &[]);
        }
        // With the queries' and the keys' scales, it must stay within the contract's 2^64.
        config.scale = config.scale.clamp(-1e18, 1e18);
    }

    fn stretch_scores(&mut self, config: &mut Config, operands: &Operands<usize>) {
        config.soft_cap = config.soft_cap.map(|cap| self.pick(&[cap, 1e-3, 1e4, 3e38]));
        if let Some(bias) = &operands.bias {
            let shift = self.pick_for(bias, &[-1e3, 6e4, -4e8, 2.5e38, -2.2e38], &[-1e3, 6e4, -6e4]);
            let hidden = self.pick_for(bias, &[-3.38e38, -2.35e38], &[f64::NEG_INFINITY]);
            self.change(bias, |x| if x.is_finite() { x + shift } else { hidden });
        }
        for tensor in
            [&operands.relative_bias, &operands.distance_bias, &operands.alibi_slopes, &operands.sinks]
                .into_iter()
                .flatten()
        {
            let factor = self.pick_for(tensor, &[1.0, 50.0, 1e4, 1e25], &[1.0, 50.0, 1e4]);
            self.change(tensor, |x| x * factor);
        }
    }
}

/// Moves all positions as far as they may go, unless a tensor is indexed by them. Chunks would move over unused slots.
fn move_positions(batch: &mut Batch<usize>, operands: &Operands<usize>) {
    let position = batch.causal_offset.as_ref().map(|offset| offset.host());
    let is_free = operands.mask.is_none() && operands.bias.is_none() && position != Some(None);
    if let Some(key_offset) = batch.key_offset.host().filter(|_| is_free) {
        let shift = MAX_LENGTH as i64 - key_offset.max(position.flatten().unwrap_or(0));
        batch.key_offset = (key_offset + shift).into();
        batch.causal_offset = position.flatten().map(|position| (position + shift).into());
    }
}

/// `attention` with scalings and shifts of every size, some of which must not change its result.
pub fn stretched(attention: &Case, seed: u64) -> Case {
    case(seed, |generator| {
        let Case { buffers, mut operation } = attention.clone();
        generator.buffers = buffers;
        if let Operation::Attend { config, batch, operands } = &mut operation {
            generator.stretch_products(config, operands);
            generator.stretch_scores(config, operands);
            if config.chunk.is_none() && !matches!(batch.keys, Keys::Slots) {
                move_positions(batch, operands);
            }
        }
        operation
    })
}
