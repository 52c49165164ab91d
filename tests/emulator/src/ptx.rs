//! From inline PTX to calls of the models in `host/nvidia.h` and `host/hopper.h`.

/// Translates what follows `asm(`: the instructions in quotes, and then `"constraint"(value)` for each operand.
pub fn to_calls(assembly: &str) -> Option<String> {
    let mut pieces = assembly.split('"').skip(1);
    let (text, values) = (pieces.next()?, pieces.skip(2).step_by(2));
    let values = Vec::from_iter(values.map(|value| value.trim_end_matches([',', ':', ' '])));
    let text = text.strip_prefix('{').and_then(|text| text.strip_suffix('}')).unwrap_or(text);
    // A wait's model blocks, so the loop round it goes.
    let text = text.replace("AGAIN:", "").replace("@!done bra AGAIN;", "");
    let instructions =
        text.split(';').map(str::trim).filter(|text| !text.is_empty() && !text.starts_with("/*"));
    let calls: String = instructions.map(call).collect::<Option<_>>()?;

    let mut pieces = calls.split('%');
    let mut filled = format!("{{ using namespace ptx; {}", pieces.next()?);
    for piece in pieces {
        let (number, rest) = piece.split_at(piece.find(|digit: char| !digit.is_ascii_digit())?);
        filled = filled + values.get(number.parse::<usize>().ok()?)? + rest;
    }
    Some(filled + "}")
}

fn call(instruction: &str) -> Option<String> {
    let (name, operands) = instruction.split_once(' ').unwrap_or((instruction, ""));
    let operands = operands.replace(['[', ']'], "");
    if name == ".reg" {
        return Some(format!("{}; ", operands.strip_prefix('.')?));
    }
    let Some(shape) = name.strip_prefix("wgmma.mma_async.sync.aligned.m64n") else {
        return Some(format!("{}({operands}); ", name.replace("::", "_").replace('.', "_")));
    };
    let (columns, dtype) = (shape.split_once('k')?.0, shape.rsplit_once('.')?.1);
    let (sums, others) = operands.strip_prefix('{')?.split_once('}')?;
    Some(format!("wgmma({dtype}, {columns}, {}{others}); ", sums.split_once(',')?.0))
}
