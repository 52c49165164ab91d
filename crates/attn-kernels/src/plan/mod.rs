//! From lengths to work items.

mod cost;
mod divide;
mod groups;
mod lengths;
mod order;
mod prefixes;
mod reduce;
mod request;
mod tail;
mod work;

pub use cost::best_density;
pub use divide::{Share, Unit};
pub use order::{Order, Placement};
pub use prefixes::list_prefixes;
pub use {
    lengths::{Lengths, report_falling_offsets, request_of},
    request::Request,
    tail::Tail,
    work::Work,
};
