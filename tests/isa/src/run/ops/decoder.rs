//! An instruction's operands and modifiers, in the form that its action needs.

use crate::code::{Instruction, Operand, Register, Value};
use crate::run::memory::{LDS_APERTURE, Memory};
use crate::run::pending::Access;
use crate::run::wave::{Lanes, WAVE, Wave};
use anyhow::{Result, bail};
use std::cell::RefCell;

type Compute = dyn Fn(&mut Wave) -> Result<()> + Send;
type Start = dyn Fn(&mut Wave, &mut Memory) -> Result<Access> + Send;

pub enum Action {
    Compute(Box<Compute>),
    Access(Box<Start>),
    /// How many accesses may stay pending.
    Wait {
        vmcnt: usize,
        lgkmcnt: usize,
    },
    /// Its condition, and the step that it leads to.
    Branch(fn(&Wave) -> bool, usize),
    Barrier,
    End,
    Nothing,
}

impl Action {
    /// One that cannot fail.
    pub fn compute(body: impl Fn(&mut Wave) + Send + 'static) -> Self {
        Self::Compute(Box::new(move |wave| {
            body(wave);
            Ok(())
        }))
    }

    pub fn access(body: impl Fn(&mut Wave, &mut Memory) -> Result<Access> + Send + 'static) -> Self {
        Self::Access(Box::new(body))
    }
}

/// An operand: some registers, or with none a constant.
#[derive(Clone, Copy, Default)]
pub struct Place {
    pub first: Register,
    pub words: usize,
    constant: u64,
    /// The sign bit, if it is to be cleared, and if it is then to be flipped.
    cleared: u32,
    flipped: u32,
    pub is_sign_extended: bool,
}

impl Place {
    fn new(operand: &Operand, is_half: bool) -> Result<Self> {
        let sign = |is_set: bool| u32::from(is_set) << if is_half { 15 } else { 31 };
        let (cleared, flipped) = (sign(operand.is_absolute), sign(operand.is_negated));
        let place = Self { cleared, flipped, is_sign_extended: operand.is_sign_extended, ..Self::default() };
        let constant = match &operand.value {
            Value::Registers(first, words) => return Ok(Self { first: *first, words: *words, ..place }),
            Value::Integer(number) => *number as u64,
            Value::Float(number) if is_half => half::f16::from_f64(*number).to_bits().into(),
            Value::Float(number) => (*number as f32).to_bits().into(),
            Value::Name(name) if name == "src_shared_base" => LDS_APERTURE,
            Value::Name(name) if name == "off" || name.starts_with("label") => 0,
            Value::Name(name) => bail!("an unknown operand, {name}"),
        };
        Ok(Self { constant, ..place })
    }

    pub fn scalar(self, wave: &Wave) -> u64 {
        if self.words == 0 { self.constant } else { wave.scalar(self.first, self.words) }
    }

    pub fn set_scalar(self, wave: &mut Wave, value: u64) {
        wave.set_scalar(self.first, self.words, value);
    }

    /// One of its words, before any change of sign.
    pub fn word(self, wave: &Wave, word: usize) -> Lanes {
        match self.words {
            0 => [(self.constant >> (32 * word)) as u32; WAVE],
            words if word < words => wave.vector(self.first, word),
            _ => [0; WAVE],
        }
    }

    pub fn with_sign(self, word: u32) -> u32 {
        word & !self.cleared ^ self.flipped
    }

    pub fn lanes(self, wave: &Wave) -> Lanes {
        self.word(wave, 0).map(|word| self.with_sign(word))
    }

    pub fn wide(self, wave: &Wave) -> Lanes<u64> {
        let (low, high) = (self.word(wave, 0), self.word(wave, 1));
        std::array::from_fn(|lane| u64::from(high[lane]) << 32 | u64::from(low[lane]))
    }

    /// Writes the active lanes of as many words as it has.
    pub fn set(self, wave: &mut Wave, value: impl Fn(usize) -> u64) {
        for word in 0..self.words {
            wave.set_vector(self.first, word, wave.exec(), |lane| (value(lane) >> (32 * word)) as u32);
        }
    }
}

/// It notes the modifiers that are asked for, so that any other is an error and is never ignored.
pub struct Decoder<'a> {
    pub instruction: &'a Instruction,
    /// The words of the mnemonic, and all of it after the first.
    pub words: Vec<&'a str>,
    pub name: &'a str,
    pub operands: Vec<Place>,
    understood: RefCell<Vec<&'a str>>,
}

impl<'a> Decoder<'a> {
    pub fn new(instruction: &'a Instruction) -> Result<Self> {
        let name = instruction.name.split_once('_').map_or("", |parts| parts.1);
        // Signs and constants are those of f32 in scaled conversions, MFMA and mixed products.
        let is_half =
            name.ends_with("_f16") && !["scalef32", "mfma", "mix"].iter().any(|part| name.contains(part));
        let operands = instruction.operands.iter().map(|operand| Place::new(operand, is_half));
        let (words, operands) = (instruction.name.split('_').collect(), operands.collect::<Result<_>>()?);
        Ok(Self { instruction, words, name, operands, understood: RefCell::default() })
    }

    /// `N` operands from the one numbered `first`. Those that it lacks are zero.
    pub fn places<const N: usize>(&self, first: usize) -> [Place; N] {
        std::array::from_fn(|n| self.operands.get(first + n).copied().unwrap_or_default())
    }

    pub fn text(&self, key: &'a str) -> Option<&'a str> {
        self.understood.borrow_mut().push(key);
        self.instruction.modifier(key)
    }

    pub fn has(&self, key: &'a str) -> bool {
        self.text(key).is_some()
    }

    pub fn number(&self, key: &'a str) -> Option<i64> {
        self.instruction.number(key).filter(|_| self.has(key))
    }

    /// One such as `op_sel:[0,1]`.
    pub fn list(&self, key: &'a str, default: usize) -> [usize; 4] {
        let mut items = self.text(key).unwrap_or("").split(['[', ',', ']']).flat_map(str::parse);
        [(); 4].map(|()| items.next().unwrap_or(default))
    }

    pub fn finish(&self) -> Result<()> {
        let understood = self.understood.borrow();
        match self.instruction.modifiers.iter().find(|modifier| !understood.contains(&&*modifier.0)) {
            Some((key, _)) => bail!("an unknown modifier, {key}"),
            None => Ok(()),
        }
    }
}
