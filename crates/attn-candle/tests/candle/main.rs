//! The candle adapter, on the CPU and with the feature `cuda` on a GPU.

/// Makes a test of each function for each device.
macro_rules! on_each_device {
    ($($check:ident),*) => {
        mod cpu {$(
            #[test]
            fn $check() -> super::Result {
                super::$check(&candle_core::Device::Cpu)
            }
        )*}

        #[cfg(feature = "cuda")]
        mod cuda_device {$(
            #[test]
            #[ignore = "needs an NVIDIA GPU, or `cargo xtask test --full`"]
            fn $check() -> super::Result {
                super::$check(&candle_core::Device::new_cuda(0)?)
            }
        )*}
    };
}

mod flash;
#[cfg(feature = "cuda")]
mod gpu_only;
mod ops;
mod serving;
mod support;
mod threads;
