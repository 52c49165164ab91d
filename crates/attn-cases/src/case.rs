//! One call of the library, with all its memory, and the ways to carry it out.

use attn_launch::{Executor, Gpu};
use attn_ref::number::encode;
use attn_spec::{
    Append, Batch, Config, DType, Index, Merge, MlaWrite, Operands, PageCopy, Result, Tensor, TopK, Write,
};
use std::borrow::Borrow;

/// What outputs hold before a call: in every float type, far from any right answer.
pub const UNWRITTEN: u8 = 0x7b;

/// Host buffers, which tensors name by number.
#[derive(Clone, Debug, Default)]
pub struct Buffers(pub Vec<Vec<u8>>);

impl Buffers {
    /// The size of a buffer for so many bytes: kernels read narrow elements a whole word at a time.
    pub(crate) fn padded(bytes: usize) -> usize {
        bytes.max(1).next_multiple_of(4)
    }

    /// A contiguous tensor over `bytes`.
    pub fn add(&mut self, dtype: DType, shape: &[usize], mut bytes: Vec<u8>) -> Tensor<usize> {
        bytes.resize(Self::padded(bytes.len()), UNWRITTEN);
        self.0.push(bytes);
        Tensor::new(self.0.len() - 1, dtype, shape)
    }

    /// A contiguous tensor for a call to write.
    pub fn output(&mut self, dtype: DType, shape: &[usize]) -> Tensor<usize> {
        self.add(dtype, shape, vec![UNWRITTEN; shape.iter().product::<usize>() * dtype.bytes()])
    }

    /// A contiguous tensor whose element number `i` is the nearest to `value(i)`.
    pub fn tabulate(
        &mut self,
        dtype: DType,
        shape: &[usize],
        mut value: impl FnMut(usize) -> f64,
    ) -> Tensor<usize> {
        let tensor = self.output(dtype, shape);
        for (i, element) in self.0[tensor.buffer].chunks_mut(dtype.bytes()).take(tensor.len()).enumerate() {
            encode(dtype, value(i), element);
        }
        tensor
    }

    /// A list of i32 indices.
    pub fn indices(&mut self, values: &[usize]) -> Tensor<usize> {
        self.tabulate(DType::I32, &[values.len()], |i| values[i] as f64)
    }
}

/// A tensor whose heads come before its tokens, as the library sees it.
pub(crate) fn by_token(tensor: &Tensor<usize>) -> Tensor<usize> {
    let mut swapped = tensor.clone();
    swapped.shape.swap(1, 2);
    swapped.strides.swap(1, 2);
    swapped
}

/// A call of the library.
#[derive(Clone, Debug)]
#[expect(clippy::large_enum_variant, reason = "a case is far larger than either")]
#[expect(missing_docs, reason = "the fields are the call's arguments")]
pub enum Operation {
    /// [`Gpu::attend`].
    Attend { config: Config, batch: Batch<usize>, operands: Operands<usize> },
    /// [`Gpu::write`].
    Write(Write<usize>),
    /// [`Gpu::write_mla_cache`].
    WriteMla(MlaWrite<usize>),
    /// [`Gpu::append`].
    Append(Append<usize>),
    /// [`Gpu::copy_pages`].
    CopyPages(PageCopy<usize>),
    /// [`Gpu::merge`].
    Merge(Merge<usize>),
    /// [`Gpu::index`].
    Index(Index<usize>),
    /// [`Gpu::top_k`].
    TopK(TopK<usize>),
}

/// A call and its memory.
#[derive(Clone, Debug)]
pub struct Case {
    /// The memory.
    pub buffers: Buffers,
    /// The call.
    pub operation: Operation,
}

