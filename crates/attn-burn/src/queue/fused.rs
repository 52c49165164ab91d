//! With fusion, only Burn's server thread knows where a tensor lies, and asking it takes longer than a launch. So a launch
//! becomes an op, which that thread makes.

use super::failure::Failure;
use attn_launch::{Error, Result};
use burn::backend::fusion::custom::{
    CustomOpIr, HandleContainer, Operation, OperationIr, StreamId, TensorIr,
};
use burn::backend::fusion::{ExecutionError, FusionTensor};
use burn::tensor::{DType, Shape};
use burn_cubecl::fusion::{CubeFusionHandle, FusionCubeRuntime};
use burn_cubecl::{CubeBackend, tensor::CubeTensor};
use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// A tensor of any kind: the three differ only in their element type.
pub type Primitive = FusionTensor<FusionCubeRuntime>;

/// Waits until that thread has queued whatever computes the tensor.
pub fn resolve(tensor: Primitive) -> CubeTensor {
    tensor.client.clone().resolve_tensor_float::<CubeBackend>(tensor)
}

struct Op<F> {
    tensors: CustomOpIr,
    launch: F,
    has_run: AtomicBool,
    failure: Failure,
}

/// Burn skips an op whose input failed.
impl<F> Drop for Op<F> {
    fn drop(&mut self) {
        if !*self.has_run.get_mut() {
            self.failure
                .note(Error::Device("a launch was skipped, as Burn could not compute its inputs".into()));
        }
    }
}

impl<F> fmt::Debug for Op<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.tensors.fmt(f)
    }
}

impl<F: Fn(Vec<CubeTensor>) -> Result<Vec<CubeTensor>> + Send + Sync> Operation<FusionCubeRuntime> for Op<F> {
    fn execute(&self, handles: &mut HandleContainer<CubeFusionHandle>) -> Result<(), ExecutionError> {
        let inputs = self.tensors.inputs.iter().map(|input| handles.get_float_tensor::<CubeBackend>(input));
        let outputs = (self.launch)(inputs.collect()).inspect_err(|error| self.failure.note(error.clone()));
        self.has_run.store(true, Relaxed);
        let outputs = outputs.map_err(|error| ExecutionError::generic(format!("attn: {error}")))?;
        for (output, tensor) in self.tensors.outputs.iter().zip(outputs) {
            handles.register_float_tensor::<CubeBackend>(&output.id, tensor);
        }
        Ok(())
    }
}

/// Has `launch` make `outputs` from `inputs`, of which there must be some. If it fails, Burn fails whatever reads the outputs,
/// and the error goes to `later`. Without that, this waits for the launch and gives the error.
pub fn submit(
    inputs: Vec<Primitive>,
    outputs: Vec<(Shape, DType)>,
    later: Option<Failure>,
    launch: impl Fn(Vec<CubeTensor>) -> Result<Vec<CubeTensor>> + Send + Sync + 'static,
) -> Result<Vec<Primitive>> {
    let (client, failure) = (inputs[0].client.clone(), later.clone().unwrap_or_default());
    let inputs = Vec::from_iter(inputs.into_iter().map(Primitive::into_ir));
    let unwritten = |(shape, dtype)| TensorIr::uninit(client.create_empty_handle(), shape, dtype);
    let tensors = CustomOpIr::new("attn", &inputs, &Vec::from_iter(outputs.into_iter().map(unwritten)));
    let op = Op { tensors: tensors.clone(), launch, has_run: false.into(), failure: failure.clone() };
    let outputs = client.register(StreamId::current(), OperationIr::Custom(tensors), op);
    if later.is_none() {
        client.try_sync(|| ()).map_err(|error| Error::Device(format!("{error:?}")))?;
        return failure.take().map_or(Ok(outputs), Err);
    }
    Ok(outputs)
}
