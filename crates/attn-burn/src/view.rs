//! Burn's tensors as arguments.

use crate::bridge::{Bridge, dtype_of, unserved};
use crate::queue::Primitive;
use attn_launch::{DType, Error, Result};
use burn::backend::{Cube, TensorMetadata};
use burn::prelude::*;
use burn_cubecl::cubecl::server::Handle;

/// A tensor as an argument: see [`view`].
pub type View = attn_launch::Tensor<Buffer>;

/// The memory of a [`View`]. With fusion it may not exist yet.
#[derive(Clone, Debug)]
pub struct Buffer(pub(crate) Source);

#[derive(Clone, Debug)]
#[cfg_attr(not(feature = "fusion"), expect(clippy::large_enum_variant, reason = "it is the common one"))]
pub(crate) enum Source {
    Burn(Primitive, Reading),
    /// What a cache or a batch holds.
    Own(&'static Bridge, Handle),
    /// One of the call's new tensors.
    Output(usize),
    /// The error of any call that is given it.
    Refused(Error),
    /// What the caller's options see in place of a tensor that the call will write.
    Unmade,
}

/// How kernels read a tensor.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Reading {
    Elements,
    /// In aligned eights of elements, if its rows are whole eights.
    Rows,
    /// The lowest byte of each element, since Burn may keep a bool in a word.
    Bytes,
}

/// A Burn tensor of floats or integers.
pub trait Numbers {
    #[doc(hidden)]
    fn into_view(self) -> View;
}

impl<const D: usize> Numbers for Tensor<D> {
    fn into_view(self) -> View {
        of_primitive(self.try_into_primitive::<Cube>().ok())
    }
}

impl<const D: usize> Numbers for Tensor<D, Int> {
    fn into_view(self) -> View {
        of_primitive(self.try_into_primitive::<Cube>().ok())
    }
}

fn of_primitive(tensor: Option<Primitive>) -> View {
    let view = |tensor: Primitive| -> Result<View> {
        let (dtype, shape) = (dtype_of("tensor", tensor.dtype())?, tensor.shape().to_vec());
        Ok(View::new(Buffer(Source::Burn(tensor, Reading::Elements)), dtype, shape))
    };
    let refused = |error| View::new(Buffer(Source::Refused(error)), DType::F32, []);
    tensor.ok_or_else(|| unserved("tensor")).and_then(view).unwrap_or_else(refused)
}

pub(crate) fn unmade() -> View {
    View::new(Buffer(Source::Unmade), DType::F32, [])
}

/// A tensor as an input, for the options of a [`Batch`](crate::Batch), of [`Operands`](crate::Operands) or of a
/// [`Write`](crate::Write). It is read where it lies. Slice or reshape the tensor, and not its view.
pub fn view(tensor: impl Numbers) -> View {
    tensor.into_view()
}

/// A mask that is true where it shows a key.
pub fn mask_showing(mask: Tensor<4, Bool>) -> View {
    truths(mask)
}

pub(crate) fn truths(mask: Tensor<4, Bool>) -> View {
    let mut mask = of_primitive(mask.try_into_primitive::<Cube>().ok());
    read_as(&mut mask, Reading::Bytes);
    mask.dtype = DType::Bool;
    mask
}

/// A mask as Burn's are: true where it hides a key. This makes an inverted copy, so keep it for all layers.
pub fn mask_hiding(mask: Tensor<4, Bool>) -> View {
    mask_showing(mask.bool_not())
}

pub(crate) fn read_as(view: &mut View, how: Reading) {
    if let Source::Burn(_, reading) = &mut view.buffer.0 {
        *reading = how;
    }
}

pub(crate) fn rows(tensor: impl Numbers) -> View {
    let mut view = view(tensor);
    read_as(&mut view, Reading::Rows);
    view
}
