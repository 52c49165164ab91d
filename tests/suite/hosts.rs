//! A `Driver` as a guest in a process that has its own libraries, current device and threads.
#![cfg(unix)]

use crate::errors::mistake;
use crate::generate;
use attn_launch::{Driver, Gpu, Mistake};
use cubecl_hip_sys as hip;
use cudarc::driver::{CudaContext, result::ctx};
use libloading::Library;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::ptr::{null_mut, without_provenance_mut};

pub fn emulator() -> PathBuf {
    Path::new(&std::env::var_os("ROCM_PATH").expect("ROCM_PATH names the emulator"))
        .join("lib/libamdhip64.so")
}

/// Runs `body` in a process of its own, in which the emulator is `libcuda` too. It gets a folder to write in.
fn alone(test: &str, body: impl FnOnce(&Path)) {
    if let Some(folder) = std::env::var_os("ATTN_TEST_ALONE") {
        return body(folder.as_ref());
    }
    let folder = tempfile::tempdir().unwrap();
    std::os::unix::fs::symlink(emulator(), folder.path().join("libcuda.so")).unwrap();
    let output = Command::new(std::env::current_exe().unwrap())
        .args(["--ignored", "--exact", &format!("hosts::{test}")])
        .envs(["ATTN_TEST_ALONE", "LD_LIBRARY_PATH"].map(|variable| (variable, folder.path())))
        .env("ATTN_EMULATOR_CUDA", "90 13000")
        .output()
        .unwrap();
    let report = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    assert!(report.contains("ok. 1 passed"), "{report}");
}

fn open(driver: attn_launch::Result<Driver>) -> Gpu<Driver> {
    Gpu::new(driver.unwrap().with_code_cache(None)).unwrap()
}

pub fn open_at(path: &Path) -> Library {
    // SAFETY: it is the emulator, which does nothing when it is loaded.
    unsafe { Library::new(path) }.unwrap()
}

/// How often this copy of the emulator has been asked to wait for a whole device.
fn device_waits(emulator: &Library) -> i32 {
    // SAFETY: that is the function's type.
    unsafe { emulator.get::<extern "C" fn() -> i32>("emulator_device_waits") }.unwrap()()
}

/// Makes a call on the per-thread stream from a new thread, which must first wait for this thread's.
fn change_threads(gpu: &Gpu<Driver>) {
    std::thread::scope(|scope| _ = scope.spawn(|| (0..2).for_each(|_| drop(gpu.upload(&[0]).unwrap()))));
}

#[test]
#[ignore = "needs the emulator: cargo xtask test"]
fn emulator_per_thread_streams_stay_in_order() {
    alone("emulator_per_thread_streams_stay_in_order", |_| {
        let (emulator, _current) = (open_at(&emulator()), CudaContext::new(0).unwrap());
        for driver in [Driver::from_hip, Driver::from_cuda] {
            let before = device_waits(&emulator);
            // SAFETY: the per-thread stream always exists, and the context outlives the driver.
            let gpu = open(unsafe { driver(without_provenance_mut(2)) });
            change_threads(&gpu);
            assert_eq!(device_waits(&emulator), before + 1);
        }
    });
}

#[test]
#[ignore = "needs the emulator: cargo xtask test"]
fn emulator_that_the_host_has_loaded_is_the_one_used() {
    alone("emulator_that_the_host_has_loaded_is_the_one_used", |folder| {
        let bundled = folder.join("libamdhip64-0a1b2c3d.so.6");
        std::fs::copy(emulator(), &bundled).unwrap();
        let bundled = open_at(&bundled);
        // SAFETY: the per-thread stream always exists.
        change_threads(&open(unsafe { Driver::from_hip(without_provenance_mut(2)) }));
        assert_eq!([&bundled, &open_at(&emulator())].map(|copy| device_waits(copy) > 0), [true, false]);
    });
}

#[test]
#[ignore = "needs NVRTC and the emulator: cargo xtask test"]
fn toolkit_gpu_takes_cudarc_streams_of_its_context() {
    alone("toolkit_gpu_takes_cudarc_streams_of_its_context", |_| {
        let [first, other] = [0, 1].map(|index| CudaContext::new(index).unwrap().new_stream().unwrap());
        let (gpu, second) = (open(Driver::from_cudarc(first.clone())), first.context().new_stream().unwrap());
        let (side, slice) = (gpu.on_cudarc(&second).unwrap(), second.alloc_zeros::<u8>(16).unwrap());
        assert_eq!(mistake(gpu.on_cudarc(&other)), ("stream".into(), Mistake::Foreign));
        assert_eq!(mistake(gpu.executor().lend(&slice)), ("slice".into(), Mistake::Foreign));

        let loan = side.executor().lend(&slice).unwrap();
        assert_eq!(side.download(&loan).unwrap(), [0; 16]);
        assert_eq!(mistake(gpu.download(&loan)), ("buffer".into(), Mistake::Foreign));
        assert_eq!(mistake(loan.try_clone()), ("buffer".into(), Mistake::Value));
        assert_eq!(side.follow(&gpu), Ok(()));
    });
}

/// Compiles, launches and drops, while `current` must go on giving what it gives now.
fn assert_keeps<T: PartialEq + std::fmt::Debug>(gpu: Gpu<Driver>, current: impl Fn() -> T) {
    let before = current();
    generate::append(0).run(&gpu).unwrap();
    assert_eq!(current(), before, "after a call");
    drop(gpu);
    assert_eq!(current(), before, "after a drop");
}

#[test]
#[ignore = "needs the emulator: cargo xtask test"]
fn emulator_keeps_the_threads_device() {
    // SAFETY: the null stream always exists, the emulator has two devices, and the number outlives its call.
    unsafe {
        let gpu = open(Driver::from_hip(null_mut()));
        assert_eq!(hip::hipSetDevice(1), 0);
        assert_keeps(gpu, || {
            let mut device = 0;
            (hip::hipGetDevice(&mut device), device)
        });
    }
}

#[test]
#[ignore = "needs NVRTC and the emulator: cargo xtask test"]
fn toolkit_keeps_the_threads_context() {
    alone("toolkit_keeps_the_threads_context", |_| {
        let stream = CudaContext::new(0).unwrap().new_stream().unwrap();
        let (mut slice, other) = (stream.alloc_zeros::<u8>(16).unwrap(), CudaContext::new(1).unwrap());
        let gpu = open(Driver::from_cudarc(stream.clone()));
        drop(gpu.executor().lend_mut(&mut slice).unwrap());
        assert_eq!(ctx::get_current().unwrap(), Some(other.cu_ctx()));
        drop((slice, stream));
        other.bind_to_thread().unwrap();
        assert_keeps(gpu, ctx::get_current);

        let gpu = open(Driver::from_cudarc(other.default_stream()));
        std::thread::spawn(|| assert_keeps(gpu, ctx::get_current)).join().unwrap();
    });
}
