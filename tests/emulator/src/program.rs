//! Compiling a kernel into a host library, and loading it. A program's "code" is that library's path.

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
    pub arguments: usize,
    /// The size of the last argument, unless that is an address like the others.
    pub value_bytes: usize,
}

pub struct Program {
    source: String,
    log: CString,
    code: CString,
}

/// Compiles into the `cache` folder of `ROCM_PATH`, unless the same source is already there.
fn compile(source: &str) -> io::Result<PathBuf> {
    let (source, flags, extension) = if machine_code::is_chosen() {
        (machine_code::to_chip(source), machine_code::FLAGS, machine_code::EXTENSION)
    } else {
        (translate::to_host(source), FLAGS, "so")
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

#[unsafe(no_mangle)]
pub unsafe extern "C" fn hiprtcCreateProgram(out: *mut *mut Program, source: *const c_char) -> i32 {
    // SAFETY: the caller passes a C string, and room for the handle.
    unsafe {
        let source = CStr::from_ptr(source).to_string_lossy().into_owned();
        out.write(Box::into_raw(Box::new(Program {
            source,
            log: CString::default(),
            code: CString::default(),
        })));
    }
    SUCCESS
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn hiprtcDestroyProgram(program: *mut *mut Program) -> i32 {
    // SAFETY: the handle is one that `hiprtcCreateProgram` boxed, and is not used again.
    drop(unsafe { Box::from_raw(program.read()) });
    SUCCESS
}

#[unsafe(no_mangle)]
pub extern "C" fn hiprtcCompileProgram(program: &mut Program) -> i32 {
    let c_string = |text: String| CString::new(text).unwrap_or_default();
    match compile(&program.source) {
        Ok(library) => program.code = c_string(library.display().to_string()),
        Err(error) => program.log = c_string(format!("{COMPILER}: {error}")),
    }
    if program.code.is_empty() { COMPILATION_FAILED } else { SUCCESS }
}

macro_rules! getters {
    ($($field:ident: $size:ident, $get:ident;)*) => {$(
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $size(program: &Program, out: *mut usize) -> i32 {
            // SAFETY: the caller passes room for the size.
            unsafe { out.write(program.$field.count_bytes() + 1) };
            SUCCESS
        }

        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $get(program: &Program, out: *mut c_char) -> i32 {
            // SAFETY: the caller passes room for as many bytes as it was told.
            unsafe { out.copy_from(program.$field.as_ptr(), program.$field.count_bytes() + 1) };
            SUCCESS
        }
    )*};
}

getters! {
    log: hiprtcGetProgramLogSize, hiprtcGetProgramLog;
    code: hiprtcGetCodeSize, hiprtcGetCode;
}

fn interpreted(path: &str) -> Function {
    let kernel = Interpreted::load(path.as_ref()).unwrap_or_else(|error| machine_code::fail(&error));
    Function {
        arguments: kernel.elements.len() + 1,
        value_bytes: if kernel.is_by_value { kernel.info_bytes } else { 0 },
        code: Code::Machine(Mutex::new(kernel)),
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn hipModuleLoadData(out: *mut &'static Function, code: *const c_char) -> i32 {
    if machine_code::is_chosen() {
        // SAFETY: `code` is the path that `compile` gave, and the caller passes room for the handle.
        unsafe { out.write(Box::leak(Box::new(interpreted(&CStr::from_ptr(code).to_string_lossy())))) };
        return SUCCESS;
    }
    // SAFETY: `code` is the path of a library that `compile` made, whose symbols have these types. The
    // library is never unloaded, and the caller passes room for the handle.
    let loaded = unsafe {
        Library::new(&*CStr::from_ptr(code).to_string_lossy()).and_then(|library| {
            let library = Box::leak(Box::new(library));
            let arguments = library.get::<*const usize>("emulator_arguments")?.read();
            let value_bytes = library.get::<*const usize>("emulator_value_bytes")?.read();
            out.write(Box::leak(Box::new(Function {
                code: Code::Host(*library.get("emulator_entry")?),
                arguments,
                value_bytes,
            })));
            Ok(())
        })
    };
    loaded.map_or(INVALID_IMAGE, |()| SUCCESS)
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn hipModuleGetFunction(out: *mut &'static Function, module: &'static Function) -> i32 {
    // SAFETY: the caller passes room for the handle.
    unsafe { out.write(module) };
    SUCCESS
}
