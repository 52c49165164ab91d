//! Big buffers, whose sizes come from the user: lacking the memory is an error, not an abort.

use attn_spec::{Error, Result};

/// Zeros, which cost nothing until they are touched.
pub(crate) fn zeros(bytes: usize) -> Result<Vec<u8>> {
    bytemuck::try_zeroed_vec(bytes)
        .map_err(|()| Error::OutOfMemory(format!("{} MiB more are needed", bytes.div_ceil(1 << 20))))
}

pub(crate) fn copy(bytes: &[u8]) -> Result<Vec<u8>> {
    let mut copy = zeros(bytes.len())?;
    copy.copy_from_slice(bytes);
    Ok(copy)
}

/// To be called before code that allocates this much and cannot fail.
pub(crate) fn require(bytes: usize) -> Result<()> {
    // The compiler would remove an allocation that nothing looks at.
    std::hint::black_box(zeros(bytes)).map(drop)
}
