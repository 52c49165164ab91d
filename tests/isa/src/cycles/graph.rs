//! The flow of control between instructions, and its loops.

use crate::code::{Class, Listing};
use anyhow::{Context, Result, ensure};
use std::collections::BTreeSet;

/// Nodes are indices of instructions.
pub struct Graph {
    pub successors: Vec<Vec<usize>>,
    predecessors: Vec<Vec<usize>>,
    /// The nodes that the entry reaches, so ordered that only the edges that close a loop go back.
    pub order: Vec<usize>,
    rank: Vec<usize>,
}

pub struct Loop {
    /// In the graph's order, so the header is first.
    pub nodes: Vec<usize>,
}

/// The nodes one or more edges from `start`, by edges that are allowed.
fn reach(edges: &[Vec<usize>], start: usize, allows: impl Fn(usize, usize) -> bool) -> BTreeSet<usize> {
    let (mut seen, mut stack) = (BTreeSet::new(), vec![start]);
    while let Some(from) = stack.pop() {
        stack.extend(edges[from].iter().filter(|to| allows(from, **to) && seen.insert(**to)));
    }
    seen
}

fn reverse_postorder(successors: &[Vec<usize>]) -> Vec<usize> {
    let (mut order, mut seen, mut stack) = (Vec::new(), BTreeSet::from([0]), vec![0]);
    while let Some(&node) = stack.last() {
        match successors[node].iter().find(|next| seen.insert(**next)) {
            Some(next) => stack.push(*next),
            None => order.extend(stack.pop()),
        }
    }
    order.reverse();
    order
}

impl Graph {
    pub fn new(listing: &Listing) -> Result<Self> {
        let count = listing.instructions.len();
        let (mut successors, mut predecessors) = (vec![Vec::new(); count], vec![Vec::new(); count]);
        for (node, instruction) in listing.instructions.iter().enumerate() {
            let text = &instruction.text;
            ensure!(!["s_setpc_b64", "s_swappc_b64"].contains(&&*instruction.name), "cannot follow `{text}`");
            if instruction.class != Class::End && instruction.name != "s_branch" && node + 1 < count {
                successors[node].push(node + 1);
            }
            if let Some(target) = instruction.target {
                successors[node]
                    .push(listing.index_of(target).with_context(|| format!("`{text}` leads nowhere"))?);
            }
            successors[node].iter().for_each(|next| predecessors[*next].push(node));
        }
        let (order, mut rank) = (reverse_postorder(&successors), vec![usize::MAX; count]);
        order.iter().enumerate().for_each(|(place, node)| rank[*node] = place);
        Ok(Self { successors, predecessors, order, rank })
    }

    pub fn goes_forward(&self, from: usize, to: usize) -> bool {
        self.rank[from] < self.rank[to]
    }

    /// Whether a wave can go from one to the other without starting any loop's next trip.
    pub fn leads(&self, from: usize, to: usize) -> bool {
        reach(&self.successors, from, |from, to| self.goes_forward(from, to)).contains(&to)
    }

    /// The smallest loop round a node. Taking away a loop's header leaves the loops inside it.
    pub fn innermost(&self, node: usize) -> Option<Loop> {
        let (mut region, mut found) = (BTreeSet::from_iter(self.order.iter().copied()), None);
        loop {
            let ahead = reach(&self.successors, node, |_, to| region.contains(&to));
            if !ahead.contains(&node) {
                return found;
            }
            region = reach(&self.predecessors, node, |_, to| ahead.contains(&to));
            let nodes: Vec<_> = self.order.iter().copied().filter(|node| region.contains(node)).collect();
            region.remove(&nodes[0]);
            found = Some(Loop { nodes });
        }
    }

    /// The loops that have an MFMA, and no such loop inside them.
    pub fn matrix_loops(&self, listing: &Listing) -> Vec<Loop> {
        let (mut loops, mut is_new_block) = (Vec::<Loop>::new(), true);
        for (node, instruction) in listing.instructions.iter().enumerate() {
            is_new_block |= instruction.class == Class::Branch || self.predecessors[node].len() > 1;
            if instruction.class == Class::Matrix && std::mem::take(&mut is_new_block) {
                let Some(new) = self.innermost(node) else { continue };
                loops.retain(|old| !old.nodes.contains(&new.nodes[0]) || old.nodes[0] == new.nodes[0]);
                if !loops.iter().any(|old| new.nodes.contains(&old.nodes[0])) {
                    loops.push(new);
                }
            }
        }
        loops
    }

    /// The stretches that are entered only at their start, and left only at their end.
    pub fn blocks(&self) -> impl Iterator<Item = &[usize]> {
        self.order.chunk_by(|a, b| self.successors[*a] == [*b] && self.predecessors[*b] == [*a])
    }
}
