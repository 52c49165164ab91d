//! A whole disassembly.

use super::instruction::Instruction;
use anyhow::{Context, Result, ensure};
use std::path::Path;
use std::process::Command;

const DISASSEMBLER: &str = "llvm-objdump-22";

/// What `llvm-objdump -d` prints for a code object.
pub fn disassemble(path: &Path) -> Result<String> {
    let output = Command::new(DISASSEMBLER).args(["-d", "--mcpu=gfx950"]).arg(path).output();
    let output = output.with_context(|| format!("cannot run {DISASSEMBLER}"))?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    Ok(String::from_utf8(output.stdout)?)
}

/// The instructions of a code object with one kernel, in the order of their addresses.
#[derive(Clone, Debug)]
pub struct Listing {
    /// Never empty. The kernel starts at the first.
    pub instructions: Vec<Instruction>,
}

impl Listing {
    /// Reads what `llvm-objdump -d` printed.
    pub fn parse(text: &str) -> Result<Self> {
        let lines = text.lines().filter(|line| line.starts_with('\t') && line.trim() != "...");
        let parse =
            |line: &str| Instruction::parse(line).with_context(|| format!("cannot read `{}`", line.trim()));
        let instructions = lines.map(parse).collect::<Result<Vec<_>>>()?;
        ensure!(
            !instructions.is_empty(),
            "this is not what {DISASSEMBLER} -d prints: it has no instructions"
        );
        Ok(Self { instructions })
    }

    /// Reads a code object, or its disassembly.
    pub fn read(path: &Path) -> Result<Self> {
        let bytes = std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
        let text = if bytes.starts_with(b"\x7fELF") {
            disassemble(path)?
        } else {
            String::from_utf8_lossy(&bytes).into()
        };
        Self::parse(&text).with_context(|| format!("in {}", path.display()))
    }

    /// The index of the instruction at an address.
    pub fn index_of(&self, address: u64) -> Option<usize> {
        self.instructions.binary_search_by_key(&address, |instruction| instruction.address).ok()
    }
}
