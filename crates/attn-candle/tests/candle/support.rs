//! Inputs, and plain answers. Only copies touch the device, since the emulator cannot run candle's own kernels.

use candle_core::{DType as Candle, Device, Tensor};

pub type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

/// Multiples of 1/8, which bf16 holds exactly.
pub fn numbers(shape: &[usize], device: &Device) -> Result<Tensor> {
    let values = (0..shape.iter().product()).map(|i: usize| (i * i % 23) as f32 / 8.0 - 1.5);
    Ok(Tensor::from_iter(values, device)?.reshape(shape)?)
}

pub fn on_host(tensor: &Tensor) -> candle_core::Result<Tensor> {
    tensor.to_device(&Device::Cpu)?.to_dtype(Candle::F32)
}

/// From `[tokens, heads, size]` tensors.
pub fn expected(q: &Tensor, k: &Tensor, v: &Tensor) -> Result<Tensor> {
    let by_head = |tensor: &Tensor| on_host(tensor)?.transpose(0, 1)?.contiguous();
    let weights = (by_head(q)?.broadcast_matmul(&by_head(k)?.t()?)? / (q.dim(2)? as f64).sqrt())?.exp()?;
    Ok(weights.broadcast_div(&weights.sum_keepdim(2)?)?.broadcast_matmul(&by_head(v)?)?.transpose(0, 1)?)
}

pub fn distance(got: &Tensor, expected: &Tensor) -> Result<f32> {
    let errors = (on_host(got)? - on_host(expected)?)?.abs()?.flatten_all()?.to_vec1()?;
    // In this order NaN is the largest.
    Ok(errors.into_iter().max_by(f32::total_cmp).unwrap())
}
