//! The same planned launches through cudarc, with no CubeCL client. Here each buffer is an allocation of its
//! own, so a sanitizer sees any access outside one.

use crate::support::{assert_reproduces, vectors};
use attn_launch::{CudaDriver, Gpu, Target};

fn reproduce(prefix: &str, target: Target) {
    let stream = cudarc::driver::CudaContext::new(0).unwrap().new_stream().unwrap();
    let gpu = Gpu::new(CudaDriver::new(stream).unwrap()).unwrap().with_target(target).unwrap();
    for (name, file) in vectors(prefix) {
        assert_reproduces(&name, &file, &file.case.run(&gpu).unwrap());
    }
    assert!(gpu.take_status().unwrap().is_ok());
}

macro_rules! operations {
    ($($module:ident = $target:ident),*) => {$(
        mod $module {
            operations!(@ $target, dense_prefill, paged_prefill, rel_decode, token_decode, mla_cache_write);
        }
    )*};
    (@ $target:ident, $($operation:ident),*) => {$(
        #[test]
        #[ignore = "needs an H100: cargo xtask pack"]
        fn $operation() {
            super::reproduce(stringify!($operation), super::Target::$target);
        }
    )*};
}

operations!(cuda_hopper = Hopper, cuda_sm80 = Sm80);
