//! Typed tiles, in shared memory and in registers, and which thread has which part of one.

mod fragment;
mod place;
mod registers;
mod smem;
mod tile;

pub use {fragment::*, place::*, registers::*, smem::*, tile::*};
