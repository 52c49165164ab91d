//! Shapes, options, formats and errors of `attn`, as plain data.
//!
//! Every type that names memory is generic over its buffer `B`, so one description serves host
//! slices, CubeCL handles and raw device pointers. Nothing here touches a device.

mod batch;
mod cache;
mod config;
mod device;
mod dtype;
mod error;
mod indices;
mod merge;
mod operands;
mod overlap;
mod status;
mod tensor;
mod value;
mod write;

pub use batch::{Batch, Keys, Queries};
pub use cache::{Cache, CacheLayout, PageCopy, PageOrder};
pub use config::{Config, LseBase};
pub use device::{Chip, DeviceInfo, Target};
pub use dtype::DType;
pub use error::{Error, Result};
pub use merge::{MAX_MERGED, Merge, Partial};
pub use operands::{MAX_EXTRAS, Operands};
#[doc(hidden)]
pub use overlap::{Named, Place, require_apart};
pub use status::Status;
pub use tensor::Tensor;
pub use value::{Offset, Scale, Value};
pub use write::{Append, MlaWrite};

/// The most keys in a request, queries in a batch or slots in a table row.
pub const MAX_LENGTH: usize = 1 << 28;

/// A bias below this hides its key, as minus infinity does. Frameworks use the lowest finite number for that.
pub const LOWEST_BIAS: f32 = -2.3e38;

/// The most (token, head) pairs in a call, so that a row's number fits a signed word.
const MAX_ROWS: usize = 1 << 30;
