//! Atomic updates of a word, under their names for global memory and for LDS.

/// From the old word and the operand to the new word.
pub fn function(name: &str) -> Option<fn(u32, u32) -> u32> {
    Some(match name {
        "add" | "add_u32" => u32::wrapping_add,
        "sub" | "sub_u32" => u32::wrapping_sub,
        "and" | "and_b32" => |old, new| old & new,
        "or" | "or_b32" => |old, new| old | new,
        "umax" | "max_u32" => u32::max,
        "umin" | "min_u32" => u32::min,
        "swap" | "wrxchg_b32" => |_, new| new,
        _ => return None,
    })
}
