//! Case files: safetensors that hold one operation's inputs and, optionally, its expected outputs.

mod calls;
mod operations;
mod reader;

use crate::{Buffers, Case, Comparison, Operation, UNWRITTEN, memory};
use attn_spec::{DType, Error, Result};
use reader::{Parsed, Reader, TYPES, usual_out_type};
use safetensors::{Dtype, tensor::TensorView};
use std::io::Read;

/// An output as a file stores it: contiguous, from the start of the operation's output buffer.
#[derive(Clone, Debug)]
pub struct Output {
    /// Its name in a file.
    pub name: &'static str,
    /// Its type.
    pub dtype: DType,
    /// Its shape in a file.
    pub shape: Vec<usize>,
    /// Its bytes, if the file has them.
    pub expected: Option<Vec<u8>>,
}

/// A parsed and fully checked case file.
#[derive(Clone, Debug)]
pub struct CaseFile {
    /// The call.
    pub case: Case,
    /// Its outputs, in the order of [`Operation::outputs`].
    pub outputs: Vec<Output>,
}

fn read_operation(file: &mut Reader) -> Result<Parsed> {
    let accepted = "dense_prefill, paged_prefill, rel_decode, token_decode, mla_cache_write, attention, append, write, copy_pages, merge, index or top_k";
    match file.scalar::<String>("op", accepted)?.as_str() {
        "dense_prefill" => operations::dense_prefill(file),
        "paged_prefill" => operations::paged_prefill(file),
        "rel_decode" => operations::rel_decode(file),
        "token_decode" => operations::token_decode(file),
        "mla_cache_write" => operations::mla_cache_write(file),
        "attention" => calls::attention(file),
        "append" => calls::append(file),
        "write" => calls::write(file),
        "copy_pages" => calls::copy_pages(file),
        "merge" => calls::merge(file),
        "index" => calls::index(file),
        "top_k" => calls::top_k(file),
        other => Err(Error::invalid("metadata op", format!("{other:?}"), accepted)),
    }
}

impl CaseFile {
    /// Parses a file and checks all of it, indices included.
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let mut reader = Reader::new(bytes)?;
        Self::read(&mut reader).map_err(|error| reader.rename(error))
    }

    /// Outputs can be far larger than the file, so they are allocated late, and touched last.
    fn read(file: &mut Reader) -> Result<Self> {
        let (operation, tensors) = read_operation(file)?;
        operation.check_shapes()?;
        let mut outputs = Vec::new();
        for (name, tensor) in &tensors {
            let expected = file.expected(name, tensor)?;
            outputs.push(Output { name, dtype: tensor.dtype, shape: tensor.shape.clone(), expected });
        }
        file.require_expected(&Vec::from_iter(outputs.iter().map(|output| output.name)))?;
        file.require_all_read()?;

        let mut case = Case { buffers: std::mem::take(&mut file.buffers), operation };
        let fresh = Vec::from_iter(tensors.iter().filter(|named| case.bytes(&named.1.buffer).is_empty()));
        for (_, tensor) in &fresh {
            case.buffers.0[tensor.buffer] =
                memory::zeros(Buffers::padded(tensor.len() * tensor.dtype.bytes()))?;
        }
        case.check()?;
        // A run makes its results in a second copy.
        memory::require(fresh.iter().map(|named| case.bytes(&named.1.buffer).len()).sum())?;
        fresh.iter().for_each(|(_, tensor)| case.buffers.0[tensor.buffer].fill(UNWRITTEN));
        Ok(Self { case, outputs })
    }

    /// Whether a file's header names an operation, however bad the rest is. A file of outputs has none.
    pub fn is_case(mut file: impl Read) -> bool {
        let mut len = [0; 8];
        file.read_exact(&mut len).is_ok()
            && serde_json::from_reader(file.take(u64::from_le_bytes(len)))
                .is_ok_and(|header: serde_json::Value| header["__metadata__"]["op"].is_string())
    }

    /// Compares the buffers that a run gave with each output that the file holds.
    pub fn compare(&self, results: &[Vec<u8>]) -> Vec<(&'static str, Comparison)> {
        let compare = |(nth, (output, got)): (usize, (&Output, &Vec<u8>))| {
            let (operation, expected) = (&self.case.operation, output.expected.as_ref()?);
            let comparison = match operation {
                // A wider output does not undo the rounding of the weights.
                Operation::Attend { config, .. } if output.name != "lse" => {
                    let in_bf16 = config.stored_value_type() == DType::BF16;
                    Comparison::rounded_to(
                        if in_bf16 { DType::BF16 } else { usual_out_type(config.query_type) },
                        output.dtype,
                        got,
                        expected,
                    )
                }
                _ => Comparison::new(operation, nth, got, expected),
            };
            Some((output.name, comparison))
        };
        self.outputs.iter().zip(results).enumerate().filter_map(compare).collect()
    }

    /// A safetensors file of the buffers that a run gave.
    pub fn serialize(&self, results: &[Vec<u8>]) -> Result<Vec<u8>> {
        let unwritable = |cause| Error::invalid("results", cause, "the outputs of this case");
        let mut views = Vec::new();
        for (Output { name, dtype, shape, .. }, bytes) in self.outputs.iter().zip(results) {
            let stored = TYPES.iter().find(|pair| pair.1 == *dtype).map_or(Dtype::U8, |pair| pair.0);
            let len = bytes.len().min(shape.iter().product::<usize>() * dtype.bytes());
            views.push((*name, TensorView::new(stored, shape.clone(), &bytes[..len]).map_err(unwritable)?));
        }
        memory::require(results.iter().map(Vec::len).sum())?;
        safetensors::serialize(views, None).map_err(unwritable)
    }
}
