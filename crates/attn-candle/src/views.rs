//! candle's tensors as arguments.

use attn_spec::{DType, Mistake, Result, Tensor};
use candle_core::DType as Candle;

/// A candle tensor as an argument of a call. It shares the tensor's memory, so an output is written in place.
///
/// u32 counts as i32, and u8 as bool: for the bytes of a cache there is [`view_as`]. A tensor of rank 0 counts as a
/// list of one.
pub fn view(tensor: &candle_core::Tensor) -> Result<Tensor<candle_core::Tensor>> {
    let dtype = match tensor.dtype() {
        Candle::BF16 => DType::BF16,
        Candle::F16 => DType::F16,
        Candle::F32 => DType::F32,
        Candle::F8E4M3 => DType::E4M3,
        Candle::I32 | Candle::U32 => DType::I32,
        Candle::I64 => DType::I64,
        Candle::U8 => DType::Bool,
        other => {
            return Err(Mistake::Type.error(
                "tensor",
                other.as_str(),
                "bf16, f16, f32, f8e4m3, i32, u32, i64 or u8",
            ));
        }
    };
    let (shape, strides) =
        if tensor.rank() == 0 { (&[1][..], &[1][..]) } else { (tensor.dims(), tensor.stride()) };
    let whole = Tensor::new(tensor.clone(), dtype, shape);
    Ok(whole.with_strides(strides).with_offset(tensor.layout().start_offset()))
}

/// A [`view`] of a u8 tensor whose bytes are e4m3, e5m2 or NVFP4. Any other tensor must have `dtype` already.
pub fn view_as(tensor: &candle_core::Tensor, dtype: DType) -> Result<Tensor<candle_core::Tensor>> {
    let mut view = view(tensor)?;
    if view.dtype != dtype && (tensor.dtype() != Candle::U8 || dtype.bytes() != 1) {
        let accepted = format!("{dtype}{}", if dtype.bytes() == 1 { " or u8" } else { "" });
        return Err(Mistake::Type.error("tensor", tensor.dtype().as_str(), accepted));
    }
    view.dtype = dtype;
    Ok(view)
}
