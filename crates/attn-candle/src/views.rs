//! candle's tensors as arguments.

use attn_spec::{DType, Mistake, Result, Tensor};
use candle_core::DType as Candle;

fn typed(tensor: &candle_core::Tensor, dtype: DType) -> Tensor<candle_core::Tensor> {
    let (shape, strides) =
        if tensor.rank() == 0 { (&[1][..], &[1][..]) } else { (tensor.dims(), tensor.stride()) };
    Tensor::new(tensor.clone(), dtype, shape)
        .with_strides(strides)
        .with_offset(tensor.layout().start_offset())
}

/// A candle tensor as an argument of a call. It shares the tensor's memory, so an output is written in place.
///
/// u32 counts as i32, and a tensor of rank 0 as a list of one. Bytes can mean several things, so u8 goes through
/// [`view_as`], [`mask_hiding`] or [`mask_showing`].
pub fn view(tensor: &candle_core::Tensor) -> Result<Tensor<candle_core::Tensor>> {
    let refused = |accepted| Err(Mistake::Type.error("tensor", tensor.dtype().as_str(), accepted));
    let dtype = match tensor.dtype() {
        Candle::BF16 => DType::BF16,
        Candle::F16 => DType::F16,
        Candle::F32 => DType::F32,
        Candle::F8E4M3 => DType::E4M3,
        Candle::I32 | Candle::U32 => DType::I32,
        Candle::I64 => DType::I64,
        Candle::U8 => return refused("a word on what it holds: `mask_hiding`, `mask_showing` or `view_as`"),
        _ => return refused("bf16, f16, f32, f8e4m3, i32, u32, i64 or u8"),
    };
    Ok(typed(tensor, dtype))
}

/// A [`view`] of a u8 tensor whose bytes are e4m3, e5m2 or NVFP4. Any other tensor must have `dtype` already.
pub fn view_as(tensor: &candle_core::Tensor, dtype: DType) -> Result<Tensor<candle_core::Tensor>> {
    let remedy = "another, or a call of `mask_hiding` or `mask_showing`";
    Mistake::Type.unless(dtype != DType::Bool, "dtype", dtype, remedy)?;
    let fits = match tensor.dtype() {
        Candle::U8 => dtype.bytes() == 1,
        _ => view(tensor)?.dtype == dtype,
    };
    let accepted = format_args!("{dtype}{}", if dtype.bytes() == 1 { " or u8" } else { "" });
    Mistake::Type.unless(fits, "tensor", tensor.dtype().as_str(), accepted)?;
    Ok(typed(tensor, dtype))
}

/// A u8 mask that is 0 where it hides a key. It is read in place.
pub fn mask_showing(mask: &candle_core::Tensor) -> Result<Tensor<candle_core::Tensor>> {
    Mistake::Type.unless(mask.dtype() == Candle::U8, "mask", mask.dtype().as_str(), "u8")?;
    Ok(typed(mask, DType::Bool))
}

/// A u8 mask as candle's models make them: 0 where it shows a key. This makes an inverted copy, so keep it for all layers.
pub fn mask_hiding(mask: &candle_core::Tensor) -> Result<Tensor<candle_core::Tensor>> {
    mask_showing(mask)?;
    let mut broadcast = (0..mask.rank()).filter(|axis| mask.stride()[*axis] == 0 && mask.dims()[*axis] > 1);
    let distinct = broadcast.try_fold(mask.clone(), |mask, axis| mask.narrow(axis, 0, 1))?;
    mask_showing(&distinct.eq(0u8)?.broadcast_as(mask.shape())?)
}
