//! From a kernel's HIP or CUDA source to C++ for the host. It relies on how CubeCL and `attn-kernels` print code, and
//! refuses what it does not recognise.

use crate::{chip::Chip, ptx};

pub const SIGNATURE: &str = "extern \"C\" __global__";

fn headers(chip: &Chip) -> String {
    [
        &format!(
            "#define EMULATOR_LANES {}\n#define EMULATOR_SHARED_BYTES {}\n",
            chip.lanes, chip.shared_bytes
        ),
        include_str!("host/lanes.h"),
        include_str!("host/numbers.h"),
        include_str!("host/memory.h"),
        &chip.headers.concat(),
        include_str!("host/builtins.h"),
        include_str!("host/entry.h"),
    ]
    .concat()
}

/// Makes each `T* const __restrict__ name` but the last a checked slice, and gives the kernel's name.
fn signature(line: &str) -> Option<(String, &str)> {
    let (head, parameters) = line.rsplit_once('(')?;
    let (buffers, info) = parameters.rsplit_once(", ")?;
    let slice = |buffer: &str| match buffer.split_once("* const __restrict__") {
        Some((element, name)) => Some(format!("emulator::Slice<{element}> const{name}, ")),
        None => buffer.contains("CUtensorMap").then(|| format!("{buffer}, ")),
    };
    let slices: String = buffers.split(", ").map(slice).collect::<Option<_>>()?;
    Some((format!("{head}({slices}{info}"), head.rsplit(' ').next()?))
}

/// The call that models what follows `asm(` for an AMD chip.
fn amd_call(assembly: &str) -> Option<String> {
    let operand = |constraint| Some(assembly.split_once(constraint)?.1.split_once(')')?.0);
    if assembly.contains("global_load_lds_dwordx4") {
        Some(format!("emulator::load_to_lds({}, {});", operand("\"{m0}\"(")?, operand("\"v\"(")?))
    } else {
        Some(format!("emulator::await_loads({});", operand("\"s_waitcnt vmcnt(")?))
    }
}

/// Assembly with no instruction, which only hides something from the compiler.
const HINTS: [&str; 3] = [r#"asm volatile("");"#, r#"asm volatile("" : "+s"("#, r#"asm volatile("" : "+v"("#];

fn statement(line: &str, chip: &Chip) -> Option<String> {
    let line = &line
        .replace(HINTS[0], "")
        .replace(HINTS[1], "((void)(")
        .replace(HINTS[2], "((void)(")
        .replace("reinterpret_cast<uint64_t>(", "reinterpret_cast<uint64_t>(+");
    if let Some((before, assembly)) = line.split_once("asm volatile(").or(line.split_once("asm(")) {
        let (assembly, after) = assembly.rsplit_once(");")?;
        let calls = if chip.name.starts_with("gfx") { amd_call(assembly) } else { ptx::to_calls(assembly) };
        Some(format!("{before}{}{after}", calls?))
    } else if let Some((before, declaration)) = line.split_once("extern __shared__ ") {
        let (name, after) = declaration.split_once(" char ")?.1.split_once("[];")?;
        Some(format!("{before}char* const {name} = emulator::shared;{after}"))
    } else {
        Some(line.replace(
            "return data[i];",
            "return data[emulator::inside(i, N, \"an access outside shared memory or an array\")];",
        ))
    }
}

/// Applies `ATTN_EMULATOR_SABOTAGE=N|OLD|NEW`, which replaces the attention kernel's `N`th `OLD`, counted
/// from 0, to show that the emulator notices.
pub fn sabotage(source: &str) -> Option<String> {
    let edit = std::env::var("ATTN_EMULATOR_SABOTAGE").ok().filter(|_| source.contains("attn_attend"));
    let Some(edit) = edit else { return Some(source.into()) };
    let [nth, old, new] = edit.splitn(3, '|').collect::<Vec<_>>().try_into().ok()?;
    let (at, _) = source.match_indices(old).nth(nth.parse().ok()?)?;
    Some(format!("{}{new}{}", &source[..at], &source[at + old.len()..]))
}

pub fn to_host(source: &str, chip: &Chip) -> Result<String, String> {
    let source = sabotage(source).ok_or("ATTN_EMULATOR_SABOTAGE matches nothing")?;
    let (mut text, mut kernel) = (headers(chip), "");
    // The preprocessor lines include the vendor's headers and set launch bounds.
    for line in source.lines().filter(|line| !line.starts_with('#')) {
        let unknown = || format!("the emulator cannot translate: {line}");
        if line.starts_with(SIGNATURE) {
            let (translated, name) = signature(line).ok_or_else(unknown)?;
            (text, kernel) = (text + &translated, name);
        } else {
            text += &statement(line, chip).ok_or_else(unknown)?;
        }
        text += "\n";
    }
    Ok(format!("{text}EMULATOR_ENTRY({kernel})\n"))
}
