//! What the host and the kernels agree on.

mod attend;
mod batch;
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
mod rows;
mod tiles;
mod vector;
mod view;
mod window;

pub use {attend::*, batch::*, coverage::*, format::*, hook::*, index::*, item::*, plan::*};
pub use {prefix::*, problem::*, rows::*, tiles::*, vector::*, view::*, window::*};
