//! From lengths to work items, and from work items to blocks.

mod divide;
mod item;
mod order;
pub mod plan;
pub mod queue;
mod range;
mod request;
mod work;

pub use item::{ITEM_BYTES, ITEM_CHUNKS, Item};
pub use plan::{PLAN_THREADS, PlanBuffers, PlanScalars};
pub use queue::MAILBOX_CHUNKS;
pub use range::Window;
pub use request::{KeyKind, OffsetKind, Offsets};
