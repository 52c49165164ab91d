//! Which way a branch must go, given those before it.
//!
//! The compiler turns `if a {..} else {..}` into two branches joined by a flag, so a search that took each branch
//! freely could run both arms, or neither. Here all lanes agree, which makes every mask one bit.

use crate::code::{Instruction, Operand, Register};
use std::collections::{BTreeMap, BTreeSet};

/// Whether each of some registers is other than zero.
pub type Flags = BTreeMap<Register, bool>;

#[derive(Clone, Copy)]
enum Input {
    Flag(Register),
    Constant(bool),
}

/// A register's new flag, as a function of two inputs.
struct Rule {
    to: Register,
    inputs: [Input; 2],
    function: fn(bool, bool) -> bool,
}

/// What an instruction does to the flags.
pub struct Effect {
    writes: Vec<Register>,
    rules: Vec<Rule>,
    /// The flag that a branch tests, and the value at which it is taken.
    condition: Option<(Register, bool)>,
}

fn input(operand: &Operand) -> Option<Input> {
    operand.register().map(Input::Flag).or(operand.integer().map(|number| Input::Constant(number != 0)))
}

fn logic(verb: &str) -> Option<fn(bool, bool) -> bool> {
    Some(match verb {
        "and" => |a, b| a & b,
        "or" => |a, b| a | b,
        "xor" => |a, b| a ^ b,
        "andn2" => |a, b| a & !b,
        "orn2" => |a, b| a | !b,
        "nor" => |a, b| !(a | b),
        "nand" => |a, b| !(a & b),
        _ => return None,
    })
}

fn rules(instruction: &Instruction) -> Option<Vec<Rule>> {
    let operands = &instruction.operands;
    let (source, number) = (|n: usize| input(operands.get(n)?), |n: usize| operands.get(n)?.integer());
    let copy = |to, from, is_inverted| Rule {
        to,
        inputs: [from, Input::Constant(is_inverted)],
        function: |from, is_inverted| from ^ is_inverted,
    };
    let (first, exec) = (operands.first()?.register(), Input::Flag(Register::EXEC));
    let words: Vec<_> = instruction.name.split('_').collect();
    Some(match words[..] {
        ["s", "mov", "b32" | "b64"] => vec![copy(first?, source(1)?, false)],
        ["s", "cselect", "b32" | "b64"] if (number(1)? == 0) != (number(2)? == 0) => {
            vec![copy(first?, Input::Flag(Register::SCC), number(1)? == 0)]
        }
        ["s", "cmp", test @ ("eq" | "lg"), "u32" | "u64"] if number(1)? == 0 => {
            vec![copy(Register::SCC, source(0)?, test == "eq")]
        }
        ["s", verb, "b64"] => {
            let (inputs, function) = ([source(1)?, source(2)?], logic(verb)?);
            [first?, Register::SCC].map(|to| Rule { to, inputs, function }).into()
        }
        ["s", verb, "saveexec", "b64"] => {
            let (inputs, function) = ([source(1)?, exec], logic(verb)?);
            let [mask, condition] = [Register::EXEC, Register::SCC].map(|to| Rule { to, inputs, function });
            vec![copy(first?, exec, false), mask, condition]
        }
        // This pair is how the compiler inverts a flag.
        ["v", "cndmask", "b32"] if (number(1)?, number(2)?) == (0, 1) => {
            vec![copy(first?, source(3)?, false)]
        }
        ["v", "cmp", test @ ("eq" | "ne"), "u32"] if matches!(number(1)?, 0 | 1) => {
            vec![copy(first?, source(2)?, (test == "eq") == (number(1)? == 0))]
        }
        _ => return None,
    })
}

impl Rule {
    fn sources(&self) -> impl Iterator<Item = Register> {
        self.inputs
            .into_iter()
            .filter_map(|input| if let Input::Flag(flag) = input { Some(flag) } else { None })
    }
}

impl Effect {
    pub fn of(instruction: &Instruction) -> Self {
        let condition = instruction.name.strip_prefix("s_cbranch_").and_then(|test| match test {
            "scc0" | "scc1" => Some((Register::SCC, test == "scc1")),
            "vccz" | "vccnz" => Some((Register::VCC, test == "vccnz")),
            "execz" | "execnz" => Some((Register::EXEC, test == "execnz")),
            _ => None,
        });
        Self { writes: instruction.writes(), rules: rules(instruction).unwrap_or_default(), condition }
    }

    fn sources(&self, needed: &BTreeSet<Register>) -> impl Iterator<Item = Register> {
        let rules = self.rules.iter().filter(|rule| needed.contains(&rule.to));
        rules.flat_map(Rule::sources).chain(self.condition.map(|condition| condition.0))
    }

    /// The flags that branches depend on before the instruction, from those after it.
    pub fn needed_before(&self, after: &BTreeSet<Register>) -> BTreeSet<Register> {
        after.iter().copied().filter(|flag| !self.writes.contains(flag)).chain(self.sources(after)).collect()
    }

    /// The `needed` flags after the instruction, and whether it branches, for each value of those not yet known.
    pub fn outcomes(&self, flags: &Flags, needed: &BTreeSet<Register>) -> Vec<(Flags, Option<bool>)> {
        let mut cases = vec![flags.clone()];
        for unknown in BTreeSet::from_iter(self.sources(needed).filter(|flag| !flags.contains_key(flag))) {
            let with = |case: &Flags, value| case.clone().into_iter().chain([(unknown, value)]).collect();
            cases = cases.iter().flat_map(|case| [with(case, false), with(case, true)]).collect();
        }
        let outcome = |before: Flags| {
            let mut after = before.clone();
            after.retain(|flag, _| needed.contains(flag) && !self.writes.contains(flag));
            for rule in self.rules.iter().filter(|rule| needed.contains(&rule.to)) {
                let [a, b] = rule.inputs.map(|input| match input {
                    Input::Flag(flag) => before[&flag],
                    Input::Constant(value) => value,
                });
                after.insert(rule.to, (rule.function)(a, b));
            }
            (after, self.condition.map(|(flag, value)| before[&flag] == value))
        };
        cases.into_iter().map(outcome).collect()
    }
}
