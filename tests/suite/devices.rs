//! What executes a case, and the macro that makes a test for each of those.

use crate::support::{Runner, launch};
use attn_cases::Case;
use attn_cpu::{Cpu, Isa};
use attn_launch::{DeviceInfo, Error, Gpu, Status, Target};
use cubecl::client::Client;

/// A target and what runs it.
#[derive(Clone, Copy, Debug)]
pub enum On {
    /// The emulator, or a real card.
    Hip(Target),
    Cuda(Target),
    /// The portable target is compiled as WGSL.
    Wgpu(Target),
    Cpu(Isa),
}

impl On {
    /// A GPU.
    pub fn open(self) -> Gpu<Client> {
        self.open_with(|_| ())
    }

    /// Opens a GPU as `edit` describes it, to reach the plans of other GPUs.
    pub fn open_with(self, edit: impl FnOnce(&mut DeviceInfo)) -> Gpu<Client> {
        let (gpu, target) = match self {
            #[cfg(target_arch = "x86_64")]
            Self::Hip(target) => (Gpu::hip(0).unwrap(), target),
            #[cfg(not(target_arch = "x86_64"))]
            Self::Hip(target) => panic!("{target} on HIP needs an x86-64 host"),
            Self::Cuda(target) => (Gpu::cuda(0).unwrap(), target),
            Self::Wgpu(Target::Portable) => (Gpu::wgsl(0).unwrap(), Target::Portable),
            Self::Wgpu(target) => (Gpu::wgpu(0).unwrap(), target),
            Self::Cpu(_) => panic!("this test is for GPUs only"),
        };
        let mut device = gpu.device().clone();
        edit(&mut device);
        // SAFETY: the tests change only the number of multiprocessors, to a few, and widen the range of subgroups.
        unsafe { Gpu::described_as(gpu.executor().clone(), device) }.unwrap().with_target(target).unwrap()
    }

    pub fn runner(self) -> Box<dyn Runner> {
        self.runner_with(None)
    }

    /// With so many multiprocessors or threads, or else all.
    pub fn runner_with(self, width: Option<u32>) -> Box<dyn Runner> {
        let Self::Cpu(isa) = self else {
            return Box::new(
                self.open_with(|device| device.multiprocessors = width.unwrap_or(device.multiprocessors)),
            );
        };
        let pool = rayon::ThreadPoolBuilder::new().num_threads(width.unwrap_or(0) as usize).build().unwrap();
        Box::new((Cpu::new().with_isa(isa).unwrap(), pool))
    }
}

impl Runner for (Cpu, rayon::ThreadPool) {
    fn run(&self, case: &Case) -> Vec<Vec<u8>> {
        self.1
            .install(|| case.run_on_cpu(&self.0))
            .unwrap_or_else(|error| panic!("{error}\nin {:?}", case.operation))
    }
}

impl Runner for Gpu<Client> {
    fn run(&self, case: &Case) -> Vec<Vec<u8>> {
        run_guarded(case, self)
    }

    fn status(&self) -> Status {
        self.take_status().unwrap()
    }
}

/// Runs a case in a dirty workspace, and checks that its guard bytes and all inputs are as they were.
fn run_guarded(case: &Case, gpu: &Gpu<Client>) -> Vec<Vec<u8>> {
    const GUARD: usize = 256;
    let (buffers, mut guarded) = (case.upload(gpu).unwrap(), None);
    launch(&case.operation, gpu, &buffers, |bytes| {
        let whole = guarded.insert(gpu.upload(&vec![0xff; GUARD + bytes + GUARD]).unwrap());
        let end = whole.offset_end.unwrap_or(0) + GUARD as u64;
        let mut inner = whole.clone().offset_start(GUARD as u64);
        inner.offset_end = Some(end);
        inner
    });
    // A fault stays in the status, for the caller to judge.
    if let Err(error) = gpu.download(&gpu.upload(&[0; 4]).unwrap()) {
        assert!(matches!(error, Error::Reported(_)), "{error}");
    }
    if let Some(bytes) = guarded.map(|whole| gpu.download(&whole).unwrap()) {
        assert_eq!(
            [&bytes[..GUARD], &bytes[bytes.len() - GUARD..]],
            [[0xff; GUARD]; 2],
            "the workspace overflowed"
        );
    }
    let outputs: Vec<_> = case.operation.outputs().iter().map(|output| output.buffer).collect();
    // Reading back the gigabytes of the largest cases would take too long.
    for id in (0..buffers.len()).filter(|id| !outputs.contains(id) && case.bytes(id).len() < 1 << 30) {
        assert!(gpu.download(&buffers[id]).unwrap() == case.bytes(&id), "an input was written");
    }
    outputs.iter().map(|id| gpu.download(&buffers[*id]).unwrap()).collect()
}

