//! Waits, barriers and branches.

use super::decoder::{Action, Decoder};
use crate::code::{Listing, Register};
use crate::run::wave::Wave;

fn condition(name: &str) -> Option<fn(&Wave) -> bool> {
    Some(match name {
        "branch" => |_| true,
        "cbranch_scc0" => |wave| !wave.scc(),
        "cbranch_scc1" => |wave| wave.scc(),
        "cbranch_vccz" => |wave| wave.scalar(Register::VCC, 2) == 0,
        "cbranch_vccnz" => |wave| wave.scalar(Register::VCC, 2) != 0,
        "cbranch_execz" => |wave| wave.exec() == 0,
        "cbranch_execnz" => |wave| wave.exec() != 0,
        _ => return None,
    })
}

pub fn decode(it: &Decoder, listing: &Listing) -> Option<Action> {
    Some(match it.name {
        "barrier" => Action::Barrier,
        "endpgm" => Action::End,
        "waitcnt" => {
            let left = |counter| it.number(counter).map_or(usize::MAX, |left| left as usize);
            // Nothing here exports.
            let [vmcnt, lgkmcnt, _] = ["vmcnt", "lgkmcnt", "expcnt"].map(left);
            Action::Wait { vmcnt, lgkmcnt }
        }
        name => Action::Branch(condition(name)?, listing.index_of(it.instruction.target?)?),
    })
}
