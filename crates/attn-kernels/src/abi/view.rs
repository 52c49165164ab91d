//! A tensor that is read an element at a time: masks, biases, scales and the user's own.

#![allow(missing_docs, reason = "CubeCL leaves what it generates undocumented")]

use super::declare::{Builder, Words, scalars, sequence, slice};
use super::number::element;
use attn_spec::DType;
use cubecl::prelude::*;

scalars! {
    /// One axis of a [`View`].
    pub struct Axis {
        /// In elements.
        stride: u32,
        /// The last index.
        last: u32,
    }
}

scalars! {
    /// The axes of a [`View`]. A tensor of fewer ends in axes of length 1.
    pub struct ViewLayout {
        a: Axis,
        b: Axis,
        c: Axis,
        d: Axis,
    }
}

/// A tensor of up to four axes. An index past the end of its axis stands for the last, so an axis of length
/// 1 is broadcast and no read leaves the tensor.
#[derive(CubeType)]
pub struct View {
    pub(crate) words: Box<[u32]>,
    pub(crate) layout: ViewLayout,
    #[cube(comptime)]
    pub(crate) dtype: DType,
}

impl View {
    /// Declares a slice and a layout for each type.
    pub(crate) fn declare(
        builder: &mut Builder,
        types: impl IntoIterator<Item = DType>,
    ) -> SequenceExpand<Self> {
        sequence(builder, types, |builder, dtype| ViewExpand {
            words: slice::<u32>(builder),
            layout: ViewLayout::declare(builder),
            dtype,
        })
    }
}

#[cube]
impl Axis {
    pub(crate) fn offset(&self, index: u32) -> usize {
        index.min(self.last) as usize * self.stride as usize
    }
}

#[cube]
impl View {
    /// An element of any type, as a number. Pass 0 for the axes that the tensor lacks.
    pub fn get(&self, a: u32, b: u32, c: u32, d: u32) -> f32 {
        self.number(self.row(a, b, c), d)
    }

    /// An element of an i32, i64 or bool tensor. Of an i64, the low 32 bits.
    pub fn get_int(&self, a: u32, b: u32, c: u32, d: u32) -> i32 {
        self.bits(self.row(a, b, c), d) as i32
    }

    pub(crate) fn row(&self, a: u32, b: u32, c: u32) -> usize {
        self.layout.a.offset(a) + self.layout.b.offset(b) + self.layout.c.offset(c)
    }

    pub(crate) fn bits(&self, row: usize, d: u32) -> u32 {
        let bytes = comptime![self.dtype.bytes()];
        let at = row + self.layout.d.offset(d);
        if bytes >= 4 {
            self.words[at * (bytes / 4)]
        } else {
            let shift = at as u32 % (4 / bytes as u32) * (8 * bytes as u32);
            (self.words[at / (4 / bytes)] >> shift) & ((1u32 << (8 * bytes as u32)) - 1)
        }
    }

    pub(crate) fn number(&self, row: usize, d: u32) -> f32 {
        let dtype = comptime![self.dtype];
        if comptime![matches!(dtype, DType::I32 | DType::I64 | DType::Bool)] {
            f32::cast_from(self.bits(row, d) as i32)
        } else {
            element(self.bits(row, d), 0u32, dtype)
        }
    }
}
