//! A tensor that is read or written a run of elements at a time, however its rows are aligned.

use super::declare::{Builder, Words, scalars, sequence, slice};
use super::index::Strides;
use super::vector::Chunk;
use attn_spec::DType;
use cubecl::prelude::*;

/// What every run of a tensor is made of.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Grain {
    /// Whole chunks, which its layout counts. That of the others counts elements.
    Chunks,
    /// Whole words.
    Words,
    /// Single elements. Only such runs may pass the end of their row.
    Elements,
}

/// What is fixed about a tensor of rows when a kernel is compiled.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RowsType {
    /// That of an element.
    pub dtype: DType,
    /// How it is aligned.
    pub grain: Grain,
    /// Whether it is an output.
    pub is_written: bool,
}

impl RowsType {
    /// Whether several threads may write to one word.
    pub fn shares_words(self) -> bool {
        self.is_written && self.grain == Grain::Elements && self.dtype.bytes() < 4
    }
}

scalars! {
    /// Where rows start.
    pub struct RowsLayout {
        /// What lies between the start of the binding and the tensor's.
        first: u32,
        strides: Strides,
    }
}

/// It has one slice, of the kind that its type needs.
#[derive(CubeType)]
pub struct Rows {
    pub chunks: Sequence<Box<[Chunk]>>,
    pub words: Sequence<Box<[u32]>>,
    pub shared_words: Sequence<Box<[Atomic<u32>]>>,
    layout: RowsLayout,
    #[cube(comptime)]
    pub ty: RowsType,
}

impl Rows {
    pub fn declare(builder: &mut Builder, ty: RowsType) -> RowsExpand {
        fn one_if<T: CubePrimitive>(builder: &mut Builder, exists: bool) -> SequenceExpand<Box<[T]>> {
            sequence(builder, exists.then_some(()), |builder, ()| slice::<T>(builder))
        }
        let in_chunks = ty.grain == Grain::Chunks;
        RowsExpand {
            chunks: one_if(builder, in_chunks),
            words: one_if(builder, !in_chunks && !ty.shares_words()),
            shared_words: one_if(builder, ty.shares_words()),
            layout: RowsLayout::declare(builder),
            ty,
        }
    }
}

#[cube]
impl Rows {
    pub fn start(&self, outer: u32, token: u32, head: u32) -> usize {
        self.layout.strides.offset(outer, token, head) + self.layout.first as usize
    }

    /// Puts the `count` elements from `column` of the row at `start` into zeroed `words`, after their first `skipped`
    /// elements. Those from `end` are left zero.
    pub fn load(
        &self,
        words: &mut Array<u32>,
        #[comptime] skipped: usize,
        start: usize,
        column: u32,
        end: u32,
        #[comptime] count: usize,
    ) {
        let (grain, bytes, per_word) =
            comptime![(self.ty.grain, self.ty.dtype.bytes(), 4 / self.ty.dtype.bytes())];
        if grain == Grain::Elements {
            #[unroll]
            for i in 0..count {
                let at = start + (column + i as u32).min(end - 1) as usize;
                let word = self.words.index(0usize)[at / per_word]
                    >> (at as u32 % per_word as u32 * (8 * bytes as u32));
                let bits =
                    select(column + (i as u32) < end, word & comptime![u32::MAX >> (32 - 8 * bytes)], 0u32);
                words[(skipped + i) / per_word] |=
                    bits << comptime![((skipped + i) % per_word * 8 * bytes) as u32];
            }
        } else if grain == Grain::Words {
            #[unroll]
            for i in 0..count / per_word {
                words[skipped / per_word + i] =
                    self.words.index(0usize)[(start + column as usize) / per_word + i];
            }
        } else {
            #[unroll]
            for n in 0..count / per_word / 4 {
                let four = self.chunks.index(0usize)[start + column as usize / (4 * per_word) + n];
                #[unroll]
                for i in 0..4usize {
                    words[skipped / per_word + 4 * n + i] = four.extract(i);
                }
            }
        }
    }

    /// The same, into words of their own.
    pub fn read(&self, start: usize, column: u32, end: u32, #[comptime] count: usize) -> Array<u32> {
        let mut words = Array::<u32>::new(comptime![(count * self.ty.dtype.bytes()).div_ceil(4)]);
        self.load(&mut words, 0usize, start, column, end, count);
        words
    }
}
