//! From lengths to work items.

mod cost;
mod divide;
mod order;
mod reduce;
mod request;
mod tail;
mod work;

pub use cost::best_density;
pub use divide::{Share, Unit};
pub use order::{Order, Placement};
pub use {request::Request, tail::Tail, work::Work};
