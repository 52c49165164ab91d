//! One line of a disassembly.

use super::class::{self, Class};
use super::operand::{Operand, Register, integer};
use anyhow::{Context, Result};

/// The modifiers that are a bare word. Others have a value, as in `offset:16` and `vmcnt(0)`.
const FLAGS: [&str; 10] =
    ["clamp", "gds", "idxen", "lds", "nt", "offen", "row_half_mirror", "row_mirror", "sc0", "sc1"];
/// The scalar instructions that leave the condition alone.
const KEEP_SCC: [&str; 11] =
    ["mov", "movk", "cmov", "cselect", "mul", "mulk", "getpc", "nop", "setprio", "brev", "pack"];

/// An instruction.
#[derive(Clone, Debug)]
pub struct Instruction {
    /// Its address in the code object.
    pub address: u64,
    /// The address after it.
    pub end: u64,
    /// Its mnemonic, without the suffix that names an encoding.
    pub name: String,
    /// Its kind.
    pub class: Class,
    /// Results first, then sources.
    pub operands: Vec<Operand>,
    /// Names and values. A flag's value is empty.
    pub modifiers: Vec<(String, String)>,
    /// Where it may branch to.
    pub target: Option<u64>,
    /// As it was printed.
    pub text: String,
}

impl Instruction {
    /// Reads `TEXT // ADDRESS: WORDS`.
    pub(super) fn parse(line: &str) -> Result<Self> {
        let (text, comment) = line.split_once("//").context("no address")?;
        let (address, words) = comment.split_once(':').context("no encoding")?;
        let address = u64::from_str_radix(address.trim(), 16)?;
        let words: Vec<_> =
            words.split_whitespace().map_while(|word| u32::from_str_radix(word, 16).ok()).collect();
        let (first_word, end) = (*words.first().context("no encoding")?, address + 4 * words.len() as u64);

        let mut tokens = text.split_whitespace().map(|token| token.trim_end_matches(','));
        let name = tokens.next().context("no mnemonic")?;
        let name =
            ["_e32", "_e64", "_sdwa", "_dpp"].iter().fold(name, |name, suffix| name.trim_end_matches(suffix));
        let class = Class::of(name).context("not an instruction")?;
        let (mut operands, mut modifiers) = (Vec::new(), Vec::new());
        for token in tokens {
            let separator = if class == Class::Wait { '(' } else { ':' };
            match token.split_once(separator).filter(|(key, _)| !key.contains('[')) {
                Some((key, value)) => modifiers.push((
                    key.into(),
                    value.strip_suffix(')').filter(|_| class == Class::Wait).unwrap_or(value).into(),
                )),
                None if FLAGS.contains(&token) => modifiers.push((token.into(), String::new())),
                None => operands.push(Operand::parse(token)?),
            }
        }
        let target =
            (class == Class::Branch).then(|| end.wrapping_add_signed(4 * i64::from(first_word as i16)));
        Ok(Self {
            address,
            end,
            name: name.into(),
            class,
            operands,
            modifiers,
            target,
            text: text.trim().into(),
        })
    }

    /// The value of a modifier.
    pub fn modifier(&self, key: &str) -> Option<&str> {
        self.modifiers.iter().find(|modifier| modifier.0 == key).map(|modifier| modifier.1.as_str())
    }

    /// The same, as a number.
    pub fn number(&self, key: &str) -> Option<i64> {
        self.modifier(key).and_then(integer)
    }

    /// The operand of `s_nop` or `s_setprio`, if this is the one named.
    pub fn immediate_of(&self, name: &str) -> Option<i64> {
        self.operands.first().filter(|_| self.name == name)?.integer()
    }

    /// Whether this is a load from global memory straight to LDS.
    pub fn loads_to_lds(&self) -> bool {
        matches!(self.class, Class::Load(_))
            && (self.name.contains("_lds_") || self.modifier("lds").is_some())
    }

    /// The bytes that each lane moves, if this is an access to memory.
    pub fn lane_bytes(&self) -> usize {
        class::bytes(&self.name) as usize
    }

    /// The passes of four cycles that an MFMA takes. The deepest take twice as many, if an operand has eight bits.
    pub fn passes(&self) -> u64 {
        let is_narrow = |format| self.number(format).is_some_and(|code| code >= 2);
        let is_slow = self.name.contains("f8f6f4") && !(is_narrow("cbsz") && is_narrow("blgp"));
        (if self.name.contains("_32x32x") { 8 } else { 4 }) << u32::from(is_slow)
    }

    /// How many of the operands are results.
    pub fn results(&self) -> usize {
        let has = |parts: &[&str]| parts.iter().any(|part| self.name.contains(part));
        let count = match self.class {
            Class::Wait | Class::Barrier | Class::Branch | Class::End => 0,
            Class::Store => usize::from(has(&["atomic"]) && self.modifier("sc0").is_some()),
            Class::Load(_) => usize::from(!self.loads_to_lds()),
            Class::Lds(_) => usize::from(has(&["read", "permute", "swizzle", "_rtn_"])),
            Class::Scalar => usize::from(!has(&["s_cmp", "s_bitcmp", "s_nop", "s_setprio"])),
            _ => 1 + usize::from(has(&["_co_", "div_scale", "mad_u64", "mad_i64", "_swap_"])),
        };
        count.min(self.operands.len())
    }

    /// The registers that it reads, but for the condition and the mask of active lanes.
    pub fn reads(&self) -> Vec<Register> {
        let updates =
            ["_swap_", "fmac", "addk", "mulk", "bitset"].iter().any(|part| self.name.contains(part));
        let named =
            self.operands[if updates { 0 } else { self.results() }..].iter().flat_map(Operand::registers);
        named.chain(self.loads_to_lds().then_some(Register::M0)).collect()
    }

    /// The registers that it writes, named or not.
    pub fn writes(&self) -> Vec<Register> {
        let mut registers: Vec<_> =
            self.operands[..self.results()].iter().flat_map(Operand::registers).collect();
        let verb = self.name.split('_').nth(1).unwrap_or_default();
        if self.class == Class::Scalar && !KEEP_SCC.contains(&verb) && !verb.starts_with("bitset") {
            registers.push(Register::SCC);
        }
        if self.name.contains("saveexec") || verb == "cmpx" {
            registers.push(Register::EXEC);
        }
        registers
    }
}
