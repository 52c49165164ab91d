//! The same planned launches through cudarc, with no CubeCL client.

use crate::support::{assert_reproduces, vectors};
use attn_launch::{CudaDriver, Gpu};

#[test]
#[ignore = "needs an NVIDIA GPU: cargo xtask pack"]
fn cuda_stream_reproduces_vectors() {
    let stream = cudarc::driver::CudaContext::new(0).unwrap().new_stream().unwrap();
    let gpu = Gpu::new(CudaDriver::new(stream).unwrap()).unwrap();
    let names = [
        "dense_prefill_d64",
        "paged_prefill_ragged",
        "rel_decode_bf16",
        "token_decode_mla",
        "mla_cache_write_nvfp4_edges",
    ];
    for (name, file) in names.into_iter().flat_map(vectors) {
        assert_reproduces(&name, &file, &file.case.run(&gpu).unwrap());
    }
    assert!(gpu.take_status().unwrap().is_ok());
}
