//! Which CUDA drivers, NVRTCs and chips go together.

use attn_spec::{Error, Lack, Result};
use std::fmt;

/// A release of CUDA.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version(pub i32, pub i32);

/// The first with tensor maps and `sm_90a`.
const OLDEST: Version = Version(12, 0);

impl Version {
    /// From the number that `cuDriverGetVersion` gives, unless that is too old.
    pub fn of_driver(number: i32) -> Result<Self> {
        Self(number / 1000, number % 1000 / 10).supported("the driver for CUDA")
    }

    pub fn supported(self, what: &str) -> Result<Self> {
        let too_old = || {
            Error::Unsupported(Lack::Version(format!(
                "{what} {self} is too old: {OLDEST} or later is needed"
            )))
        };
        (self >= OLDEST).then_some(self).ok_or_else(too_old)
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.0, self.1)
    }
}

/// The compute capability to make kernels for. NVRTC 12.0 lacks the fp8 conversions of sm_89, and those are all
/// that our kernels for it add to those for sm_86.
pub fn usable_capability(capability: u32, nvrtc: Version) -> u32 {
    if capability == 89 && nvrtc < Version(12, 1) { 86 } else { capability }
}

/// For a chip that this NVRTC does not list.
pub fn unknown_chip(capability: u32, nvrtc: Version) -> Error {
    let needed = match capability {
        ..75 | 101 if nvrtc.0 > 12 => "NVRTC 12",
        100 | 101 | 120 => "NVRTC 12.8 or later",
        103 | 121 => "NVRTC 12.9 or later",
        110 => "NVRTC 13.0 or later",
        _ => "another NVRTC",
    };
    Error::Unsupported(Lack::Version(format!(
        "NVRTC {nvrtc} does not know sm_{capability}: {needed} is needed"
    )))
}

/// Refuses a driver that cannot load what this NVRTC makes.
pub fn require_loadable(nvrtc: Version, driver: Version, is_ptx: bool) -> Result<()> {
    let needed = match nvrtc {
        // Machine code suits every driver of its major version.
        Version(major, _) if !is_ptx => Version(major, 0),
        // These two have the same PTX.
        Version(12, 6) => Version(12, 5),
        _ => nvrtc,
    };
    (driver >= needed).then_some(()).ok_or_else(|| {
        Error::Unsupported(Lack::Version(format!(
            "NVRTC {nvrtc} is too new for the driver, which is for CUDA {driver}: NVRTC {driver} is needed, or \
             a driver for CUDA {needed}"
        )))
    })
}

#[test]
fn ptx_needs_a_driver_as_new_as_its_compiler() {
    let loads = |minor, is_ptx| require_loadable(Version(12, minor), Version(12, 5), is_ptx).is_ok();
    assert_eq!([loads(4, true), loads(6, true), loads(8, true), loads(8, false)], [true, true, false, true]);
}
