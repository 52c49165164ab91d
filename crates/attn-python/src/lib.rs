//! The native module of the Python package. Every call comes by one function, with its arguments by name, so that
//! `torch.compile` needs to know only one operator.

mod arguments;
mod calls;
mod cpu;
mod errors;
mod gpu;
mod memory;

use pyo3::prelude::*;

#[pymodule]
mod _native {
    use crate::arguments::Arguments;
    use crate::calls::{self, Call};
    use crate::errors::Failure;
    use crate::memory::{Device, Imports};
    use crate::{cpu, gpu};
    use attn_launch::{Cache, Config, PageOrder};
    use pyo3::prelude::*;
    use pyo3::types::PyDict;

    #[pymodule_export]
    use crate::errors::{Error, FaultError, InvalidError, UnsupportedError};

    /// Makes the call `name` on the device of the tensors. `queue` is a GPU's stream or a CPU's number of threads.
    /// `allocate` gives a tensor of so many bytes there. The result is the workspace, if the call has made one.
    #[pyfunction]
    fn call<'py>(
        name: &str,
        inputs: &Bound<'py, PyDict>,
        outputs: &Bound<'py, PyDict>,
        options: &Bound<'py, PyDict>,
        queue: usize,
        is_capturing: bool,
        allocate: &Bound<'py, PyAny>,
    ) -> Result<Option<Bound<'py, PyAny>>, Failure> {
        let (py, mut imports) = (inputs.py(), Imports::default());
        let mut arguments = Arguments::new(options)?;
        arguments.add_tensors(inputs, false, &mut imports)?;
        arguments.add_tensors(outputs, true, &mut imports)?;
        let call = Call::read(name, arguments)?;
        let Device::Gpu(gpu) = imports.device()? else {
            return Ok(py.detach(|| cpu::run(&call, queue)).map(|()| None)?);
        };
        let gpu = py.detach(|| gpu::open(gpu, None))?;
        let workspace = gpu.workspace_bytes(&call)?.map(|bytes| allocate.call1((bytes,))).transpose()?;
        let memory = workspace.as_ref().map(|tensor| imports.add("workspace", tensor, true)).transpose()?;
        // SAFETY: the package gives the device's current stream, and its tensors, in whose order PyTorch frees them.
        py.detach(|| unsafe { gpu.run(&call, memory.map(|tensor| tensor.buffer), queue, is_capturing) })?;
        Ok(workspace)
    }

    /// (name, type, shape, strides) of each tensor of a cache.
    type Outline = Vec<(&'static str, String, Vec<usize>, Vec<usize>)>;

    #[pyfunction]
    fn outline_cache(options: &Bound<PyDict>, pages: i64, is_head_major: bool) -> Result<Outline, Failure> {
        let order = if is_head_major { PageOrder::HeadMajor } else { PageOrder::TokenMajor };
        let pages =
            usize::try_from(pages).map_err(|_| attn_launch::Error::invalid("pages", pages, "a count"))?;
        let config: Config = calls::config(&mut Arguments::new(options)?)?;
        let Cache { k, v, k_rope, k_token_scales, v_token_scales, .. } =
            Cache::allocate(&config, pages, order, |_| Ok(()))?;
        let all = calls::CACHE.into_iter().zip([Some(k), v, k_rope, k_token_scales, v_token_scales]);
        let given = all.filter_map(|(name, tensor)| Some((name, tensor?)));
        Ok(given
            .map(|(name, tensor)| (name, tensor.dtype.to_string(), tensor.shape, tensor.strides))
            .collect())
    }

    /// Opens the GPU of `tensor` with a tuning table, and gives any warnings.
    #[pyfunction]
    fn load_tuning(tensor: &Bound<PyAny>, table: &[u8]) -> Result<Vec<String>, Failure> {
        let Device::Gpu(gpu) = Imports::device_of(tensor)? else {
            return Err(attn_launch::Error::invalid("device", "the CPU", "a GPU").into());
        };
        Ok(tensor.py().detach(|| gpu::open(gpu, Some(table)))?.warnings.clone())
    }

    /// Waits for `stream` on the GPU of `tensor`, and raises any fault that its kernels have met.
    #[pyfunction]
    fn check_faults(tensor: &Bound<PyAny>, stream: usize) -> Result<(), Failure> {
        let Device::Gpu(gpu) = Imports::device_of(tensor)? else { return Ok(()) };
        // SAFETY: the package gives the device's current stream.
        Ok(tensor.py().detach(|| unsafe { gpu::open(gpu, None)?.check_faults(stream) })?)
    }
}
