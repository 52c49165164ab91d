//! From an item to its tiles in shared memory: which tiles, where they lie, in what form, and who copies them.

mod address;
mod cursor;
mod format;
mod list;
mod loader;
mod loose;
mod output;
mod owner;
mod piece;
mod queries;
mod scales;
mod split;

pub use address::{Pages, are_readable, gathered_key, looked_up_key, peek_page, slot_of};
pub use cursor::{Cursor, skip_hidden};
pub use format::{encode_piece, locate};
pub use list::{listed, open_list};
pub use loader::{copy_queries, gather, gather_plain};
pub use output::store;
pub use owner::{Owner, is_prefix, split_of};
pub use piece::{Row, copy_pieces, expand_tile, land_tile, parts_of};
pub use queries::{hold_queries, hold_row};
pub use scales::{HeldScales, copy_scales, gather_scales, scale_of};
pub use split::split_pair;
