//! Vectors of words, as which all elements travel.

use cubecl::prelude::*;

/// Sixteen bytes: the unit in which tiles move.
pub type Chunk = Vector<u32, Const<4>>;

// The words in a piece of the keys, of the second cache, and of a query.
define_size!(pub PieceWords);
define_size!(pub SecondWords);
define_size!(pub QueryWords);

pub type Piece = Vector<u32, PieceWords>;

/// The vector of the words from `words[at]`.
#[cube]
pub fn vector_of<N: Size>(words: &Array<u32>, #[comptime] at: usize) -> Vector<u32, N> {
    let mut vector = Vector::<u32, N>::empty();
    #[unroll]
    for i in 0..N::value() {
        vector.insert(i, words[at + i]);
    }
    vector
}

#[cube]
pub fn chunk_of(words: &Array<u32>, #[comptime] at: usize) -> Chunk {
    vector_of::<Const<4>>(words, at)
}

#[cube]
pub fn chunk(a: u32, b: u32, c: u32, d: u32) -> Chunk {
    let mut words = Array::<u32>::new(4usize);
    words[0] = a;
    words[1] = b;
    words[2] = c;
    words[3] = d;
    chunk_of(&words, 0usize)
}

#[cube]
pub fn float_chunk(a: f32, b: f32, c: f32, d: f32) -> Chunk {
    chunk(u32::reinterpret(a), u32::reinterpret(b), u32::reinterpret(c), u32::reinterpret(d))
}

#[cube]
pub fn float_of(four: Chunk, #[comptime] i: usize) -> f32 {
    f32::reinterpret(four.extract(i))
}

/// Two numbers of a partial result.
pub type Two = Vector<f32, Const<2>>;

#[cube]
pub fn two(first: f32, second: f32) -> Two {
    let mut both = Two::empty();
    both.insert(0usize, first);
    both.insert(1usize, second);
    both
}
