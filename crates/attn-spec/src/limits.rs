//! The limits that several calls share.

/// The most keys in a request, queries in a batch or slots in a table row.
pub const MAX_LENGTH: usize = 1 << 28;

/// The most packed keys in a batch, and the highest first slot.
pub const MAX_FIRST_SLOT: usize = (1 << 26) - 1;

/// The most positions from one key to the next, and the most spans of a request.
pub(crate) const MAX_KEY_STRIDE: usize = 1 << 16;
pub(crate) const MAX_SPANS: usize = 1 << 12;

/// The least and the greatest scale that a write gives a token: 2^-100 and 2^100.
#[doc(hidden)]
pub const TOKEN_SCALES: [f32; 2] = [f32::from_bits(27 << 23), f32::from_bits(227 << 23)];

/// A bias below this hides its key, as minus infinity does. Frameworks use the lowest finite number for that.
pub const LOWEST_BIAS: f32 = -2.3e38;

/// The most (token, head) pairs in a call, so that a row's number fits a signed word.
pub(crate) const MAX_ROWS: usize = 1 << 30;
