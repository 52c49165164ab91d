//! What the host and the kernels agree on.

mod attend;
mod coverage;
pub mod declare;
mod format;
mod hook;
mod index;
mod item;
pub mod number;
mod plan;
mod prefix;
mod problem;
mod tiles;
mod vector;
mod view;
mod window;

pub use {attend::*, coverage::*, format::*, hook::*, index::*, item::*, plan::*};
pub use {prefix::*, problem::*, tiles::*, vector::*, view::*, window::*};
