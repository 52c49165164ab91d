//! Launches on the caller's stream and pointers: `cubecl-cpp` makes the source, the vendor's compiler the
//! code, and the vendor's driver runs it.

#[macro_use]
mod library;

mod buffer;
mod code;
mod cuda;
mod handle;
mod hip;
#[cfg(feature = "cudarc")]
mod loan;
mod mirror;
mod names;
mod own;
mod rtc;
mod shared;
mod stream;
#[cfg(test)]
mod tests;

pub use buffer::DeviceBuffer;
pub use handle::Driver;
#[cfg(feature = "cudarc")]
pub use loan::Loan;
pub use own::OwnStream;
