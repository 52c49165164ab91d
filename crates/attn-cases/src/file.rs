//! Case files: safetensors that hold one operation's inputs and, optionally, its expected outputs.

use crate::{Buffers, Case, Comparison, operations};
use attn_spec::{DType, Error, Result, Tensor};
use safetensors::{Dtype, SafeTensors, tensor::TensorView};
use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::str::FromStr;

const TYPES: [(Dtype, DType); 9] = [
    (Dtype::BF16, DType::BF16),
    (Dtype::F16, DType::F16),
    (Dtype::F32, DType::F32),
    (Dtype::F8_E4M3, DType::E4M3),
    (Dtype::F8_E5M2, DType::E5M2),
    (Dtype::U8, DType::Nvfp4),
    (Dtype::I32, DType::I32),
    (Dtype::I64, DType::I64),
    (Dtype::BOOL, DType::Bool),
];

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
    /// Its outputs, in the order of [`crate::Operation::outputs`].
    pub outputs: Vec<Output>,
}

/// A file on its way to becoming a [`Case`].
pub(crate) struct Reader<'a> {
    tensors: SafeTensors<'a>,
    metadata: HashMap<String, String>,
    buffers: Buffers,
    /// (the library's name, the file's), so that errors speak of what the user wrote.
    names: Vec<(&'static str, &'static str)>,
    read: HashSet<String>,
    read_keys: RefCell<HashSet<String>>,
}

impl Reader<'_> {
    pub fn optional<T: FromStr>(&self, key: &str, accepted: &str) -> Result<Option<T>> {
        let parse = |text: &String| {
            text.parse().map_err(|_| Error::invalid(format!("metadata {key}"), format!("{text:?}"), accepted))
        };
        self.read_keys.borrow_mut().insert(key.into());
        self.metadata.get(key).map(parse).transpose()
    }

    pub fn scalar<T: FromStr>(&self, key: &str, accepted: &str) -> Result<T> {
        self.optional(key, accepted)?
            .ok_or_else(|| Error::invalid(format!("metadata {key}"), "nothing", accepted))
    }

    pub fn flag(&self, key: &str) -> Result<bool> {
        match self.scalar::<u8>(key, "0 or 1")? {
            value @ (0 | 1) => Ok(value == 1),
            value => Err(Error::invalid(format!("metadata {key}"), value, "0 or 1")),
        }
    }

    fn dtype(name: &str, view: &TensorView) -> Result<DType> {
        let known = TYPES.iter().find(|pair| pair.0 == view.dtype()).map(|pair| pair.1);
        let accepted = "BF16, F16, F32, F8_E4M3, F8_E5M2, U8, I32, I64 or BOOL";
        known.ok_or_else(|| Error::invalid(name, format_args!("type {}", view.dtype()), accepted))
    }

    /// The tensor `name`, of `rank` axes, which the library knows as `role`.
    pub fn input(&mut self, name: &'static str, role: &'static str, rank: usize) -> Result<Tensor<usize>> {
        let view = self
            .tensors
            .tensor(name)
            .map_err(|_| Error::invalid(name, "no such tensor", "one in the file"))?;
        if view.shape().len() != rank {
            return Err(Error::invalid(
                name,
                format_args!("shape {:?}", view.shape()),
                format_args!("{rank} axes"),
            ));
        }
        self.names.push((role, name));
        self.read.insert(name.into());
        Ok(self.buffers.add(Self::dtype(name, &view)?, view.shape(), view.data().to_vec()))
    }

    pub fn has(&self, name: &str) -> bool {
        self.tensors.tensor(name).is_ok()
    }

    /// The tensor `name`, of any shape, if the file has it.
    pub fn optional_input(&mut self, name: &str) -> Result<Option<Tensor<usize>>> {
        let Ok(view) = self.tensors.tensor(name) else { return Ok(None) };
        self.read.insert(name.into());
        Ok(Some(self.buffers.add(Self::dtype(name, &view)?, view.shape(), view.data().to_vec())))
    }

    /// Refuses a tensor or a key that nothing has read, other than `outputs` and those that describe a file.
    pub fn require_all_read(&self, outputs: &[&str]) -> Result<()> {
        let described = ["about", "deviation", "expected", "source", "format"];
        let keys = self.metadata.keys().map(String::as_str).filter(|key| !described.contains(key));
        let tensors = self.tensors.names().into_iter().filter(|name| !outputs.contains(name));
        let unread = tensors.filter(|name| !self.read.contains(*name)).min();
        let unread = unread.or(keys.filter(|key| !self.read_keys.borrow().contains(*key)).min());
        unread.map_or(Ok(()), |name| {
            Err(Error::invalid(name, "an entry", "none: this operation has no use for it"))
        })
    }

    /// Calls the library's `role` by the name of a metadata key.
    pub fn alias(&mut self, key: &'static str, role: &'static str) {
        self.names.push((role, key));
    }

    pub fn host(&self, tensor: &Tensor<usize>) -> Tensor<&[u8]> {
        tensor.map(|id| &self.buffers.0[*id][..])
    }

    /// A tensor for the operation to write.
    pub fn output(&mut self, dtype: DType, shape: &[usize]) -> Tensor<usize> {
        self.buffers.output(dtype, shape)
    }

    fn expectation(&self, name: &'static str, tensor: Tensor<usize>) -> Result<Output> {
        let Tensor { dtype, shape, .. } = tensor;
        let mut expected = None;
        if let Ok(view) = self.tensors.tensor(name) {
            let stored = Self::dtype(name, &view)?;
            if stored != dtype || view.shape() != shape {
                return Err(Error::invalid(
                    name,
                    format_args!("{stored} {:?}", view.shape()),
                    format_args!("{dtype} {shape:?}"),
                ));
            }
            expected = Some(view.data().to_vec());
        }
        Ok(Output { name, dtype, shape, expected })
    }

    fn rename(&self, mut error: Error) -> Error {
        if let Error::Invalid { argument, .. } = &mut error {
            let (role, subscript) = argument.split_at(argument.find('[').unwrap_or(argument.len()));
            if let Some((_, name)) = self.names.iter().find(|pair| pair.0 == role) {
                *argument = format!("{name}{subscript}");
            }
        }
        error
    }
}

