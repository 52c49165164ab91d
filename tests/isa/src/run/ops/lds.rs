//! Accesses to LDS, and permutations through it.

use super::atomic;
use super::decoder::{Action, Decoder, Place};
use super::transfer::Transfer;
use crate::run::memory::Patch;
use crate::run::pending::{Access, LdsAccess, Queue};
use crate::run::wave::{Lanes, WAVE, Wave, lanes};
use anyhow::{Result, ensure};

fn patch(wave: &Wave, address: Place, offset: u32, size: usize, lds: &[u8]) -> Result<Patch> {
    let addresses = address.lanes(wave);
    Patch::new(lanes(wave.exec()).map(|lane| addresses[lane].wrapping_add(offset)), size, lds)
}

/// One offset, or those of a pair, which are in units of `unit` bytes.
fn offsets(it: &Decoder, unit: Option<usize>) -> Vec<u32> {
    let offset = |key| it.number(key).unwrap_or(0) as u32;
    unit.map_or_else(
        || vec![offset("offset")],
        |unit| ["offset0", "offset1"].map(|key| offset(key) * unit as u32).into(),
    )
}

fn read(it: &Decoder, transfer: Transfer, offsets: Vec<u32>) -> Action {
    let [to, address] = it.places(0);
    Action::access(move |wave, memory| {
        let patches = offsets.iter().map(|offset| patch(wave, address, *offset, transfer.size, &memory.lds));
        let patches = patches.collect::<Result<Vec<_>>>()?;
        for (n, patch) in patches.iter().enumerate() {
            transfer.fill(wave, to, n * transfer.size / 4, &patch.read(&memory.lds));
        }
        Ok(Access { queue: Queue::Lds, lds: patches.into_iter().map(LdsAccess::Read).collect() })
    })
}

fn write(it: &Decoder, transfer: Transfer, offsets: Vec<u32>) -> Action {
    let ([address], sources) = (it.places(0), it.places::<2>(1));
    Action::access(move |wave, memory| {
        let write = |(offset, from): (&u32, Place)| {
            let (patch, bytes) =
                (patch(wave, address, *offset, transfer.size, &memory.lds)?, transfer.bytes(wave, from));
            patch.write(&mut memory.lds, &bytes);
            Ok(LdsAccess::Write(patch, bytes))
        };
        Ok(Access { queue: Queue::Lds, lds: offsets.iter().zip(sources).map(write).collect::<Result<_>>()? })
    })
}

/// Other waves see an atomic at once, since poison in its place would spoil theirs.
fn update(it: &Decoder, function: fn(u32, u32) -> u32) -> Action {
    let (results, offset) = (it.instruction.results(), offsets(it, None)[0]);
    let (to, [address, from]) = ((results > 0).then_some(it.operands[0]), it.places(results));
    Action::access(move |wave, memory| {
        let (addresses, mut words) = (address.lanes(wave), from.lanes(wave));
        for lane in lanes(wave.exec()) {
            let cell = Patch::new([addresses[lane].wrapping_add(offset)].into_iter(), 4, &memory.lds)?;
            let old = u32::from_le_bytes(cell.read(&memory.lds).as_chunks().0[0]);
            cell.write(&mut memory.lds, &function(old, words[lane]).to_le_bytes());
            words[lane] = old;
        }
        to.inspect(|to| to.set(wave, |lane| words[lane].into()));
        Ok(Access { queue: Queue::Lds, lds: Vec::new() })
    })
}

/// What each 16 lanes read is a matrix with rows of 16 elements, and each of them receives a column.
fn read_transposed(it: &Decoder, element: usize) -> Action {
    let ([to, address], transfer, offset) = (it.places(0), Transfer::new(it, 8), offsets(it, None)[0]);
    Action::access(move |wave, memory| {
        ensure!(wave.exec() == u64::MAX, "lanes diverged at a wave-wide operation");
        let is_aligned = |at: &u32| at.wrapping_add(offset).is_multiple_of(8);
        ensure!(address.lanes(wave).iter().all(is_aligned), "a misaligned access to LDS");
        let patch = patch(wave, address, offset, 8, &memory.lds)?;
        let rows = patch.read(&memory.lds);
        let columns: [u8; 8 * WAVE] = std::array::from_fn(|at| {
            let (lane, row) = (at / 8, at % 8 / element);
            rows[lane / 16 * 128 + (16 * row + lane % 16) * element + at % element]
        });
        transfer.fill(wave, to, 0, &columns);
        Ok(Access { queue: Queue::Lds, lds: vec![LdsAccess::Read(patch)] })
    })
}

/// Each lane receives the word of the lane that `sources` names for it, or zero if that is inactive.
fn gather(to: Place, from: Place, sources: impl Fn(&Wave) -> Lanes + Send + 'static) -> Action {
    Action::access(move |wave, _| {
        let (words, sources, exec) = (from.wide(wave), sources(wave), wave.exec());
        to.set(wave, |lane| words[sources[lane] as usize] * (exec >> sources[lane] & 1));
        Ok(Access { queue: Queue::Lds, lds: Vec::new() })
    })
}

fn swizzle(pattern: &str) -> Option<Lanes> {
    let (name, numbers) = pattern.strip_prefix("swizzle(")?.strip_suffix(')')?.split_once(',')?;
    let numbers: Vec<u32> = numbers.split(',').map(|number| number.parse().ok()).collect::<Option<_>>()?;
    let source: fn(u32, &[u32]) -> u32 = match name {
        "SWAP" => |lane, n| lane ^ n[0],
        "REVERSE" => |lane, n| lane ^ (n[0] - 1),
        "BROADCAST" => |lane, n| lane / n[0] * n[0] + n[1],
        "QUAD_PERM" => |lane, n| lane / 4 * 4 + n[lane as usize % 4],
        _ => return None,
    };
    Some(std::array::from_fn(|lane| source(lane as u32, &numbers)))
}

/// `size` is all the bytes of a lane.
pub fn decode(it: &Decoder, size: usize) -> Option<Action> {
    let [to, a, b] = it.places(0);
    Some(match it.words[1..] {
        ["read", "b64", "tr", "b16"] => read_transposed(it, 2),
        ["read", "b64", "tr", "b8"] => read_transposed(it, 1),
        ["read", _] => read(it, Transfer::new(it, size), offsets(it, None)),
        ["read2", _] => read(it, Transfer::new(it, size / 2), offsets(it, Some(size / 2))),
        ["read2st64", _] => read(it, Transfer::new(it, size / 2), offsets(it, Some(32 * size))),
        ["write", _] | ["write", _, "d16", "hi"] => write(it, Transfer::new(it, size), offsets(it, None)),
        ["write2", _] => write(it, Transfer::new(it, size / 2), offsets(it, Some(size / 2))),
        ["write2st64", _] => write(it, Transfer::new(it, size / 2), offsets(it, Some(32 * size))),
        ["bpermute", "b32"] => {
            let offset = offsets(it, None)[0];
            gather(to, b, move |wave| a.lanes(wave).map(|byte| byte.wrapping_add(offset) / 4 % WAVE as u32))
        }
        ["swizzle", "b32"] => {
            let sources = swizzle(it.text("offset")?)?;
            gather(to, a, move |_| sources)
        }
        _ => update(it, atomic::function(&it.name.replace("_rtn", ""))?),
    })
}
