//! NVRTC and HIPRTC.

use super::code::Compiler;
use super::library::{CUDA, Library, ROCM, text};
use crate::executor::backend::device_error;
use crate::executor::versions::{Version, require_loadable, unknown_chip, usable_capability};
use attn_kernels::Dialect;
use attn_spec::{Error, Lack, Result};
use std::ffi::{CString, c_char};

static NVRTC: Library = Library {
    title: "NVRTC",
    stem: "libnvrtc",
    prefix: "nvrtc",
    error_name: None,
    files: &["libnvrtc.so", "libnvrtc.so.13", "libnvrtc.so.12", "nvrtc64_130_0.dll", "nvrtc64_120_0.dll"],
    toolkit: &CUDA,
};

static HIPRTC: Library = Library {
    title: "HIPRTC",
    stem: "libhiprtc",
    prefix: "hiprtc",
    error_name: None,
    files: &["libhiprtc.so", "libhiprtc.so.7", "libhiprtc.so.6", "hiprtc.dll"],
    toolkit: &ROCM,
};

functions! {
    struct Rtc {
        fn create(
            program: &mut usize, source: *const c_char, name: usize, header_count: i32, headers: usize, names: usize
        ) = nvrtcCreateProgram | hiprtcCreateProgram;
        fn build(program: usize, count: i32, options: *mut *const c_char) = nvrtcCompileProgram | hiprtcCompileProgram;
        fn destroy(program: &mut usize) = nvrtcDestroyProgram | hiprtcDestroyProgram;
        fn log_size(program: usize, bytes: &mut usize) = nvrtcGetProgramLogSize | hiprtcGetProgramLogSize;
        fn log(program: usize, log: *mut u8) = nvrtcGetProgramLog | hiprtcGetProgramLog;
        fn code_size(program: usize, bytes: &mut usize) = nvrtcGetCUBINSize | hiprtcGetCodeSize;
        fn code(program: usize, code: *mut u8) = nvrtcGetCUBIN | hiprtcGetCode;
        fn ptx_size(program: usize, bytes: &mut usize) = nvrtcGetPTXSize;
        fn ptx(program: usize, ptx: *mut u8) = nvrtcGetPTX;
        fn version(major: &mut i32, minor: &mut i32) = nvrtcVersion;
        fn chip_count(count: &mut i32) = nvrtcGetNumSupportedArchs;
        fn chips(capabilities: *mut u32) = nvrtcGetSupportedArchs;
    }
}

/// What a program gives: the function for its size, and the one that copies it.
type Product =
    (unsafe fn(&Rtc, usize, &mut usize) -> Result<()>, unsafe fn(&Rtc, usize, *mut u8) -> Result<()>);

const LOG: Product = (Rtc::log_size, Rtc::log);
const MACHINE_CODE: Product = (Rtc::code_size, Rtc::code);
const PTX: Product = (Rtc::ptx_size, Rtc::ptx);

impl Rtc {
    fn compile(&self, source: &str, options: &[String], product: Product) -> Result<Vec<u8>> {
        let c_string = |text: &str| CString::new(text).map_err(device_error);
        let options = options.iter().map(|option| c_string(option)).collect::<Result<Vec<_>>>()?;
        let mut pointers = Vec::from_iter(options.iter().map(|option| option.as_ptr()));
        let (source, mut program) = (c_string(source)?, 0);
        // SAFETY: the strings and the program live until the end of this block, and each buffer has the size that
        // the program reports, and a zero more.
        unsafe {
            self.create(&mut program, source.as_ptr(), 0, 0, 0, 0)?;
            let fetch = |(size, copy): Product| {
                let mut bytes = 0;
                size(self, program, &mut bytes)?;
                let mut contents = vec![0; bytes + 1];
                copy(self, program, contents.as_mut_ptr()).map(|()| contents)
            };
            let code = match self.build(program, pointers.len() as i32, pointers.as_mut_ptr()) {
                Err(Error::Device(cause)) => {
                    Err(device_error(format!("{cause}: {}", text(&fetch(LOG).unwrap_or_default()))))
                }
                built => built.and_then(|()| fetch(product)),
            };
            self.destroy(&mut program).and(code)
        }
    }
}

/// NVRTC for a chip.
pub struct Nvrtc {
    rtc: Rtc,
    version: Version,
    /// What kernels may take the chip for.
    pub capability: u32,
    /// The newest architecture that NVRTC knows, if the chip is newer still. The driver finishes PTX for that.
    older: Option<u32>,
}

