use super::OwnStream;
use super::code::Compiler;
use crate::executor::backend::Backend;
use attn_kernels::{Arch, CopyBlueprint, Dialect, Grain, Kernel, RowsType};
use attn_spec::{DType, Error, Result};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex};

/// A kernel that is quick to compile.
pub fn copy_kernel(arch: Arch, bytes: u32) -> Kernel {
    let rows =
        [false, true].map(|is_written| RowsType { dtype: DType::E4M3, grain: Grain::Words, is_written });
    Kernel::CopyPages(CopyBlueprint { arch, rows, piece: bytes })
}

/// Says that it has begun, and fails once it is told to.
struct Stuck(Sender<()>, Mutex<Receiver<()>>);

impl Compiler for Stuck {
    fn dialect(&self) -> Dialect {
        Dialect::HipByValue
    }

    fn identity(&self) -> String {
        "stuck".into()
    }

    fn compile(&self, _: &str) -> Result<Vec<u8>> {
        self.0.send(()).unwrap();
        let told = self.1.lock().unwrap().recv_timeout(std::time::Duration::from_secs(60));
        Err(Error::Device(format!("{told:?}")))
    }
}

#[test]
#[ignore = "needs the emulator: cargo xtask test"]
fn emulator_compiling_one_kernel_holds_up_no_other() {
    let arch = Arch::of(
        &attn_spec::DeviceInfo::new("", attn_spec::Chip::Amd("gfx950".into()), 1, 0),
        attn_spec::Target::Gfx950,
    );
    let [ready, slow] = [16, 8].map(|bytes| copy_kernel(arch, bytes));
    let mut driver = OwnStream::hip(0).unwrap().0.with_code_cache(None);
    driver.function(ready).unwrap();
    let ((begin, begun), (tell, told)) = (channel(), channel());
    Arc::get_mut(&mut driver.shared).unwrap().compiler = Box::new(Stuck(begin, told.into()));
    std::thread::scope(|scope| {
        let compiling = scope.spawn(|| driver.function(slow));
        begun.recv().unwrap();
        driver.function(ready).unwrap();
        tell.send(()).unwrap();
        assert_eq!(compiling.join().unwrap().unwrap_err(), Error::Device("Ok(())".into()));
    });
}

#[test]
#[ignore = "needs the emulator: cargo xtask test"]
fn emulator_mirror_follows_its_buffer_and_keeps_it() {
    let driver = OwnStream::hip(0).unwrap().0;
    let mirror = driver.watch(&driver.upload(&[0, 0, 0, 0, 0, 1]).unwrap()).unwrap();
    assert!(!mirror.is_raised());
    mirror.refresh().and_then(|()| driver.wait()).unwrap();
    assert!(std::thread::spawn(move || mirror.is_raised()).join().unwrap());
}
