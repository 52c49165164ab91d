//! Without fusion, a tensor has its memory, and a launch is made at once.

use super::failure::Failure;
use attn_launch::Result;
use burn::tensor::{DType, Shape};
use burn_cubecl::tensor::CubeTensor;

pub type Primitive = CubeTensor;

pub fn resolve(tensor: Primitive) -> CubeTensor {
    tensor
}

pub fn submit(
    inputs: Vec<Primitive>,
    _outputs: Vec<(Shape, DType)>,
    _later: Option<Failure>,
    launch: impl Fn(Vec<CubeTensor>) -> Result<Vec<CubeTensor>>,
) -> Result<Vec<Primitive>> {
    launch(inputs)
}
