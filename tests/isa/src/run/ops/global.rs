//! Accesses to global memory. One block runs at a time, so caches and scopes change nothing.

use super::atomic;
use super::decoder::{Action, Decoder, Place};
use super::transfer::Transfer;
use crate::code::{Class, Register};
use crate::run::memory::{LDS_APERTURE, Memory, Patch};
use crate::run::pending::{Access, LdsAccess, Queue};
use crate::run::wave::{Wave, lanes};
use anyhow::{Result, ensure};

/// The operands that make an address.
#[derive(Clone, Copy)]
struct Address {
    vector: Place,
    /// A pointer, or the four words that describe a buffer.
    base: Place,
    scalar: Place,
    offset: i64,
}

impl Address {
    /// Each active lane's, and how many bytes from there are in range. Past those, a buffer reads as zeros.
    fn of_lanes(self, wave: &Wave) -> Result<Vec<(u64, usize)>> {
        let offsets = self.vector.wide(wave).map(|at| at.wrapping_add_signed(self.offset));
        let (base, end) = if self.base.words == 4 {
            let [low, high] = [0, 2].map(|word| wave.scalar(Register(self.base.first.0 + word), 2));
            ensure!(low >> 63 == 0 && high >> 55 & 1 == 0, "only raw buffers are modelled");
            ((low << 16 >> 16) + u64::from(self.scalar.scalar(wave) as u32), Some(u64::from(high as u32)))
        } else {
            (self.base.scalar(wave), None)
        };
        let room = |offset| end.map_or(usize::MAX, |end: u64| end.saturating_sub(offset) as usize);
        Ok(lanes(wave.exec()).map(|lane| (base.wrapping_add(offsets[lane]), room(offsets[lane]))).collect())
    }
}

fn started(queue: Queue) -> Access {
    Access { queue, lds: Vec::new() }
}

/// The bytes of an access that are in range. Each word is, or is not, by itself.
fn in_range(size: usize, room: usize) -> usize {
    size.min(room - room % size.min(4))
}

fn fetch(addresses: &[(u64, usize)], size: usize, memory: &mut Memory) -> Result<Vec<u8>> {
    let mut bytes = vec![0; addresses.len() * size];
    for (&(address, room), to) in addresses.iter().zip(bytes.chunks_mut(size)) {
        if let size @ 1.. = in_range(size, room) {
            to[..size].copy_from_slice(memory.global(address, size)?);
        }
    }
    Ok(bytes)
}

fn load(to: Place, address: Address, transfer: Transfer, is_flat: bool) -> Action {
    Action::access(move |wave, memory| {
        let addresses = address.of_lanes(wave)?;
        if is_flat && addresses.iter().all(|lane| lane.0 >> 32 == LDS_APERTURE >> 32) {
            let patch = Patch::new(addresses.iter().map(|lane| lane.0 as u32), transfer.size, &memory.lds)?;
            transfer.fill(wave, to, 0, &patch.read(&memory.lds));
            return Ok(Access { queue: Queue::Lds, lds: vec![LdsAccess::Read(patch)] });
        }
        transfer.fill(wave, to, 0, &fetch(&addresses, transfer.size, memory)?);
        Ok(started(Queue::Global))
    })
}

/// The instruction's offset moves both the source and the place in LDS.
fn load_to_lds(address: Address, size: usize) -> Action {
    Action::access(move |wave, memory| {
        let first = (wave.scalar(Register::M0, 1) as u32 & 0x3_ffff).wrapping_add(address.offset as u32);
        let places =
            lanes(wave.exec()).map(|lane| first.wrapping_add((lane * size.next_power_of_two()) as u32));
        let patch = Patch::new(places, size, &memory.lds)?;
        let bytes = fetch(&address.of_lanes(wave)?, size, memory)?;
        patch.poison(&mut memory.lds);
        Ok(Access { queue: Queue::Global, lds: vec![LdsAccess::Landing(patch, bytes)] })
    })
}

fn store(from: Place, address: Address, transfer: Transfer) -> Action {
    Action::access(move |wave, memory| {
        let bytes = transfer.bytes(wave, from);
        for ((address, room), bytes) in address.of_lanes(wave)?.into_iter().zip(bytes.chunks(transfer.size)) {
            if let size @ 1.. = in_range(transfer.size, room) {
                memory.global(address, size)?.copy_from_slice(&bytes[..size]);
            }
        }
        Ok(started(Queue::Global))
    })
}

fn update(verb: &str, to: Option<Place>, from: Place, address: Address) -> Option<Action> {
    let function = atomic::function(verb)?;
    Some(Action::access(move |wave, memory| {
        let mut words = from.lanes(wave);
        for (lane, (address, _)) in lanes(wave.exec()).zip(address.of_lanes(wave)?) {
            let cell = &mut memory.global(address, 4)?.as_chunks_mut().0[0];
            let old = u32::from_le_bytes(*cell);
            (*cell, words[lane]) = (function(old, words[lane]).to_le_bytes(), old);
        }
        to.inspect(|to| to.set(wave, |lane| words[lane].into()));
        Ok(started(Queue::Global))
    }))
}

pub fn decode(it: &Decoder) -> Option<Action> {
    let _ = ["sc0", "sc1", "nt", "lds", "offen"].map(|flag| it.has(flag));
    let (results, offset) = (it.instruction.results(), it.number("offset").unwrap_or(0));
    let is_load = matches!(it.instruction.class, Class::Load(_));
    let (data, address) = if it.words[0] == "buffer" {
        let ([data], [vector, base, scalar]) = (it.places(0), it.places(it.operands.len().saturating_sub(3)));
        (data, Address { vector, base, scalar, offset })
    } else {
        let [vector, second, third] = it.places(results);
        let (data, base) = if is_load { (it.operands[0], second) } else { (second, third) };
        (data, Address { vector, base, scalar: Place::default(), offset })
    };
    let transfer = Transfer::new(it, it.instruction.lane_bytes());
    Some(match it.words[..] {
        ["buffer", "inv" | "wbl2"] => Action::Nothing,
        ["global", "load", "lds", _] | ["buffer", "load", _] if it.instruction.loads_to_lds() => {
            (transfer.size >= 4).then(|| load_to_lds(address, transfer.size))?
        }
        [space @ ("global" | "flat" | "buffer"), "load", _] => load(data, address, transfer, space == "flat"),
        ["global" | "buffer", "store", _] | ["global" | "buffer", "store", _, "d16", "hi"] => {
            store(data, address, transfer)
        }
        ["global", "atomic", verb] => update(verb, (results > 0).then_some(it.operands[0]), data, address)?,
        _ => return None,
    })
}

pub fn scalar_load(it: &Decoder) -> Option<Action> {
    let ([to, base, scalar], offset) = (it.places(0), it.number("offset").unwrap_or(0));
    (it.words[1] == "load").then(|| {
        Action::access(move |wave, memory| {
            let address = base.scalar(wave).wrapping_add(scalar.scalar(wave)).wrapping_add_signed(offset);
            for (n, word) in memory.global(address, 4 * to.words)?.as_chunks().0.iter().enumerate() {
                wave.set_scalar(Register(to.first.0 + n), 1, u32::from_le_bytes(*word).into());
            }
            Ok(started(Queue::Scalar))
        })
    })
}
