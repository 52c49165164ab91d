//! What the first and the second half of a block's waves each run.

use super::graph::Graph;
use super::path::steady_trip;
use crate::code::{Class, Instruction, Listing};
use anyhow::{Context, Result};
use std::cmp::Reverse;

/// A wave's steady state.
#[derive(Clone, Debug)]
pub struct Role {
    /// One trip round its loop.
    pub trip: Vec<Instruction>,
    /// The barriers that it passes before its loop, beyond those of the other half.
    pub lag: usize,
    /// Its priority as it enters the loop.
    pub priority: i64,
}

impl Role {
    /// How many instructions of a trip pass a test.
    pub fn count(&self, test: impl Fn(&Instruction) -> bool) -> usize {
        self.trip.iter().filter(|instruction| test(instruction)).count()
    }

    /// The bytes that the wave loads in a trip, if all its lanes are active.
    pub fn bytes_loaded(&self) -> u32 {
        self.trip.iter().map(|step| if let Class::Load(bytes) = step.class { 64 * bytes } else { 0 }).sum()
    }

    /// The multiplications of its MFMAs in a trip.
    pub fn products(&self) -> u32 {
        let mfmas = self.trip.iter().filter(|step| step.class == Class::Matrix);
        let shapes = mfmas.filter_map(|mfma| mfma.name.split('_').find(|word| word.contains('x')));
        shapes.map(|shape| shape.split('x').flat_map(str::parse::<u32>).product::<u32>()).sum()
    }

    fn mfmas(&self) -> usize {
        self.count(|instruction| instruction.class == Class::Matrix)
    }

    /// The MFMAs from each barrier to the next.
    fn phases(&self) -> Vec<usize> {
        let phases = self.trip.split(|instruction| instruction.class == Class::Barrier);
        phases.map(|phase| phase.iter().filter(|step| step.class == Class::Matrix).count()).collect()
    }
}

/// The barriers passed and the priority, on the way to a loop that has the fewest barriers, then instructions.
/// Barriers in `stagger` are taken, wherever they can be.
fn entry(listing: &Listing, graph: &Graph, header: usize, stagger: &[usize]) -> (usize, i64) {
    let mut best = vec![None; listing.instructions.len()];
    best[0] = Some((Reverse(0), 0, 0, 0));
    for &node in &graph.order {
        let (Some((Reverse(taken), barriers, length, priority)), here) =
            (best[node], &listing.instructions[node])
        else {
            continue;
        };
        let taken = taken + usize::from(stagger.contains(&node));
        let barriers = barriers + usize::from(here.class == Class::Barrier);
        let after =
            (Reverse(taken), barriers, length + 1, here.immediate_of("s_setprio").unwrap_or(priority));
        for &next in graph.successors[node].iter().filter(|next| graph.goes_forward(node, **next)) {
            best[next] = Some(best[next].map_or(after, |old| after.min(old)));
        }
    }
    best[header].map_or((0, 0), |(_, barriers, _, priority)| (barriers, priority))
}

/// Barriers with only scalar work round them. If a branch can skip one, it is there to hold some waves back.
/// Those of another loop, such as that of idle waves, are not on the way to `header`.
fn lone_barriers(listing: &Listing, graph: &Graph, header: usize) -> Vec<usize> {
    let class = |node: &usize| listing.instructions[*node].class;
    let is_idle = |node| matches!(class(node), Class::Barrier | Class::Scalar | Class::Wait | Class::Branch);
    let idle = graph.blocks().filter(|block| block.iter().all(is_idle));
    let is_on_the_way = |node| graph.innermost(node).is_none_or(|body| body.nodes.contains(&header));
    idle.flatten().copied().filter(|node| class(node) == Class::Barrier && is_on_the_way(*node)).collect()
}

/// The roles of the two halves. They may be the same.
pub fn find(listing: &Listing) -> Result<[Role; 2]> {
    let graph = Graph::new(listing)?;
    let role = |trip: &[usize], stagger: &[usize]| {
        let (lag, priority) = entry(listing, &graph, trip[0], stagger);
        Role { trip: trip.iter().map(|node| listing.instructions[*node].clone()).collect(), lag, priority }
    };
    let loops = graph.matrix_loops(listing);
    let trips = loops.iter().filter_map(|body| steady_trip(listing, &graph, body));
    let mut candidates: Vec<_> = trips.map(|trip| (role(&trip, &[]), trip)).collect();
    candidates.retain(|(role, _)| role.mfmas() > 0);
    // A loop for the last tiles loads nothing, and one for masked tiles is longer.
    candidates.sort_by_key(|(role, _)| (role.bytes_loaded() == 0, 1000 * role.trip.len() / role.mfmas()));
    let ((main, trip), others) = candidates.split_first().context("no loop has an MFMA")?;

    // The other half's loop does the same work out of step, and no wave runs both.
    let twin = others.iter().find(|(other, other_trip)| {
        (other.mfmas(), other.phases().len()) == (main.mfmas(), main.phases().len())
            && (other.phases(), other.lag) != (main.phases(), main.lag)
            && !graph.leads(trip[0], other_trip[0])
            && !graph.leads(other_trip[0], trip[0])
    });
    let second =
        twin.map_or_else(|| role(trip, &lone_barriers(listing, &graph, trip[0])), |twin| twin.0.clone());
    let (mut roles, common) = ([main.clone(), second.clone()], main.lag.min(second.lag));
    roles.sort_by_key(|role| role.trip[0].address);
    roles.iter_mut().for_each(|role| role.lag -= common);
    Ok(roles)
}
