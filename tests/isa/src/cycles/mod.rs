//! A static model of the cycles that a kernel's main loop takes.

mod config;
mod costs;
mod flags;
mod graph;
mod model;
mod path;
mod roles;
mod simd;
mod stall;
mod trace;
mod wave;

pub use config::TileConfig;
pub use model::{Launch, Model, Work};
pub use roles::Role;
pub use stall::Stall;
pub use wave::Issue;
