//! Makes `backward` fail at attention, where it would otherwise leave the gradients of the layers below short.

use candle_core::{CpuStorage, CustomOp3, Layout, Result, Shape, Storage, Tensor};

/// An op with no gradient, whose result is a copy of this.
struct Attended(Tensor);

impl CustomOp3 for Attended {
    fn name(&self) -> &'static str {
        "flash-attn"
    }

    fn cpu_fwd(
        &self,
        _: &CpuStorage,
        _: &Layout,
        _: &CpuStorage,
        _: &Layout,
        _: &CpuStorage,
        _: &Layout,
    ) -> Result<(CpuStorage, Shape)> {
        let Storage::Cpu(out) = &*self.0.storage_and_layout().0 else {
            unreachable!("it is beside the inputs")
        };
        Ok((out.clone(), self.0.shape().clone()))
    }

    #[cfg(feature = "cuda")]
    fn cuda_fwd(
        &self,
        _: &candle_core::CudaStorage,
        _: &Layout,
        _: &candle_core::CudaStorage,
        _: &Layout,
        _: &candle_core::CudaStorage,
        _: &Layout,
    ) -> Result<(candle_core::CudaStorage, Shape)> {
        use candle_core::backend::BackendStorage;
        let Storage::Cuda(out) = &*self.0.storage_and_layout().0 else {
            unreachable!("it is beside the inputs")
        };
        Ok((out.try_clone(self.0.layout())?, self.0.shape().clone()))
    }
}

/// `out` must fill its storage. It is copied only if candle is tracking an input.
pub fn refusing_gradients(out: Tensor, [q, k, v]: [&Tensor; 3]) -> Result<Tensor> {
    if q.track_op() || k.track_op() || v.track_op() { q.apply_op3(k, v, Attended(out)) } else { Ok(out) }
}
