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
#[doc(hidden)]
pub mod host;
mod index;
mod layout;
mod limits;
#[doc(hidden)]
pub mod lowered;
mod merge;
mod operands;
mod overlap;
mod sparse;
mod status;
mod tensor;
mod value;
mod write;

pub use batch::{Batch, Keys, Queries};
pub use cache::{Cache, PageCopy, PageOrder};
pub use config::{Config, LseBase};
pub use device::{Chip, DeviceInfo, Matrices, Target};
pub use dtype::DType;
pub use error::{Error, Lack, Mistake, Result};
pub use index::{Index, TopK};
pub use layout::CacheLayout;
#[doc(hidden)]
pub use layout::{GROUP_VALUES, GROUPED_LATENT};
pub use limits::{LOWEST_BIAS, MAX_FIRST_SLOT, MAX_LENGTH, TOKEN_SCALES};
pub use merge::{MAX_MERGED, Merge, Partial};
pub use operands::{MAX_EXTRAS, Operands};
#[doc(hidden)]
pub use overlap::{Named, Place, require_apart};
pub use sparse::{Sparsity, require_no_positions};
pub use status::Status;
pub use tensor::Tensor;
pub use value::{Offset, Scale, Value};
pub use write::{Append, MlaWrite, Norm, Pairing, Rope, Slots, Write};
#[doc(hidden)]
pub use write::{Part, Segment};
