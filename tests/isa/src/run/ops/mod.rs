//! What each instruction does. A file has a table for one family, from mnemonics to functions.

mod atomic;
mod compare;
mod control;
mod convert;
mod cross_lane;
mod decoder;
mod formats;
mod global;
mod lanewise;
mod lds;
mod matrix;
mod packed;
mod scalar;
mod selectors;
mod transfer;
mod vector;

use crate::code::{Class, Instruction, Listing};
use anyhow::{Context, Result};
pub use decoder::Action;
use decoder::Decoder;

/// The action of an instruction in a listing that lies at `base`.
pub fn decode(instruction: &Instruction, listing: &Listing, base: u64) -> Result<Action> {
    let it = &Decoder::new(instruction)?;
    let action = match instruction.class {
        Class::Wait | Class::Barrier | Class::Branch | Class::End => control::decode(it, listing),
        Class::Scalar => scalar::decode(it, base),
        Class::ScalarLoad => global::scalar_load(it),
        Class::Load(_) | Class::Store => global::decode(it),
        Class::Lds(bytes) => lds::decode(it, bytes as usize),
        Class::Matrix => matrix::decode(it),
        Class::Vector | Class::Packed | Class::Transcendental => {
            let families =
                [vector::decode, compare::decode, packed::decode, convert::decode, cross_lane::decode];
            families.iter().find_map(|family| family(it))
        }
    };
    let action = action.context("an unknown instruction")?;
    it.finish()?;
    Ok(action)
}
