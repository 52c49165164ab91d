//! A listing, with each instruction decoded into what it does.

use super::ops::{self, Action};
use crate::code::{Instruction, Listing, Register};
use anyhow::{Result, ensure};
use std::collections::BTreeMap;

pub struct Step {
    pub instruction: Instruction,
    pub action: Action,
    pub reads: Vec<Register>,
    pub writes: Vec<Register>,
}

/// Refuses a listing with anything unknown, run or not, and names all of it at once. The code lies at `base`.
pub fn decode(listing: &Listing, base: u64) -> Result<Vec<Step>> {
    let (mut steps, mut unknown) = (Vec::new(), BTreeMap::new());
    for instruction in &listing.instructions {
        match ops::decode(instruction, listing, base) {
            Ok(action) => {
                let (reads, writes) = (instruction.reads(), instruction.writes());
                steps.push(Step { instruction: instruction.clone(), action, reads, writes });
            }
            Err(error) => {
                drop(unknown.insert(&instruction.name, format!("\n  {}: {error}", instruction.text)))
            }
        }
    }
    ensure!(
        unknown.is_empty(),
        "tests/isa/src/run/ops cannot interpret:{}",
        String::from_iter(unknown.into_values())
    );
    Ok(steps)
}