impl Nvrtc {
    /// The first copy that suits the chip and the driver, or what is wrong with the first of all.
    pub fn find(capability: u32, driver: Version) -> Result<Self> {
        let mut copies = NVRTC.copies().map(|copy| Self::new(Rtc::new(copy), capability, driver));
        copies
            .next()
            .ok_or_else(|| NVRTC.missing())?
            .or_else(|fault| copies.find_map(Result::ok).ok_or(fault))
    }

    fn new(rtc: Rtc, capability: u32, driver: Version) -> Result<Self> {
        let (mut major, mut minor, mut count) = (0, 0, 0);
        // SAFETY: it only writes the numbers.
        unsafe { rtc.version(&mut major, &mut minor) }?;
        let version = Version(major, minor).supported("NVRTC")?;
        // SAFETY: the list has the length that NVRTC asks for.
        let known = unsafe {
            rtc.chip_count(&mut count)?;
            let mut known = vec![0; count as usize];
            rtc.chips(known.as_mut_ptr()).map(|()| known)?
        };
        let capability = usable_capability(capability, version);
        let nearest = known.into_iter().filter(|known| *known <= capability).max();
        let nearest = nearest.ok_or_else(|| unknown_chip(capability, version))?;
        let older = (nearest < capability).then_some(nearest);
        require_loadable(version, driver, older.is_some())?;
        // NVRTC looks for this on the loader's path, where it need not be itself.
        NVRTC.load_companion(&format!("libnvrtc-builtins.so.{version}"));
        Ok(Self { rtc, version, capability, older })
    }

    fn architecture(&self) -> String {
        match (self.older, self.capability) {
            (Some(older), _) => format!("--gpu-architecture=compute_{older}"),
            (None, 90) => "--gpu-architecture=sm_90a".into(),
            (None, capability) => format!("--gpu-architecture=sm_{capability}"),
        }
    }
}

impl Compiler for Nvrtc {
    fn dialect(&self) -> Dialect {
        Dialect::Cuda
    }

    fn identity(&self) -> String {
        format!("NVRTC {} {}", self.version, self.architecture())
    }

    fn compile(&self, source: &str) -> Result<Vec<u8>> {
        self.rtc.compile(
            source,
            &[self.architecture()],
            if self.older.is_some() { PTX } else { MACHINE_CODE },
        )
    }
}

/// HIPRTC for a chip.
pub struct Hiprtc {
    rtc: Rtc,
    /// With its features.
    chip: String,
    /// The runtime's: HIPRTC's own stays the same from one release of ROCm to the next.
    version: i32,
}

impl Hiprtc {
    pub fn find(chip: String, version: i32) -> Result<Self> {
        Ok(Self { rtc: Rtc::new(HIPRTC.open()?), chip, version })
    }

    /// Without a chip HIPRTC would ask a runtime of its own choosing for the current device.
    fn options(&self) -> [String; 3] {
        ["--std=c++17".into(), "-O3".into(), format!("--gpu-architecture={}", self.chip)]
    }
}

impl Compiler for Hiprtc {
    fn dialect(&self) -> Dialect {
        Dialect::HipByValue
    }

    fn identity(&self) -> String {
        format!("HIP {} {:?}", self.version, self.options())
    }

    fn compile(&self, source: &str) -> Result<Vec<u8>> {
        let major = self.version / 10_000_000;
        self.rtc.compile(source, &self.options(), MACHINE_CODE).map_err(|error| {
            if major >= 7 || !self.chip.starts_with("gfx950") {
                return error;
            }
            Error::Unsupported(Lack::Version(format!(
                "ROCm {major} cannot compile for gfx950: 7 or later is needed ({error})"
            )))
        })
    }
}

#[test]
#[ignore = "needs NVRTC: cargo xtask test"]
fn toolkit_compiles_to_machine_code_or_says_why_not() {
    let nvrtc = |capability| Nvrtc::find(capability, Version(13, 0)).unwrap();
    let arch = attn_kernels::Arch::of(
        &attn_spec::DeviceInfo::new("", attn_spec::Chip::Nvidia(90), 1, 0),
        attn_spec::Target::Hopper,
    );
    let source = attn_kernels::Kernel::Plan(attn_kernels::PlanBlueprint { arch, is_general: false })
        .source(Dialect::Cuda)
        .unwrap()
        .text;
    assert!(nvrtc(90).compile(&source).unwrap().starts_with(b"\x7fELF"));
    assert!(nvrtc(90).compile("nonsense").unwrap_err().to_string().contains("error:"));
    assert_ne!(nvrtc(90).identity(), nvrtc(80).identity());
}