impl CaseFile {
    /// Parses a file and checks all of it, indices included.
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let damaged = |cause| {
            Error::invalid("file", format_args!("a truncated or damaged one ({cause})"), "safetensors")
        };
        let (_, header) = SafeTensors::read_metadata(bytes).map_err(damaged)?;
        let mut reader = Reader {
            tensors: SafeTensors::deserialize(bytes).map_err(damaged)?,
            metadata: header.metadata().clone().unwrap_or_default(),
            buffers: Buffers::default(),
            names: Vec::new(),
            read: HashSet::new(),
            read_keys: RefCell::default(),
        };
        let (operation, outputs) = operations::read(&mut reader).map_err(|error| reader.rename(error))?;
        let case = Case { buffers: std::mem::take(&mut reader.buffers), operation };
        case.check().map_err(|error| reader.rename(error))?;
        let outputs = outputs.into_iter().map(|(name, tensor)| reader.expectation(name, tensor));
        Ok(Self { case, outputs: outputs.collect::<Result<_>>()? })
    }

    /// Compares the buffers that a run gave with each output that the file holds.
    pub fn compare(&self, results: &[Vec<u8>]) -> Vec<(&'static str, Comparison)> {
        let compare = |(output, got): (&Output, &Vec<u8>)| {
            Some((
                output.name,
                Comparison::new(&self.case.operation, output.dtype, got, output.expected.as_ref()?),
            ))
        };
        self.outputs.iter().zip(results).filter_map(compare).collect()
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
        safetensors::serialize(views, None).map_err(unwritable)
    }
}
