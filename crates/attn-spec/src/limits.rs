//! The limits that several calls share.

/// The most keys in a request, queries in a batch or slots in a table row.
pub const MAX_LENGTH: usize = 1 << 28;

/// A bias below this hides its key, as minus infinity does. Frameworks use the lowest finite number for that.
pub const LOWEST_BIAS: f32 = -2.3e38;

/// The most (token, head) pairs in a call, so that a row's number fits a signed word.
pub(crate) const MAX_ROWS: usize = 1 << 30;
