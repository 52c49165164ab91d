//! Finding the vendors' libraries at run time, and calling them, so that a build depends on no toolkit.

use attn_spec::{Error, Lack, Result};
use std::ffi::{CStr, c_char};
use std::path::{Path, PathBuf};

/// `CUDA_ERROR_OUT_OF_MEMORY` and `hipErrorOutOfMemory`.
const OUT_OF_MEMORY: i32 = 2;

/// A library of CUDA or ROCm.
pub struct Library {
    pub title: &'static str,
    /// What its files' names start with.
    pub stem: &'static str,
    /// What its functions' names start with.
    pub prefix: &'static str,
    /// The function that names a status, with the signature of `cuGetErrorName`.
    pub error_name: Option<&'static str>,
    pub files: &'static [&'static str],
    pub toolkit: &'static Toolkit,
}

pub struct Toolkit {
    /// The oldest release that has all that we call.
    pub oldest: &'static str,
    /// The stem of its runtime, beside which its other libraries lie.
    pub runtime: Option<&'static str>,
    /// The variables that may name its folder.
    pub variables: &'static [&'static str],
    /// Its folder if none does.
    pub usual_folder: Option<&'static str>,
}

pub static CUDA: Toolkit = Toolkit {
    oldest: "CUDA 12",
    runtime: Some("libcudart"),
    variables: &["CUDA_PATH", "CUDA_HOME"],
    usual_folder: Some("/usr/local/cuda"),
};

pub static ROCM: Toolkit = Toolkit {
    oldest: "ROCm 6",
    runtime: Some("libamdhip64"),
    variables: &["ROCM_PATH", "HIP_PATH"],
    usual_folder: Some("/opt/rocm"),
};

/// A library that stays in the process for good.
#[derive(Clone, Copy)]
pub struct Opened {
    library: &'static Library,
    handle: &'static libloading::Library,
}

/// The paths by which the process has loaded its libraries.
#[cfg(target_os = "linux")]
fn loaded_paths() -> Vec<PathBuf> {
    use findshlibs::{SharedLibrary, TargetSharedLibrary};
    let mut paths = Vec::new();
    TargetSharedLibrary::each(|library| paths.push(library.name().into()));
    paths
}

/// Windows gives a loaded library to whoever asks for its name.
#[cfg(not(target_os = "linux"))]
fn loaded_paths() -> Vec<PathBuf> {
    Vec::new()
}

/// Whether a file is `STEM.so`, with any version, or with the hash that a Python wheel adds.
fn has_stem(path: &Path, stem: &str) -> bool {
    let tag = path.file_name().and_then(|name| Some(name.to_str()?.strip_prefix(stem)?.split_once(".so")?.0));
    let is_hash = |hash: &str| hash.bytes().all(|digit| digit.is_ascii_hexdigit());
    tag.is_some_and(|tag| tag.is_empty() || tag.strip_prefix('-').is_some_and(is_hash))
}

fn loaded(stem: &str) -> impl Iterator<Item = PathBuf> {
    loaded_paths().into_iter().filter(move |path| has_stem(path, stem))
}

fn load(path: &Path) -> Option<&'static libloading::Library> {
    // SAFETY: the vendors' libraries may be loaded at any time, and this one is never unloaded.
    unsafe { libloading::Library::new(path) }.ok().map(|handle| &*Box::leak(Box::new(handle)))
}

impl Library {
    /// Its copies, best first. Those that are in the process lead, since the caller's handles mean nothing to another.
    pub fn copies(&'static self) -> impl Iterator<Item = Opened> {
        let Toolkit { runtime, variables, usual_folder, .. } = self.toolkit;
        let inside = |root: PathBuf| ["lib64", "lib", "bin", ""].map(|folder| root.join(folder));
        let beside = runtime.iter().flat_map(|stem| loaded(stem)).map(|path| path.with_file_name(""));
        let named = variables.iter().filter_map(std::env::var_os).filter(|root| !root.is_empty());
        let usual_folder = usual_folder.filter(|_| named.clone().next().is_none());
        // A bare name is looked up on the loader's path.
        let folders = beside
            .chain(named.map(PathBuf::from).flat_map(inside))
            .chain([PathBuf::new()])
            .chain(usual_folder.map(PathBuf::from).into_iter().flat_map(inside));
        let files = folders.flat_map(|folder| self.files.iter().map(move |file| folder.join(file)));
        loaded(self.stem)
            .chain(files)
            .filter_map(move |path| Some(Opened { library: self, handle: load(&path)? }))
    }

