//! The steady state of a loop: the trip that does all of a tile's work, and the least besides.

use super::costs::{Cost, MAX_VMCNT};
use super::flags::{Effect, Flags};
use super::graph::{Graph, Loop};
use crate::code::{Class, Instruction, Listing, Register};
use std::collections::{BTreeMap, BTreeSet};

/// A block with this many exponentials, or wide accesses to LDS, works on a tile and not on its bookkeeping.
const BULK: usize = 4;

/// Compared in order, and more is better: MFMAs, no stores, bytes loaded, bulk work, lenient waits, few cycles.
type Merit = [i64; 6];

/// The best way to a node with given flags, and the node and flags before it.
type Arrivals = BTreeMap<Flags, (Merit, Option<(usize, Flags)>)>;

fn is_bulky(instruction: &Instruction) -> bool {
    instruction.class == Class::Lds(16)
        || instruction.name.contains("_tr_")
        || instruction.name == "v_exp_f32"
}

fn merit(instruction: &Instruction, is_in_bulk: bool) -> Merit {
    let (class, cost) = (instruction.class, Cost::of(instruction));
    [
        i64::from(class == Class::Matrix),
        -i64::from(class == Class::Store),
        if let Class::Load(bytes) = class { bytes.into() } else { 0 },
        i64::from(is_in_bulk && is_bulky(instruction)),
        instruction.number("vmcnt").map_or(0, |left| left - MAX_VMCNT as i64),
        -(cost.wave.max(cost.vector) as i64),
    ]
}

fn merits(listing: &Listing, graph: &Graph) -> Vec<Merit> {
    let mut merits = vec![Merit::default(); listing.instructions.len()];
    for block in graph.blocks() {
        let is_bulk = block.iter().filter(|node| is_bulky(&listing.instructions[**node])).count() >= BULK;
        block.iter().for_each(|node| merits[*node] = merit(&listing.instructions[*node], is_bulk));
    }
    merits
}

/// One trip, from the header. A loop inside it is gone through once.
pub fn steady_trip(listing: &Listing, graph: &Graph, body: &Loop) -> Option<Vec<usize>> {
    let (header, merits) = (body.nodes[0], merits(listing, graph));
    let effects: BTreeMap<_, _> =
        body.nodes.iter().map(|node| (*node, Effect::of(&listing.instructions[*node]))).collect();
    let is_onward = |from, to| effects.contains_key(&to) && graph.goes_forward(from, to);

    // Forgetting the flags that no later branch depends on keeps the cases few.
    let mut needed = vec![BTreeSet::new(); merits.len()];
    for &node in body.nodes.iter().rev() {
        let onward = graph.successors[node].iter().filter(|next| is_onward(node, **next));
        needed[node] = onward.flat_map(|next| effects[next].needed_before(&needed[*next])).collect();
    }

    let mut arrivals = vec![Arrivals::new(); merits.len()];
    arrivals[header].insert(Flags::from([(Register::EXEC, true)]), (Merit::default(), None));
    let mut best = None;
    for &node in &body.nodes {
        for (flags, (so_far, _)) in arrivals[node].clone() {
            let merit: Merit = std::array::from_fn(|n| so_far[n] + merits[node][n]);
            for (after, is_taken) in effects[&node].outcomes(&flags, &needed[node]) {
                let successors = &graph.successors[node];
                let next = if is_taken == Some(true) { successors.last() } else { successors.first() };
                let (next, here) = (*next?, Some((node, flags.clone())));
                if next == header {
                    best = best.max(Some((merit, here)));
                } else if is_onward(node, next) && arrivals[next].get(&after).is_none_or(|old| old.0 < merit)
                {
                    arrivals[next].insert(after, (merit, here));
                }
            }
        }
    }
    let backwards = std::iter::successors(best?.1, |(node, flags)| arrivals[*node][flags].1.clone());
    let mut trip: Vec<_> = backwards.map(|(node, _)| node).collect();
    trip.reverse();
    Some(trip)
}
