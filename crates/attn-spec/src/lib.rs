//! Shapes, options, formats and errors of `attn`, as plain data.
//!
//! Every type that names memory is generic over its buffer `B`, so one description serves host
//! slices, CubeCL handles and raw device pointers. Nothing here touches a device.

mod batch;
mod config;
mod device;
mod dtype;
mod error;
mod indices;
mod mla;
mod operands;
mod tensor;

pub use batch::{Batch, Keys, Queries};
pub use config::{Config, LseBase};
pub use device::{Chip, DeviceInfo, Target};
pub use dtype::DType;
pub use error::{Error, Result, Status};
pub use mla::{CacheFormat, CacheLayout, MlaWrite};
pub use operands::Operands;
pub use tensor::Tensor;

/// The most keys in a request, queries in a batch or slots in a table row.
pub const MAX_LENGTH: usize = 1 << 28;
