//! One wave going round its loop, and the units that it shares with the others on its SIMD.

use super::costs::*;
use super::roles::Role;
use super::stall::Stall;
use crate::code::{Class, Instruction, Operand, Register};

/// When each unit is next free.
#[derive(Default)]
pub struct Units {
    pub vector: u64,
    pub matrix: u64,
    scalar: u64,
    /// LDS and global memory share a port.
    memory: u64,
    lds: u64,
    /// When LDS starts on each access that it has been given.
    lds_starts: Vec<u64>,
}

/// When an instruction issued, and what it last waited for.
#[derive(Clone, Copy, Debug)]
pub struct Issue {
    /// The cycle.
    pub at: u64,
    /// The cycles since its wave could first have issued it.
    pub waited: u64,
    /// The cause of the last of those.
    pub stall: Option<Stall>,
}

pub struct Wave<'a> {
    role: &'a Role,
    pub block: usize,
    pub priority: i64,
    /// Every instruction of its loop so far.
    pub issues: Vec<Issue>,
    /// The barriers that it has reached, and whether it is still held at the last.
    pub barriers: usize,
    pub is_held: bool,
    /// What it is doing or waiting for.
    pub state: Stall,
    free_at: u64,
    /// When each register has its value.
    ready: Vec<u64>,
    /// When each operation that `lgkmcnt` counts is done, and each that `vmcnt` counts, with its bytes.
    local: Vec<u64>,
    global: Vec<(u64, u32)>,
}

impl<'a> Wave<'a> {
    pub fn new(role: &'a Role, block: usize) -> Self {
        Self {
            role,
            block,
            priority: role.priority,
            issues: Vec::new(),
            barriers: role.lag,
            is_held: role.lag > 0,
            state: Stall::Barrier,
            free_at: 0,
            ready: vec![0; Register::COUNT],
            local: Vec::new(),
            global: Vec::new(),
        }
    }

    pub fn trips(&self) -> f64 {
        self.issues.len() as f64 / self.role.trip.len() as f64
    }

    pub fn bytes_in_flight(&self) -> u32 {
        self.global.iter().map(|load| load.1).sum()
    }

    fn instruction(&self, ahead: usize) -> &'a Instruction {
        &self.role.trip[(self.issues.len() + ahead) % self.role.trip.len()]
    }

    /// Loads are left to the waits, as on the chip. An MFMA can add to the sums of the one before it at once.
    fn lacks_operand(&self, next: &Instruction, now: u64) -> bool {
        let is_chained = |n: usize| next.class == Class::Matrix && (n == 0 || n == 3);
        let operands = next.operands.iter().enumerate().filter(|(n, _)| !is_chained(*n));
        operands.flat_map(|(_, operand)| operand.registers()).any(|register| self.ready[register.0] > now)
    }

    fn obstacle(&self, next: &Instruction, units: &Units, now: u64) -> Option<Stall> {
        let exceeds = |counter, count: usize| next.number(counter).is_some_and(|most| count as i64 > most);
        let queued = || units.lds_starts.iter().rev().take_while(|start| **start > now).count();
        Some(match next.class {
            _ if self.is_held => Stall::Barrier,
            Class::Matrix | Class::Packed if units.matrix > now => Stall::Matrix,
            _ if self.lacks_operand(next, now) => Stall::Dependency,
            Class::Matrix | Class::Packed | Class::Vector | Class::Transcendental if units.vector > now => {
                Stall::Vector
            }
            Class::Lds(_) if queued() >= LDS_QUEUE => Stall::Lds,
            Class::Load(_) | Class::Store if self.global.len() >= MAX_VMCNT => Stall::Memory,
            Class::Lds(_) | Class::Load(_) | Class::Store if units.memory > now => Stall::MemoryIssue,
            Class::Wait if exceeds("vmcnt", self.global.len()) => Stall::Memory,
            Class::Wait if exceeds("lgkmcnt", self.local.len()) => Stall::Lds,
            Class::Scalar | Class::ScalarLoad | Class::Branch if units.scalar > now => Stall::Scalar,
            _ => return None,
        })
    }

    /// Occupies the units, and gives what the wave is then busy with.
    fn issue(&mut self, next: &Instruction, units: &mut Units, now: u64, latency: u64) -> Stall {
        let cost = Cost::of(next);
        let is_taken = next.class == Class::Branch && self.instruction(1).address != next.end;
        self.free_at = now + if is_taken { TAKEN_BRANCH } else { cost.wave };
        self.priority = next.immediate_of("s_setprio").unwrap_or(self.priority);
        match next.class {
            Class::Matrix | Class::Packed | Class::Vector | Class::Transcendental => {
                units.vector = now + cost.vector;
                units.matrix = units.matrix.max(now + cost.matrix);
                let done = if cost.matrix > 0 { units.matrix + MATRIX_DRAIN } else { units.vector };
                let results = next.operands[..next.results()].iter().flat_map(Operand::registers);
                results.for_each(|register| self.ready[register.0] = done);
                return Stall::Vector;
            }
            Class::Lds(_) => {
                let start = units.lds.max(now);
                units.lds = start + cost.lds;
                units.lds_starts.push(start);
                self.local.push(start + LDS_LATENCY);
            }
            Class::Load(bytes) => self.global.push((now + latency, 64 * bytes)),
            Class::Store => self.global.push((now + latency, 0)),
            Class::Barrier => {
                (self.barriers, self.is_held) = (self.barriers + 1, true);
                return Stall::Barrier;
            }
            Class::Wait | Class::End => return Stall::Scalar,
            Class::Scalar | Class::ScalarLoad | Class::Branch => {
                self.local.extend((next.class == Class::ScalarLoad).then_some(now + SCALAR_LATENCY));
                units.scalar = now + ISSUE;
                return Stall::Scalar;
            }
        }
        units.memory = now + ISSUE;
        Stall::MemoryIssue
    }

    /// Issues the next instruction if it can. Global memory answers after `latency`.
    pub fn step(&mut self, units: &mut Units, now: u64, latency: u64) {
        self.local.retain(|done| *done > now);
        self.global.retain(|load| load.0 > now);
        if self.free_at > now {
            return;
        }
        let next = self.instruction(0);
        self.state = self.obstacle(next, units, now).unwrap_or_else(|| {
            let waited = now - self.free_at;
            let issue = Issue { at: now, waited, stall: (waited > 0).then_some(self.state) };
            let state = self.issue(next, units, now, latency);
            self.issues.push(issue);
            state
        });
    }
}
