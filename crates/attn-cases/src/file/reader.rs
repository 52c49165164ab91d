//! The tensors and metadata of a case file. It notes what is read, so that a misspelt name is never ignored.

use crate::{Buffers, Operation, UNWRITTEN, memory};
use attn_spec::{DType, Error, Result, Tensor};
use safetensors::{Dtype, SafeTensors, tensor::TensorView};
use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::str::FromStr;

/// A call, and its outputs under the names and shapes that a file gives them.
pub(super) type Parsed = (Operation, Vec<(&'static str, Tensor<usize>)>);

pub(super) const COUNT: &str = "a count";
pub(super) const NUMBER: &str = "a number";
const FLAG: &str = "0, 1, false or true";

/// The keys that describe a file, whatever its operation.
const DESCRIPTIONS: [&str; 6] =
    ["about", "deviation", "expected", "format", "original_max_abs_err", "source"];

pub(super) const TYPES: [(Dtype, DType); 9] = [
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

/// The type of an attention's output, unless the file expects another.
pub(super) fn usual_out_type(query_type: DType) -> DType {
    if query_type.is_fp8() { DType::BF16 } else { query_type }
}

struct Flag(bool);

impl FromStr for Flag {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        match text.parse::<u8>() {
            Ok(number @ (0 | 1)) => Ok(Self(number == 1)),
            _ => text.to_lowercase().parse().map(Self).map_err(drop),
        }
    }
}

/// A file on its way to becoming a case.
pub(super) struct Reader<'a> {
    tensors: SafeTensors<'a>,
    metadata: HashMap<String, String>,
    /// Those of outputs are empty, as their sizes are yet to be checked.
    pub buffers: Buffers,
    /// (the library's name, the file's), so that errors speak of what the user wrote.
    names: Vec<(&'static str, &'static str)>,
    read: HashSet<String>,
    read_keys: RefCell<HashSet<String>>,
}

impl<'a> Reader<'a> {
    pub fn new(bytes: &'a [u8]) -> Result<Self> {
        let damaged = |cause| {
            Error::invalid("file", format_args!("a truncated or damaged one ({cause})"), "safetensors")
        };
        let (_, header) = SafeTensors::read_metadata(bytes).map_err(damaged)?;
        // That is what Python's `str` writes for no value.
        let mut metadata = header.metadata().clone().unwrap_or_default();
        metadata.retain(|_, text| text.trim() != "None");
        Ok(Self {
            tensors: SafeTensors::deserialize(bytes).map_err(damaged)?,
            metadata,
            buffers: Buffers::default(),
            names: Vec::new(),
            read: HashSet::new(),
            read_keys: RefCell::default(),
        })
    }

    /// Python's `str` writes `64.0` for a count that was divided.
    pub fn optional<T: FromStr>(&self, key: &str, accepted: &str) -> Result<Option<T>> {
        let parse = |text: &str| {
            let parsed = text.strip_suffix(".0").unwrap_or(text).parse();
            parsed.map_err(|_| Error::invalid(format!("metadata {key}"), format!("{text:?}"), accepted))
        };
        self.read_keys.borrow_mut().insert(key.into());
        self.metadata.get(key).map(|text| parse(text.trim())).transpose()
    }

    pub fn scalar<T: FromStr>(&self, key: &str, accepted: &str) -> Result<T> {
        self.optional(key, accepted)?
            .ok_or_else(|| Error::invalid(format!("metadata {key}"), "nothing", accepted))
    }

    pub fn flag(&self, key: &str) -> Result<bool> {
        Ok(self.scalar::<Flag>(key, FLAG)?.0)
    }

    /// A flag that is off unless it is given.
    pub fn optional_flag(&self, key: &str) -> Result<bool> {
        Ok(self.optional::<Flag>(key, FLAG)?.is_some_and(|flag| flag.0))
    }

    /// Allows a key or a tensor that has no effect on the result.
    pub fn ignore(&mut self, name: &str) {
        self.read.insert(name.into());
        self.read_keys.get_mut().insert(name.into());
    }

    /// Calls the library's `role` by another name in errors.
    pub fn alias(&mut self, name: &'static str, role: &'static str) {
        self.names.push((role, name));
    }

    pub fn has(&self, name: &str) -> bool {
        self.tensors.tensor(name).is_ok()
    }

    fn view(&mut self, name: &str) -> Result<Option<(DType, TensorView<'a>)>> {
        let Ok(view) = self.tensors.tensor(name) else { return Ok(None) };
        self.read.insert(name.into());
        match TYPES.iter().find(|pair| pair.0 == view.dtype()) {
            Some((Dtype::U8, _)) if name == "mask" => Ok(Some((DType::Bool, view))),
            Some((_, dtype)) => Ok(Some((*dtype, view))),
            None => {
                let accepted = "BF16, F16, F32, F8_E4M3, F8_E5M2, U8, I32, I64 or BOOL";
                Err(Error::invalid(name, format_args!("type {}", view.dtype()), accepted))
            }
        }
    }

    fn view_of_rank(&mut self, name: &str, rank: usize) -> Result<(DType, TensorView<'a>)> {
        let missing = || Error::invalid(name, "no such tensor", "one in the file");
        let (dtype, view) = self.view(name)?.ok_or_else(missing)?;
        if view.shape().len() != rank {
            let given = format_args!("shape {:?}", view.shape());
            return Err(Error::invalid(name, given, format_args!("{rank} axes")));
        }
        Ok((dtype, view))
    }

    fn load(&mut self, dtype: DType, shape: &[usize], data: &[u8]) -> Result<Tensor<usize>> {
        let mut bytes = memory::zeros(Buffers::padded(data.len()))?;
        bytes[..data.len()].copy_from_slice(data);
        bytes[data.len()..].fill(UNWRITTEN);
        Ok(self.buffers.add(dtype, shape, bytes))
    }

    /// The tensor `name`, of `rank` axes, which the library knows as `role`.
    pub fn input(&mut self, name: &'static str, role: &'static str, rank: usize) -> Result<Tensor<usize>> {
        let (dtype, view) = self.view_of_rank(name, rank)?;
        self.alias(name, role);
        self.load(dtype, view.shape(), view.data())
    }

    /// The tensor `name`, of any shape, if the file has it.
    pub fn optional_input(&mut self, name: &str) -> Result<Option<Tensor<usize>>> {
        self.view(name)?.map(|(dtype, view)| self.load(dtype, view.shape(), view.data())).transpose()
    }

    /// The 1 to `most` slices along a tensor's first axis. Each has a buffer of its own, which any device can bind.
    pub fn parts(&mut self, name: &str, rank: usize, most: usize) -> Result<Vec<Tensor<usize>>> {
        let (dtype, view) = self.view_of_rank(name, rank)?;
        let (count, shape) = (view.shape()[0], &view.shape()[1..]);
        if !(1..=most).contains(&count) {
            return Err(Error::invalid(name, format_args!("{count} parts"), format_args!("1 to {most}")));
        }
        let len = view.data().len() / count;
        (0..count).map(|part| self.load(dtype, shape, &view.data()[part * len..][..len])).collect()
    }

    pub fn host(&self, tensor: &Tensor<usize>) -> Tensor<&[u8]> {
        tensor.map(|id| &self.buffers.0[*id][..])
    }

    /// A tensor of weighted values for the operation to write, in the type that the file expects under `name`.
    pub fn out(&mut self, name: &str, usual: DType, shape: &[usize]) -> Result<Tensor<usize>> {
        let expected = self.view(name)?.map(|view| view.0);
        let dtype = expected.filter(|dtype| matches!(dtype, DType::BF16 | DType::F16 | DType::F32));
        Ok(self.unallocated(dtype.unwrap_or(usual), shape))
    }

    /// A tensor of log-sum-exps for the operation to write.
    pub fn lse(&mut self, shape: &[usize]) -> Tensor<usize> {
        self.unallocated(DType::F32, shape)
    }

    /// Any other.
    pub fn unallocated(&mut self, dtype: DType, shape: &[usize]) -> Tensor<usize> {
        self.buffers.0.push(Vec::new());
        Tensor::new(self.buffers.0.len() - 1, dtype, shape)
    }

    /// The bytes that the file expects of an output, if any.
    pub fn expected(&mut self, name: &str, output: &Tensor<usize>) -> Result<Option<Vec<u8>>> {
        let Some((dtype, view)) = self.view(name)? else { return Ok(None) };
        if dtype != output.dtype || view.shape() != output.shape {
            return Err(Error::invalid(
                name,
                format_args!("{dtype} {:?}", view.shape()),
                format_args!("{} {:?}", output.dtype, output.shape),
            ));
        }
        memory::copy(view.data()).map(Some)
    }

    /// Refuses a name under the key `expected` that would not be compared.
    pub fn require_expected(&self, outputs: &[&str]) -> Result<()> {
        let list: String = self.optional("expected", "names")?.unwrap_or_default();
        let mut names =
            list.split(|c: char| c != '_' && !c.is_alphanumeric()).filter(|name| !name.is_empty());
        match names.find(|name| !outputs.contains(name) || !self.has(name)) {
            Some(name) if outputs.contains(&name) => {
                Err(Error::invalid(name, "no such tensor", "one in the file, as metadata expected names it"))
            }
            Some(name) => Err(Error::invalid("metadata expected", format!("{name:?}"), outputs.join(" or "))),
            None => Ok(()),
        }
    }

    /// Refuses a tensor or a key that nothing has read.
    pub fn require_all_read(&self) -> Result<()> {
        let keys = self.metadata.keys().map(String::as_str).filter(|key| !DESCRIPTIONS.contains(key));
        let unread = self.tensors.names().into_iter().filter(|name| !self.read.contains(*name)).min();
        let unread = unread.or(keys.filter(|key| !self.read_keys.borrow().contains(*key)).min());
        unread.map_or(Ok(()), |name| {
            Err(Error::invalid(name, "an entry", "none: this operation has no use for it"))
        })
    }

    /// An error of the library, in the file's names for tensors and types.
    pub fn rename(&self, mut error: Error) -> Error {
        if let Error::Invalid { argument, given, accepted, .. } = &mut error {
            let (role, subscript) = argument.split_at(argument.find('[').unwrap_or(argument.len()));
            if let Some((_, name)) = self.names.iter().find(|pair| pair.0 == role) {
                *argument = format!("{name}{subscript}");
            }
            if !argument.starts_with("metadata") {
                *given = given.replace("nvfp4", "U8");
                *accepted = accepted.replace("nvfp4", "U8").replace("NVFP4", "NVFP4 (U8)");
            }
        }
        error
    }
}
