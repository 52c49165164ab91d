//! Paged caches: where a token's bytes lie, and the kernels that write them.

pub mod copy;
pub mod format;
pub mod write;

pub use copy::{CopyBuffers, CopyScalars};
pub use format::Format;
pub use write::{WriteBlueprint, WriteBuffers, WriteScalars};

// The words of a piece.
cubecl::prelude::define_size!(pub PieceWords);
