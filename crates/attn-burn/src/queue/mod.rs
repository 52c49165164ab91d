//! How a launch takes its place among Burn's ops. Both ways have the same names.

mod failure;
#[cfg(feature = "fusion")]
mod fused;
#[cfg(not(feature = "fusion"))]
mod unfused;

pub use failure::Failure;
#[cfg(feature = "fusion")]
pub use fused::{Primitive, resolve, submit};
#[cfg(not(feature = "fusion"))]
pub use unfused::{Primitive, resolve, submit};