/// Makes a test of each `name = function` for every target that executes, and of those after `[gpus]` for
/// CUDA's and HIP's alone. The function takes an [`On`].
macro_rules! on_every_target {
    ([gpus] $($name:ident = $body:expr;)*) => {
        on_every_target!(@ hip_portable, Hip(attn_launch::Target::Portable), [ignore = "needs the emulator: cargo xtask test"], $($name = $body;)*);
        on_every_target!(@ hip_gfx950, Hip(attn_launch::Target::Gfx950), [ignore = "needs the emulator: cargo xtask test"], $($name = $body;)*);
        on_every_target!(@ hip_gfx942, Hip(attn_launch::Target::Gfx942), [ignore = "needs the emulator: cargo xtask test"], $($name = $body;)*);
        on_every_target!(@ hip_rdna, Hip(attn_launch::Target::Rdna), [ignore = "needs the emulator: cargo xtask test"], $($name = $body;)*);
        on_every_target!(@ cuda_hopper, Cuda(attn_launch::Target::Hopper), [ignore = "needs an H100: cargo xtask pack"], $($name = $body;)*);
        on_every_target!(@ cuda_sm80, Cuda(attn_launch::Target::Sm80), [ignore = "needs an NVIDIA GPU: cargo xtask pack"], $($name = $body;)*);
    };
    ($($name:ident = $body:expr;)* $([gpus] $($gpu_name:ident = $gpu_body:expr;)*)?) => {
        on_every_target!([gpus] $($name = $body;)* $($($gpu_name = $gpu_body;)*)?);
        on_every_target!(@ wgpu_portable, Wgpu(attn_launch::Target::Portable), [ignore = "needs Vulkan: cargo xtask test"], $($name = $body;)*);
        on_every_target!(@ spirv_coopmat, Wgpu(attn_launch::Target::Coopmat), [ignore = "needs cooperative matrices: cargo xtask test"], $($name = $body;)*);
        on_every_target!(@ cpu_scalar, Cpu(attn_cpu::Isa::Scalar), [cfg(all())], $($name = $body;)*);
        on_every_target!(@ cpu_avx2, Cpu(attn_cpu::Isa::Avx2), [cfg(target_arch = "x86_64")], $($name = $body;)*);
        on_every_target!(@ cpu_neon, Cpu(attn_cpu::Isa::Neon), [cfg(target_arch = "aarch64")], $($name = $body;)*);
        on_every_target!(@ cpu_arm_bf16, Cpu(attn_cpu::Isa::NeonBf16), [ignore = "needs Arm's BF16: cargo xtask qemu"], $($name = $body;)*);
        on_every_target!(@ cpu_amx, Cpu(attn_cpu::Isa::Amx), [ignore = "needs AMX: cargo xtask test"], $($name = $body;)*);
        on_every_target!(@ cpu_avx512f, Cpu(attn_cpu::Isa::Avx512), [ignore = "needs AVX-512: cargo xtask test"], $($name = $body;)*);
        on_every_target!(@ cpu_avx512_bf16, Cpu(attn_cpu::Isa::Avx512Bf16), [ignore = "needs AVX-512 BF16: cargo xtask test"], $($name = $body;)*);
    };
    (@ $module:ident, $kind:ident($target:expr), [$condition:meta], $($name:ident = $body:expr;)*) => {
        mod $module {
            #[allow(unused_imports)]
            use super::*;
            $(
                #[test]
                #[$condition]
                fn $name() {
                    $body($crate::devices::On::$kind($target));
                }
            )*
        }
    };
}

/// Makes a test of each `name = function` for every target that a `Driver` serves. The function takes the target.
macro_rules! on_every_stream {
    (@ $module:ident, $target:ident, $needs:literal, $($name:ident = $body:expr;)*) => {
        mod $module {
            use super::*;
            $(
                #[test]
                #[ignore = $needs]
                fn $name() {
                    $body(Target::$target);
                }
            )*
        }
    };
    ($($tests:tt)*) => {
        on_every_stream!(@ cuda_hopper, Hopper, "needs an H100: cargo xtask pack", $($tests)*);
        on_every_stream!(@ cuda_sm80, Sm80, "needs an NVIDIA GPU: cargo xtask pack", $($tests)*);
        on_every_stream!(@ cuda_portable, Portable, "needs an NVIDIA GPU: cargo xtask pack", $($tests)*);
        on_every_stream!(@ hip_gfx950, Gfx950, "needs the emulator: cargo xtask test", $($tests)*);
        on_every_stream!(@ hip_gfx942, Gfx942, "needs the emulator: cargo xtask test", $($tests)*);
        on_every_stream!(@ hip_rdna, Rdna, "needs the emulator: cargo xtask test", $($tests)*);
    };
}
