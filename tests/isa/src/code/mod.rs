//! Machine code, as `llvm-objdump -d` prints it.

mod class;
mod instruction;
mod listing;
mod operand;

pub use class::Class;
pub use instruction::Instruction;
pub use listing::{Listing, disassemble};
pub use operand::{Operand, Register, Value};
