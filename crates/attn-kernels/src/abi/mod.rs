//! What the host and the kernels agree on.

mod attend;
pub mod declare;
mod format;
mod hook;
mod index;
mod item;
pub mod number;
mod plan;
mod problem;
mod tiles;
mod vector;
mod view;
mod window;

pub use {attend::*, format::*, hook::*, index::*, item::*, plan::*};
pub use {problem::*, tiles::*, vector::*, view::*, window::*};
