//! A call's arguments by name. Each is taken once, and one that is left over is an error.

use crate::errors::Failure;
use crate::memory::{Imports, Memory};
use attn_launch::{DType, Error, Mistake, Result, Tensor, Value};
use pyo3::prelude::*;
use pyo3::types::PyDict;

pub struct Arguments<'py> {
    options: Vec<(String, Bound<'py, PyAny>)>,
    tensors: Vec<(String, Tensor<Memory>)>,
}

/// What an option can be.
pub trait Plain: for<'py> FromPyObjectOwned<'py> {
    const KIND: &str;
}

macro_rules! plain {
    ($($type:ty = $kind:literal),*) => {$(
        impl Plain for $type {
            const KIND: &str = $kind;
        }
    )*};
}
plain!(usize = "a count", i64 = "an integer", f32 = "a number", bool = "True or False", String = "a name");

const TYPES: [DType; 6] = [DType::BF16, DType::F16, DType::F32, DType::E4M3, DType::E5M2, DType::Nvfp4];

fn take<T>(named: &mut Vec<(String, T)>, name: &str) -> Option<T> {
    named.iter().position(|given| given.0 == name).map(|at| named.swap_remove(at).1)
}

pub fn required<T>(name: &str, value: Option<T>) -> Result<T> {
    value.ok_or_else(|| Error::invalid(name, "None", "a value"))
}

impl<'py> Arguments<'py> {
    pub fn new(options: &Bound<'py, PyDict>) -> PyResult<Self> {
        let options = options.iter().map(|(name, value)| Ok((name.extract()?, value)));
        Ok(Self { options: options.collect::<PyResult<_>>()?, tensors: Vec::new() })
    }

    pub fn add_tensors(
        &mut self,
        tensors: &Bound<PyDict>,
        are_outputs: bool,
        imports: &mut Imports,
    ) -> Result<(), Failure> {
        for (name, tensor) in tensors {
            let name: String = name.extract()?;
            let tensor = imports.add(&name, &tensor, are_outputs)?;
            self.tensors.push((name, tensor));
        }
        Ok(())
    }

    pub fn option<T: Plain>(&mut self, name: &str) -> Result<Option<T>> {
        let extract = |value: Bound<PyAny>| {
            value.extract().map_err(|_| Error::invalid(name, format_args!("{value:?}"), T::KIND))
        };
        take(&mut self.options, name).map(extract).transpose()
    }

    pub fn flag(&mut self, name: &str) -> Result<bool> {
        Ok(self.option(name)?.unwrap_or(false))
    }

    pub fn count(&mut self, name: &str) -> Result<usize> {
        required(name, self.option(name)?)
    }

    pub fn dtype(&mut self, name: &str) -> Result<Option<DType>> {
        let find = |given: String| {
            let known = TYPES.into_iter().find(|dtype| dtype.to_string() == given);
            known.ok_or_else(|| Mistake::Type.error(name, given, "a float type, or uint8 for NVFP4"))
        };
        self.option(name)?.map(find).transpose()
    }

    pub fn optional(&mut self, name: &str) -> Option<Tensor<Memory>> {
        take(&mut self.tensors, name)
    }

    pub fn tensor(&mut self, name: &str) -> Result<Tensor<Memory>> {
        self.optional(name).ok_or_else(|| Error::invalid(name, "no tensor", "one"))
    }

    /// A number, or a tensor of them.
    pub fn value<T: Plain>(&mut self, name: &str) -> Result<Option<Value<T, Memory>>> {
        Ok(self.option(name)?.map(Value::Host).or_else(|| self.optional(name).map(Value::Device)))
    }

    pub fn finish(self) -> Result<()> {
        let mut names =
            self.options.iter().map(|left| &left.0).chain(self.tensors.iter().map(|left| &left.0));
        names.next().map_or(Ok(()), |name| {
            Err(Error::invalid(name, "a value", "None, as this call has no use for it"))
        })
    }
}