    pub fn open(&'static self) -> Result<Opened> {
        self.copies().next().ok_or_else(|| self.missing())
    }

    pub fn missing(&self) -> Error {
        let Self { title, stem, toolkit: Toolkit { oldest, variables, .. }, .. } = self;
        let remedy = variables.first().map(|variable| format!("; set {variable}")).unwrap_or_default();
        Error::Unsupported(Lack::Library(format!(
            "no {title}: {stem}.so of {oldest} or later was not found{remedy}"
        )))
    }

    /// Loads a file that lies beside this library, which will then find it by name.
    pub fn load_companion(&self, file: &str) {
        loaded(self.stem).find_map(|path| load(&path.with_file_name(file)));
    }
}

impl Opened {
    /// The last of this vendor's `names`, and the first such function that the library has. `F` must be their type.
    pub unsafe fn function<F: Copy>(&self, names: &[&'static str]) -> (&'static str, Option<F>) {
        let mut names = names.iter().copied().filter(|name| name.starts_with(self.library.prefix));
        // SAFETY: the caller vouches for the type, and the library is never unloaded.
        let function = names.clone().find_map(|name| unsafe { self.handle.get::<F>(name) }.ok());
        (names.next_back().unwrap_or_default(), function.map(|function| *function))
    }

    pub fn lacks(&self, function: &str) -> Error {
        let Library { title, toolkit: Toolkit { oldest, .. }, .. } = self.library;
        Error::Unsupported(Lack::Version(format!(
            "this {title} lacks {function}: {oldest} or later is needed"
        )))
    }

    pub fn failure(&self, function: &str, status: i32) -> Error {
        type ErrorName = unsafe extern "C" fn(i32, &mut *const c_char) -> i32;
        // SAFETY: that is the function's type, and where it succeeds it gives a C string that lasts.
        let name = self.library.error_name.and_then(|error_name| unsafe {
            let mut name = std::ptr::null();
            let is_named = self.function::<ErrorName>(&[error_name]).1?(status, &mut name) == 0;
            (is_named && !name.is_null()).then(|| format!(", {}", CStr::from_ptr(name).to_string_lossy()))
        });
        let cause = format!("{function} gave error {status}{}", name.unwrap_or_default());
        // The compilers, which name no status, number theirs otherwise.
        let is_out_of_memory = self.library.error_name.is_some() && status == OUT_OF_MEMORY;
        if is_out_of_memory { Error::OutOfMemory(cause) } else { Error::Device(cause) }
    }
}

/// The text in a C array.
pub fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes.split(|byte| *byte == 0).next().unwrap_or_default()).into()
}

/// Declares C functions that return a status, as methods that return an error. One that CUDA and HIP share has all
/// its names. Handles are numbers, which threads may share.
macro_rules! functions {
    ($(#[$doc:meta])* struct $table:ident {
        $(fn $method:ident($($argument:ident: $type:ty),*) = $($name:ident)|+;)*
    }) => {
        $(#[$doc])*
        pub struct $table {
            opened: super::library::Opened,
            $($method: (&'static str, Option<unsafe extern "C" fn($($type),*) -> i32>),)*
        }

        #[allow(clippy::too_many_arguments)]
        impl $table {
            fn new(opened: super::library::Opened) -> Self {
                // SAFETY: each declaration has the signature that the vendor's header gives.
                unsafe { Self { opened, $($method: opened.function(&[$(stringify!($name)),+]),)* } }
            }

            $(unsafe fn $method(&self, $($argument: $type),*) -> attn_spec::Result<()> {
                let (name, function) = self.$method;
                let function = function.ok_or_else(|| self.opened.lacks(name))?;
                // SAFETY: the caller keeps the function's contract.
                let status = unsafe { function($($argument),*) };
                if status == 0 { Ok(()) } else { Err(self.opened.failure(name, status)) }
            })*
        }
    };
}

#[test]
fn a_library_is_known_under_any_version_or_hash() {
    let is_nvrtc = |name| has_stem(&Path::new("lib").join(name), "libnvrtc");
    assert!(["libnvrtc.so", "libnvrtc.so.12.8.93", "libnvrtc-672ee683.so.12"].into_iter().all(is_nvrtc));
    assert!(!["libnvrtc-builtins.so.12.8", "libnvrtcx.so", "libnvrtc_static.a"].into_iter().any(is_nvrtc));
}
