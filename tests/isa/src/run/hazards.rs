//! The gaps that the chip needs between a write and a read, and does not keep by itself. The compiler fills them with
//! `s_nop`, but not inside inline assembly.

use crate::code::{Class, Instruction, Register};
use anyhow::{Result, ensure};

/// No rule asks for more.
const LONGEST: u64 = 20;

fn is_vector(class: Class) -> bool {
    matches!(class, Class::Vector | Class::Packed | Class::Transcendental)
}

/// The wait states needed between two instructions that share a register.
fn gap(writer: &Instruction, reader: &Instruction, register: Register) -> u64 {
    let is_sum = || reader.operands.get(3).is_some_and(|sums| sums.registers().any(|sum| sum == register));
    let crosses_lanes = || reader.name.starts_with("v_permlane") || reader.modifier("row_mask").is_some();
    match (writer.class, reader.class) {
        (Class::Scalar, Class::Load(_)) if register == Register::M0 && reader.name.starts_with("global") => 1,
        (Class::Matrix, Class::Matrix) if is_sum() => 0,
        (Class::Matrix, _) => writer.passes() + 4,
        (from, _) if !is_vector(from) => 0,
        (_, Class::Load(_) | Class::Store) if !register.is_vector() => 5,
        (_, to) if is_vector(to) && (!register.is_vector() || crosses_lanes()) => 2,
        (_, Class::Matrix) => 2,
        (Class::Transcendental, Class::Vector | Class::Packed) => 1,
        _ => u64::from(reader.name.starts_with("v_read")),
    }
}

pub struct Hazards<'a> {
    /// In wait states: one for each instruction, and more for a long `s_nop`.
    clock: u64,
    writers: Vec<Option<(&'a Instruction, u64)>>,
}

impl<'a> Hazards<'a> {
    pub fn new() -> Self {
        Self { clock: 0, writers: vec![None; Register::COUNT] }
    }

    pub fn issue(
        &mut self,
        instruction: &'a Instruction,
        reads: &[Register],
        writes: &[Register],
    ) -> Result<()> {
        for register in reads {
            let recent = self.writers[register.0].filter(|(_, time)| self.clock - time < LONGEST);
            let Some((writer, time)) = recent else { continue };
            let needed = gap(writer, instruction, *register);
            ensure!(
                self.clock - time >= needed,
                "{register} needs {needed} wait states after `{}`",
                writer.text
            );
        }
        self.clock += 1 + instruction.immediate_of("s_nop").unwrap_or(0) as u64;
        writes.iter().for_each(|register| self.writers[register.0] = Some((instruction, self.clock)));
        Ok(())
    }
}
