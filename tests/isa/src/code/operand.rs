//! Registers and constants.

use anyhow::{Context, Result};

/// A 32-bit register, numbered as in the encoding: scalar registers, then vector, then accumulation.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Register(pub usize);

impl Register {
    /// The low half of the usual result of a vector comparison.
    pub const VCC: Self = Self(106);
    /// Where a load to LDS lands.
    pub const M0: Self = Self(124);
    /// The low half of the mask of active lanes.
    pub const EXEC: Self = Self(126);
    /// The scalar condition.
    pub const SCC: Self = Self(253);
    /// The first vector register.
    pub const V0: Self = Self(256);
    /// The first accumulation register.
    pub const A0: Self = Self(512);
    /// How many numbers there are.
    pub const COUNT: usize = 768;

    /// Whether each lane has its own.
    pub fn is_vector(self) -> bool {
        self >= Self::V0
    }
}

impl std::fmt::Display for Register {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match *self {
            Self::VCC => f.write_str("vcc"),
            Self::M0 => f.write_str("m0"),
            Self::EXEC => f.write_str("exec"),
            Self(number) => write!(f, "{}{}", ["s", "v", "a"][number / 256], number % 256),
        }
    }
}

/// What an operand names.
#[derive(Clone, Debug, PartialEq)]
pub enum Value {
    /// The first of some consecutive registers, and their number.
    Registers(Register, usize),
    /// A constant in decimal or hexadecimal.
    Integer(i64),
    /// A constant with a point, whose bits depend on the instruction's type.
    Float(f64),
    /// `off`, a label or a special source.
    Name(String),
}

/// An operand with its modifiers.
#[derive(Clone, Debug, PartialEq)]
pub struct Operand {
    /// What it names.
    pub value: Value,
    /// `-x`, which applies after `|x|`.
    pub is_negated: bool,
    /// `|x|`.
    pub is_absolute: bool,
    /// `sext(x)`.
    pub is_sign_extended: bool,
}

fn registers(text: &str) -> Option<(Register, usize)> {
    let half = |low: Register| Register(low.0 + 1);
    Some(match text {
        "vcc" => (Register::VCC, 2),
        "vcc_lo" => (Register::VCC, 1),
        "vcc_hi" => (half(Register::VCC), 1),
        "exec" => (Register::EXEC, 2),
        "exec_lo" => (Register::EXEC, 1),
        "exec_hi" => (half(Register::EXEC), 1),
        "m0" => (Register::M0, 1),
        "src_scc" => (Register::SCC, 1),
        _ => {
            let (file, range) = text.split_at_checked(1)?;
            let base = [0, Register::V0.0, Register::A0.0]["sva".find(file)?];
            let range = range.trim_matches(['[', ']']);
            let (first, last) = range.split_once(':').unwrap_or((range, range));
            let (first, last): (u8, u8) = (first.parse().ok()?, last.parse().ok()?);
            (Register(base + usize::from(first)), usize::from(last.checked_sub(first)?) + 1)
        }
    })
}

pub fn integer(text: &str) -> Option<i64> {
    let (sign, digits) = text.strip_prefix('-').map_or((1, text), |digits| (-1, digits));
    let number = digits
        .strip_prefix("0x")
        .map_or(digits.parse(), |hex| u64::from_str_radix(hex, 16).map(u64::cast_signed));
    number.ok().map(|number| sign * number)
}

impl Operand {
    pub(super) fn parse(text: &str) -> Result<Self> {
        let is_number = |text: &str| text.trim_start_matches('-').starts_with(|c: char| c.is_ascii_digit());
        let unwrap = |text: &'_ str, open, close| -> (bool, String) {
            let inside = text.strip_prefix(open).and_then(|rest: &str| rest.strip_suffix(close));
            (inside.is_some(), inside.unwrap_or(text).into())
        };
        let is_minus = text.starts_with('-') && !is_number(text);
        let (is_neg, text) = unwrap(&text[usize::from(is_minus)..], "neg(", ")");
        let (is_absolute, text) = unwrap(&text, "|", "|");
        let (is_sign_extended, text) = unwrap(&text, "sext(", ")");
        let (_, text) = unwrap(&text, "lit(", ")");
        let value = match (registers(&text), integer(&text)) {
            (Some((first, count)), _) => Value::Registers(first, count),
            (_, Some(number)) => Value::Integer(number),
            _ if is_number(&text) => Value::Float(text.parse().ok().context("a malformed number")?),
            _ => Value::Name(text),
        };
        Ok(Self { value, is_negated: is_minus || is_neg, is_absolute, is_sign_extended })
    }

    /// The registers that it names, if any.
    pub fn registers(&self) -> impl ExactSizeIterator<Item = Register> + use<> {
        let (first, count) =
            if let Value::Registers(first, count) = self.value { (first.0, count) } else { (0, 0) };
        (first..first + count).map(Register)
    }

    /// The first of them.
    pub fn register(&self) -> Option<Register> {
        self.registers().next()
    }

    /// Its value, if it is an integer.
    pub fn integer(&self) -> Option<i64> {
        if let Value::Integer(number) = self.value { Some(number) } else { None }
    }
}
