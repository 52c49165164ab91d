//! With `ATTN_EMULATOR_MACHINE_CODE`, kernels are compiled for a gfx950 instead, and their instructions interpreted.

use crate::translate;
use anyhow::{Context, Result, ensure};
use attn_isa::code::{Listing, disassemble};
use attn_isa::run::{Grid, Kernel};
use std::ops::Range;
use std::path::Path;
use std::{env, fs};

pub const FLAGS: &str = "-x hip --offload-arch=gfx950 --offload-device-only --no-gpu-bundle-output -nogpuinc \
                         -nogpulib -std=c++17 -O3";
pub const EXTENSION: &str = "hsaco";

pub fn is_chosen() -> bool {
    env::var_os("ATTN_EMULATOR_MACHINE_CODE").is_some()
}

/// Adds what HIPRTC would, and a table that says how to find each buffer's extent among the arguments.
pub fn to_chip(source: &str) -> Result<String, String> {
    let signature = source.lines().find(|line| line.starts_with(translate::SIGNATURE));
    let parameters = signature.and_then(|line| line.rsplit_once('(')).ok_or("the source has no kernel")?.1;
    let (buffers, info) = parameters.rsplit_once(", ").ok_or("the kernel has no buffers")?;
    let elements = buffers.split(", ").filter_map(|buffer| buffer.split_once('*'));
    let sizes: String = elements.map(|(element, _)| format!("sizeof({element}), ")).collect();
    let lines: String = source.split_inclusive('\n').filter(|line| !line.starts_with("#include")).collect();
    Ok(format!(
        "{}{lines}\nextern \"C\" __device__ __attribute__((used)) const size_t emulator_layout[] = \
         {{{}, sizeof(info_st), __builtin_offsetof(info_st, static_meta), sizeof(info_st::static_meta[0]), \
         {sizes}}};\n",
        include_str!("../../suite/machine_code/hip_prelude.h"),
        u8::from(!info.contains('*')),
    ))
}

pub struct Interpreted {
    kernel: Kernel,
    /// Whether the last argument is a struct of scalars and lengths, or else points to one.
    pub is_by_value: bool,
    pub info_bytes: usize,
    /// Where the lengths of the buffers start in it, and the size of one.
    lengths: (usize, usize),
    /// The size of an element of each buffer.
    pub elements: Vec<usize>,
}

impl Interpreted {
    pub fn load(path: &Path) -> Result<Self> {
        let text = disassemble(path)?;
        if let Some(folder) = env::var_os("ATTN_KEEP_CODE") {
            fs::write(
                Path::new(&folder).join(path.file_name().unwrap_or_default()).with_extension("s"),
                &text,
            )?;
        }
        let text = translate::sabotage(&text).context("ATTN_EMULATOR_SABOTAGE matches nothing")?;
        let kernel = Kernel::load(&fs::read(path)?, &Listing::parse(&text)?)?;
        let layout = kernel.variable("emulator_layout").context("the code has no layout")?;
        let layout: Vec<_> = layout.as_chunks().0.iter().copied().map(usize::from_le_bytes).collect();
        ensure!(layout.len() > 4, "the kernel has no buffers");
        let (is_by_value, info_bytes, lengths) = (layout[0] == 1, layout[1], (layout[2], layout[3]));
        Ok(Self { kernel, is_by_value, info_bytes, lengths, elements: layout[4..].to_vec() })
    }

    /// # Safety
    /// `addresses` are those of the kernel's buffers and then of its struct, which nothing else uses meanwhile.
    pub unsafe fn run(&mut self, blocks: [u32; 3], threads: u32, lds_bytes: u32, addresses: &[usize]) {
        let (pointers, at) = (&addresses[..self.elements.len()], addresses[self.elements.len()]);
        // SAFETY: the last address is that of the struct.
        let info = unsafe { std::slice::from_raw_parts(at as *const u8, self.info_bytes) }.to_vec();
        let number = |bytes: &[u8]| bytes.iter().rev().fold(0, |high, byte| high << 8 | usize::from(*byte));
        let lengths = info[self.lengths.0..].chunks(self.lengths.1).map(number);
        let sizes = lengths.zip(&self.elements).map(|(length, element)| length * element).chain([info.len()]);
        let buffers: Vec<Range<usize>> =
            addresses.iter().zip(sizes).map(|(at, size)| *at..at + size).collect();
        let mut arguments: Vec<_> = pointers.iter().flat_map(|pointer| pointer.to_le_bytes()).collect();
        arguments.extend(if self.is_by_value { info } else { at.to_le_bytes().into() });

        let grid =
            Grid { blocks, threads, lds_bytes, is_reversed: env::var_os("ATTN_EMULATOR_REVERSE").is_some() };
        // SAFETY: each buffer is as long as its launcher says, and the caller vouches for the addresses.
        if let Err(error) = unsafe { self.kernel.launch(grid, &arguments, &buffers) } {
            fail(&error);
        }
    }
}

/// Ends the process, as a fault in a kernel on the host does.
pub fn fail(error: &anyhow::Error) -> ! {
    eprintln!("emulator: {error:#}");
    std::process::exit(70)
}
