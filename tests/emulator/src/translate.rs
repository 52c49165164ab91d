//! From a kernel's HIP source to C++ for the host. It relies on how CubeCL and `attn-kernels` print code, and
//! refuses what it does not recognise.

use crate::chip::chip;

pub const SIGNATURE: &str = "extern \"C\" __global__";

fn headers() -> String {
    [
        &format!("#define EMULATOR_LDS_BYTES {}\n", chip().lds_bytes),
        include_str!("host/lanes.h"),
        include_str!("host/amd.h"),
        chip().header,
        include_str!("host/memory.h"),
        include_str!("host/hip.h"),
    ]
    .concat()
}

/// Makes each `T* const __restrict__ name` but the last a checked slice, and gives the kernel's name.
fn signature(line: &str) -> Option<(String, &str)> {
    let (head, parameters) = line.rsplit_once('(')?;
    let (buffers, info) = parameters.rsplit_once(", ")?;
    let slice = |buffer: &str| {
        let (element, name) = buffer.split_once("* const __restrict__")?;
        Some(format!("emulator::Slice<{element}> const{name}, "))
    };
    let slices: String = buffers.split(", ").map(slice).collect::<Option<_>>()?;
    Some((format!("{head}({slices}{info}"), head.rsplit(' ').next()?))
}

/// Replaces an `asm volatile(...)` by a call of its model.
fn assembly(before: &str, statement: &str) -> Option<String> {
    let (statement, after) = statement.split_once("\"memory\");")?;
    let call = match statement.strip_prefix("\"s_waitcnt vmcnt(") {
        Some(count) => format!("await_loads({})", count.split_once(')')?.0),
        None if statement.contains("global_load_lds_dwordx4") => {
            let operand = |constraint| Some(statement.split_once(constraint)?.1.split_once(')')?.0);
            format!("load_to_lds({}, {})", operand("\"{m0}\"(")?, operand("\"v\"(")?)
        }
        None => return None,
    };
    Some(format!("{before}emulator::{call};{after}"))
}

/// Assembly with no instruction, which only hides something from the compiler.
const HINTS: [&str; 2] = [r#"asm volatile("");"#, r#"asm volatile("" : "+s"("#];

fn statement(line: &str) -> Option<String> {
    let line = &line.replace(HINTS[0], "").replace(HINTS[1], "((void)(");
    if let Some((before, statement)) = line.split_once("asm volatile(") {
        assembly(before, statement)
    } else if let Some((before, declaration)) = line.split_once("extern __shared__ ") {
        let (name, after) = declaration.split_once(" char ")?.1.split_once("[];")?;
        Some(format!("{before}char* const {name} = emulator::shared;{after}"))
    } else {
        Some(line.replace(
            "return data[i];",
            "return data[emulator::inside(i, N, \"an access outside LDS or an array\")];",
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

pub fn to_host(source: &str) -> Result<String, String> {
    let source = sabotage(source).ok_or("ATTN_EMULATOR_SABOTAGE matches nothing")?;
    let (mut text, mut kernel) = (headers(), "");
    // The preprocessor lines include HIP's headers and set launch bounds.
    for line in source.lines().filter(|line| !line.starts_with('#')) {
        let unknown = || format!("the emulator cannot translate: {line}");
        if line.starts_with(SIGNATURE) {
            let (translated, name) = signature(line).ok_or_else(unknown)?;
            (text, kernel) = (text + &translated, name);
        } else {
            text += &statement(line).ok_or_else(unknown)?;
        }
        text += "\n";
    }
    Ok(format!("{text}EMULATOR_ENTRY({kernel})\n"))
}
