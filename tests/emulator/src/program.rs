//! Compiling a kernel into a host library, and loading it. A program's "code" is that library's path.

use crate::chip::{Chip, H100, amd};
use crate::machine_code::{self, Interpreted};
use crate::{SUCCESS, names, translate};
use libloading::Library;
use std::ffi::{CStr, CString, c_char, c_void};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::PathBuf;
use std::process::Command;
use std::sync::Mutex;
use std::{env, fs, io};

const COMPILER: &str = "clang++-22";
// Contraction and x86's bf16 conversions, which flush subnormals, would make results depend on the host.
const FLAGS: &str = "-x c++ -std=c++20 -O1 -march=native -mno-avx512bf16 -mno-avxneconvert -ffp-contract=off \
                     -fno-strict-aliasing -fPIC -shared -w";
const COMPILATION_FAILED: i32 = 6;
const INVALID_IMAGE: i32 = 200;

pub type Entry = unsafe extern "C" fn(
    grid: *const [u32; 3],
    threads: u32,
    shared_bytes: u32,
    arguments: *const *mut c_void,
);

pub enum Code {
    Host(Entry),
    Machine(Mutex<Interpreted>),
}

/// A module has one kernel, so this is the handle of both.
pub struct Function {
    pub code: Code,
    pub argument_bytes: Vec<usize>,
}

pub struct Program {
    source: String,
    chip: &'static Chip,
    log: CString,
    code: CString,
}

/// Compiles into the `cache` folder of `ROCM_PATH`, unless the same source is already there.
fn compile(source: &str, chip: &Chip) -> io::Result<PathBuf> {
    let (source, flags, extension) = if machine_code::is_chosen() {
        (machine_code::to_chip(source), machine_code::FLAGS, machine_code::EXTENSION)
    } else {
        (translate::to_host(source, chip), FLAGS, "so")
    };
    let source = source.map_err(io::Error::other)?;
    let mut hasher = DefaultHasher::new();
    (COMPILER, flags, names::renumbered(&source)).hash(&mut hasher);
    let cache = env::var_os("ROCM_PATH").map_or_else(env::temp_dir, PathBuf::from).join("cache");
    let library = cache.join(format!("{:016x}.{extension}", hasher.finish()));
    if !library.exists() {
        fs::create_dir_all(&cache)?;
        let scratch = tempfile::tempdir_in(&cache)?;
        let (input, output) = (scratch.path().join("kernel.cpp"), scratch.path().join("kernel.so"));
        fs::write(&input, source)?;
        let compiled =
            Command::new(COMPILER).args(flags.split(' ')).arg(&input).arg("-o").arg(&output).output()?;
        if !compiled.status.success() {
            return Err(io::Error::other(String::from_utf8_lossy(&compiled.stderr).into_owned()));
        }
        fs::rename(output, &library)?;
    }
    Ok(library)
}

/// `source` must be a C string.
unsafe fn create(source: *const c_char, chip: &'static Chip) -> *mut Program {
    // SAFETY: the caller vouches for it.
    let source = unsafe { CStr::from_ptr(source) }.to_string_lossy().into_owned();
    Box::into_raw(Box::new(Program { source, chip, log: CString::default(), code: CString::default() }))
}

/// `out` must have room for `text` and its zero.
unsafe fn copy(text: &CStr, out: *mut c_char) -> i32 {
    // SAFETY: the caller vouches for the room.
    unsafe { out.copy_from(text.as_ptr(), text.count_bytes() + 1) };
    SUCCESS
}

fn interpreted(path: &str) -> Function {
    let kernel = Interpreted::load(path.as_ref()).unwrap_or_else(|error| machine_code::fail(&error));
    let mut argument_bytes = vec![size_of::<usize>(); kernel.elements.len()];
    argument_bytes.push(if kernel.is_by_value { kernel.info_bytes } else { size_of::<usize>() });
    Function { argument_bytes, code: Code::Machine(Mutex::new(kernel)) }
}

/// `path` must be one that [`compile`] gave.
pub unsafe fn load(path: &str, out: &mut Option<&'static Function>) -> i32 {
    // SAFETY: the symbols of such a library have these types, and it is never unloaded.
    let on_host = || unsafe {
        let library = Box::leak(Box::new(Library::new(path).ok()?));
        let sizes = *library.get::<*const usize>("emulator_argument_bytes").ok()?;
        let argument_bytes = (0..).map(|n| sizes.add(n).read()).take_while(|bytes| *bytes > 0).collect();
        Some(Function { code: Code::Host(*library.get("emulator_entry").ok()?), argument_bytes })
    };
    let function = if machine_code::is_chosen() { Some(interpreted(path)) } else { on_host() };
    *out = function.map(|function| &*Box::leak(Box::new(function)));
    out.map_or(INVALID_IMAGE, |_| SUCCESS)
}

export! {
    [hiprtcCreateProgram](out: &mut *mut Program, source: *const c_char) {
        // SAFETY: the caller passes a C string.
        *out = unsafe { create(source, amd()) };
        SUCCESS
    }
    [nvrtcCreateProgram](out: &mut *mut Program, source: *const c_char) {
        // SAFETY: the caller passes a C string.
        *out = unsafe { create(source, &H100) };
        SUCCESS
    }
    [hiprtcDestroyProgram, nvrtcDestroyProgram](program: &mut Option<Box<Program>>) {
        *program = None;
        SUCCESS
    }
    [hiprtcCompileProgram, nvrtcCompileProgram](program: &mut Program) {
        let c_string = |text: String| CString::new(text).unwrap_or_default();
        match compile(&program.source, program.chip) {
            Ok(library) => program.code = c_string(library.display().to_string()),
            Err(error) => program.log = c_string(format!("{COMPILER}: {error}")),
        }
        if program.code.is_empty() { COMPILATION_FAILED } else { SUCCESS }
    }
    [hiprtcGetProgramLogSize, nvrtcGetProgramLogSize](program: &Program, out: &mut usize) {
        *out = program.log.count_bytes() + 1;
        SUCCESS
    }
    [hiprtcGetCodeSize, nvrtcGetCUBINSize, nvrtcGetPTXSize](program: &Program, out: &mut usize) {
        *out = program.code.count_bytes() + 1;
        SUCCESS
    }
    [hiprtcGetProgramLog, nvrtcGetProgramLog](program: &Program, out: *mut c_char) {
        // SAFETY: the caller passes room for as many bytes as it was told.
        unsafe { copy(&program.log, out) }
    }
    [hiprtcGetCode, nvrtcGetCUBIN, nvrtcGetPTX](program: &Program, out: *mut c_char) {
        // SAFETY: the caller passes room for as many bytes as it was told.
        unsafe { copy(&program.code, out) }
    }
    [hipModuleLoadData](out: &mut Option<&'static Function>, code: *const c_char) {
        // SAFETY: the caller passes the code that it was given.
        unsafe { load(&CStr::from_ptr(code).to_string_lossy(), out) }
    }
    [hipModuleGetFunction, cuModuleGetFunction](out: &mut usize, module: usize) {
        *out = module;
        SUCCESS
    }
}
