//! One entry at a time.

use crate::{DType, Error, Result, Tensor};
use std::ops::Range;

pub type Host<'a> = Tensor<&'a [u8]>;

pub fn element<'a>(tensor: &Host<'a>, at: &[usize]) -> &'a [u8] {
    let steps: usize = at.iter().zip(&tensor.strides).map(|(at, stride)| at * stride).sum();
    &tensor.buffer[(tensor.offset + steps) * tensor.dtype.bytes()..][..tensor.dtype.bytes()]
}

pub fn entry(tensor: &Host, at: &[usize]) -> i64 {
    let bytes = element(tensor, at);
    match tensor.dtype {
        DType::I64 => i64::from_le_bytes(std::array::from_fn(|i| bytes[i])),
        _ => i32::from_le_bytes(std::array::from_fn(|i| bytes[i])).into(),
    }
}

pub fn entry_in(name: &str, tensor: &Host, at: &[usize], accepted: Range<usize>) -> Result<usize> {
    let value = entry(tensor, at);
    usize::try_from(value).ok().filter(|value| accepted.contains(value)).ok_or_else(|| {
        let accepted = match accepted.clone().last() {
            Some(last) => format!("{} to {last}", accepted.start),
            None => "no entry, as there is nothing to point at".into(),
        };
        Error::invalid(format_args!("{name}{at:?}"), value, accepted)
    })
}

pub fn span(name: &str, indptr: &Host, request: usize, limit: usize) -> Result<Range<usize>> {
    let start = entry_in(name, indptr, &[request], 0..limit + 1)?;
    Ok(start..entry_in(name, indptr, &[request + 1], start..limit + 1)?)
}
