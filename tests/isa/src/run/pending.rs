//! The accesses that a wave has started, and that none of its waits has yet counted.

use super::memory::Patch;
use crate::code::Register;
use anyhow::{Result, ensure};
use std::collections::VecDeque;

/// What an access does to LDS.
pub enum LdsAccess {
    /// A load from global memory. Until it is counted, its place holds poison.
    Landing(Patch, Vec<u8>),
    /// Until it is counted, only its own wave sees it.
    Write(Patch, Vec<u8>),
    /// Until it is counted, no other wave may change what it reads.
    Read(Patch),
}

#[derive(Clone, Copy)]
pub enum Queue {
    /// Counted by `vmcnt`, in order.
    Global,
    /// Counted by `lgkmcnt`, in order.
    Lds,
    /// Counted by `lgkmcnt`, in any order, so only a wait for all is sure of one.
    Scalar,
}

/// What an instruction has started.
pub struct Access {
    pub queue: Queue,
    pub lds: Vec<LdsAccess>,
}

pub struct Pending {
    queues: [VecDeque<(Vec<Register>, Vec<LdsAccess>)>; 3],
    /// How many accesses each register awaits.
    awaited: [u32; Register::COUNT],
    /// What the reads would have got when the wave stopped at a barrier.
    seen: Vec<Vec<u8>>,
}

impl Pending {
    pub fn new() -> Self {
        Self { queues: Default::default(), awaited: [0; _], seen: Vec::new() }
    }

    pub fn start(&mut self, access: Access, results: &[Register]) {
        results.iter().for_each(|register| self.awaited[register.0] += 1);
        self.queues[access.queue as usize].push_back((results.to_vec(), access.lds));
    }

    /// Poison in a register could vanish in a maximum or a comparison, so any use of it is an error.
    pub fn require_arrived(&self, registers: &[Register]) -> Result<()> {
        match registers.iter().find(|register| self.awaited[register.0] > 0) {
            Some(register) => anyhow::bail!("{register} is used before a wait has counted its load"),
            None => Ok(()),
        }
    }

    fn drain(&mut self, queue: Queue, left: usize, lds: &mut [u8]) {
        let queue = &mut self.queues[queue as usize];
        for (registers, accesses) in queue.drain(..queue.len().saturating_sub(left)) {
            registers.iter().for_each(|register| self.awaited[register.0] -= 1);
            for access in accesses {
                if let LdsAccess::Landing(patch, bytes) = access {
                    patch.write(lds, &bytes);
                }
            }
        }
    }

    pub fn wait(&mut self, vmcnt: usize, lgkmcnt: usize, lds: &mut [u8]) {
        self.drain(Queue::Global, vmcnt, lds);
        self.drain(Queue::Lds, lgkmcnt, lds);
        self.drain(Queue::Scalar, if lgkmcnt == 0 { 0 } else { usize::MAX }, lds);
    }

    fn in_lds(&self) -> impl Iterator<Item = &LdsAccess> {
        self.queues[Queue::Lds as usize].iter().flat_map(|access| &access.1)
    }

    fn reread(&self, lds: &[u8]) -> Vec<Vec<u8>> {
        let read =
            |access: &_| if let LdsAccess::Read(patch) = access { Some(patch.read(lds)) } else { None };
        self.in_lds().filter_map(read).collect()
    }

    /// Before other waves run. A barrier waits for no access.
    pub fn suspend(&mut self, lds: &mut [u8]) {
        for access in self.in_lds() {
            if let LdsAccess::Write(patch, _) = access {
                patch.poison(lds);
            }
        }
        self.seen = self.reread(lds);
    }

    /// After they have.
    pub fn resume(&self, lds: &mut [u8]) -> Result<()> {
        ensure!(
            self.reread(lds) == self.seen,
            "another wave wrote LDS before a wait had counted a read of it"
        );
        for access in self.in_lds() {
            if let LdsAccess::Write(patch, bytes) = access {
                patch.write(lds, bytes);
            }
        }
        Ok(())
    }
}