impl Operation {
    /// The tensors that the call writes: the output and the log-sum-exp if any, or the caches, their scales and any queries.
    pub fn outputs(&self) -> Vec<&Tensor<usize>> {
        match self {
            Self::Attend { operands, .. } => [&operands.out].into_iter().chain(&operands.lse).collect(),
            Self::Write(write) => write.outputs().into_iter().map(|output| output.1).collect(),
            Self::WriteMla(write) => vec![&write.cache],
            Self::Append(write) => [&write.k_cache, &write.v_cache]
                .into_iter()
                .chain(&write.k_token_scales)
                .chain(&write.v_token_scales)
                .collect(),
            Self::CopyPages(copy) => vec![&copy.target],
            Self::Merge(merge) => [&merge.out].into_iter().chain(&merge.lse).collect(),
            Self::Index(index) => index.outputs().into_iter().map(|output| output.1).collect(),
            Self::TopK(top_k) => [&top_k.lists].into_iter().chain(&top_k.list_lens).collect(),
        }
    }

    /// Checks types, shapes and limits, for which no buffer has to exist yet.
    pub(crate) fn check_shapes(&self) -> Result<()> {
        let unlimited = |_: &usize| usize::MAX;
        match self {
            Self::Attend { config, batch, operands } => {
                config.check()?;
                batch.check(config, unlimited)?;
                operands.check(config, batch, unlimited)
            }
            Self::Write(write) => write.check(unlimited),
            Self::WriteMla(write) => Write::from(write.clone()).check(unlimited),
            Self::Append(write) => Write::from(write.clone()).check(unlimited),
            Self::CopyPages(copy) => copy.check(unlimited),
            Self::Merge(merge) => merge.check(unlimited),
            Self::Index(index) => index.check(unlimited),
            Self::TopK(top_k) => top_k.check(unlimited),
        }
    }

    /// Queues the call on buffers that are already on the GPU.
    pub fn launch<E: Executor>(&self, gpu: &Gpu<E>, buffers: &[impl Borrow<E::Buffer>]) -> Result<()> {
        let device = |id: &usize| buffers[*id].borrow();
        match self {
            Self::Attend { config, batch, operands } => {
                gpu.attend(config, &batch.map(device), &operands.map(device))
            }
            Self::Write(write) => gpu.write(&write.map(device)),
            Self::WriteMla(write) => gpu.write_mla_cache(&write.map(device)),
            Self::Append(write) => gpu.append(&write.map(device)),
            Self::CopyPages(copy) => gpu.copy_pages(&copy.map(device)),
            Self::Merge(merge) => gpu.merge(&merge.map(device)),
            Self::Index(index) => {
                let index = index.map(device);
                gpu.index(&index, &mut gpu.allocate(gpu.index_workspace_bytes(&index)?)?)
            }
            Self::TopK(top_k) => gpu.top_k(&top_k.map(device)),
        }
    }
}

impl Case {
    /// The buffer numbered `id`.
    pub fn bytes(&self, id: &usize) -> &[u8] {
        &self.buffers.0[*id]
    }

    /// Checks everything, indices included.
    pub fn check(&self) -> Result<()> {
        let host = |id| self.bytes(id);
        match &self.operation {
            Operation::Attend { config, batch, operands } => {
                batch.map(host).check_on_host(config, &operands.map(host))
            }
            Operation::Write(write) => write.map(host).check_on_host(),
            Operation::WriteMla(write) => write.map(host).check_on_host(),
            Operation::Append(write) => write.map(host).check_on_host(),
            Operation::CopyPages(copy) => copy.map(host).check_on_host(),
            Operation::Merge(merge) => merge.map(host).check(|buffer| buffer.len()),
            Operation::Index(index) => index.map(host).check_on_host(),
            Operation::TopK(top_k) => top_k.map(host).check_on_host(),
        }
    }

    /// Copies every buffer to the GPU.
    pub fn upload<E: Executor>(&self, gpu: &Gpu<E>) -> Result<Vec<E::Buffer>> {
        self.buffers.0.iter().map(|bytes| gpu.upload(bytes)).collect()
    }

    /// The buffers of the [outputs](Operation::outputs), according to the GPU. Indices are not checked.
    pub fn run<E: Executor>(&self, gpu: &Gpu<E>) -> Result<Vec<Vec<u8>>> {
        let buffers = self.upload(gpu)?;
        self.operation.launch(gpu, &buffers)?;
        self.operation.outputs().iter().map(|output| gpu.download(&buffers[output.buffer])).collect()
    }
}
