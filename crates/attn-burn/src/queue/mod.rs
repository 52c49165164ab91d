//! How a launch takes its place among Burn's ops. Both ways have the same names.

#[cfg(feature = "fusion")]
mod fused;
#[cfg(not(feature = "fusion"))]
mod unfused;

#[cfg(feature = "fusion")]
pub use fused::{Primitive, resolve, submit};
#[cfg(not(feature = "fusion"))]
pub use unfused::{Primitive, resolve, submit};
