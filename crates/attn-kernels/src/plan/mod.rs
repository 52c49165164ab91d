//! From lengths to work items.

mod divide;
mod order;
mod request;
mod tail;
mod work;

pub use divide::{Share, Unit};
pub use order::{Order, Placement};
pub use {request::Request, tail::Tail, work::Work};
