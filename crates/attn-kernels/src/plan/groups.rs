//! Groups of requests, a thread for each, whose next keys are the same.
//!
//! Equal page ids at equal places of two tables are equal keys. Requests are grouped by one such id, and each is compared
//! with its group's leader: the one whose window starts first. Where they part, the group is divided again.

use super::reduce::list;
use super::request::Request;
use crate::abi::{NOWHERE, PlanScalars, div_ceil, index_at};
use cubecl::prelude::*;

/// The requests that a thread looks at together, and the page ids that it has in flight together.
const SCAN: u32 = 8;
const BATCH: u32 = 16;

/// By thread.
#[derive(CubeType)]
pub struct Board {
    /// What must be equal in a group. One that is in none has the page [`NOWHERE`].
    pages: Shared<[u32]>,
    kinds: Shared<[u32]>,
    rows: Shared<[u32]>,
    key_offsets: Shared<[u32]>,
    pub positions: Shared<[u32]>,
    pub first_entries: Shared<[u32]>,
    /// The keys that may be shared, and how many are the leader's.
    limits: Shared<[u32]>,
    matches: Shared<[u32]>,
    pub leaders: Shared<[u32]>,
}

/// One thread's request, on its way down the tree of prefixes.
#[derive(CubeType)]
pub struct Member {
    /// The threads in its group: how many, how many before it, and their leader.
    pub size: u32,
    pub rank: u32,
    pub leader: u32,
    /// The keys that all the group have in common.
    pub common: u32,
    /// The place of the id by which it is grouped next, and what else its group must agree on.
    probe: u32,
    kind: u32,
}

#[cube]
fn first_page(request: &Request, scalars: &PlanScalars) -> u32 {
    scalars.window.first_key(request.lengths.position, request.lengths.key_offset) / scalars.batch.page_size
}

#[cube]
fn page_at(entry: u32, table: &[u32], wide: u32) -> u32 {
    index_at(table, (entry << wide) as usize, wide == 1)
}

#[cube]
impl Board {
    pub fn new() -> Board {
        Board {
            pages: list::<u32>(),
            kinds: list::<u32>(),
            rows: list::<u32>(),
            key_offsets: list::<u32>(),
            positions: list::<u32>(),
            first_entries: list::<u32>(),
            limits: list::<u32>(),
            matches: list::<u32>(),
            leaders: list::<u32>(),
        }
    }

    /// Only keys before a request's first query are shared, and only by requests that fit a tile together.
    pub fn join(&mut self, request: &Request, exists: bool, scalars: &PlanScalars) -> Member {
        let (me, position) = (UNIT_POS_X as usize, request.lengths.position.max(0) as u32);
        let may_share = exists && request.rows > 0 && 2 * request.rows <= scalars.tile_rows;
        sync_cube();
        self.rows[me] = request.rows;
        self.key_offsets[me] = request.lengths.key_offset;
        self.positions[me] = position;
        self.first_entries[me] = request.lengths.first_entry;
        self.limits[me] =
            select(may_share, scalars.window.keys_before(position as i32).min(request.lengths.kv_len), 0u32);
        // Windows that start near each other all hold the same one of every so many pages.
        let step = (scalars.window.keys_before(scalars.window.left) / scalars.batch.page_size / 2).max(1);
        // Those in one chunk start together.
        let step = select(scalars.window.left as u32 + 1 == scalars.window.chunk, 1u32, step);
        let probe = div_ceil(first_page(request, scalars), step) * step;
        Member { size: 2u32, rank: 0u32, leader: UNIT_POS_X, common: 0u32, probe, kind: probe }
    }

    /// Divides each group by its next page id.
    pub fn divide(
        &mut self,
        member: &mut Member,
        count: u32,
        table: &[u32],
        wide: u32,
        scalars: &PlanScalars,
    ) {
        let me = UNIT_POS_X as usize;
        let mut page = NOWHERE.runtime();
        if member.size > 1 && member.probe < div_ceil(self.limits[me], scalars.batch.page_size) {
            page = page_at(self.first_entries[me] + member.probe, table, wide);
        }
        self.pages[me] = page;
        self.kinds[me] = member.kind;
        sync_cube();
        member.size = 0;
        member.rank = 0;
        let mut least = NOWHERE.runtime();
        for others in range_stepped(0u32, select(page == NOWHERE, 0u32, count), SCAN) {
            #[unroll]
            for i in 0..SCAN {
                let other = (others + i) as usize;
                if self.pages[other] == page {
                    let is_alike = (self.kinds[other] == member.kind)
                        & (self.rows[other] == self.rows[me])
                        & (self.key_offsets[other] == self.key_offsets[me]);
                    let leads = is_alike & (self.positions[other] < least);
                    member.size += is_alike as u32;
                    member.rank += (is_alike & (other < me)) as u32;
                    member.leader = select(leads, others + i, member.leader);
                    least = select(leads, self.positions[other], least);
                }
            }
        }
    }

    /// Finds how many keys each group has in common.
    pub fn compare(
        &mut self,
        member: &mut Member,
        request: &Request,
        count: u32,
        table: &[u32],
        wide: u32,
        scalars: &PlanScalars,
    ) {
        let (me, leader) = (UNIT_POS_X as usize, member.leader as usize);
        let limit = self.limits[me].min(self.limits[leader]);
        let mut end = select(member.size > 1, div_ceil(limit, scalars.batch.page_size), 0u32);
        let mut page = first_page(request, scalars).max(member.common / scalars.batch.page_size);
        while page < end {
            let last = (end - 1).min(page + BATCH);
            #[unroll]
            for i in 0..BATCH {
                let at = (page + i).min(last);
                let is_same = page_at(request.lengths.first_entry + at, table, wide)
                    == page_at(self.first_entries[leader] + at, table, wide);
                end = select(is_same, end, end.min(at));
            }
            page += BATCH;
        }
        self.matches[me] = (end * scalars.batch.page_size).min(limit);
        self.leaders[me] = select(member.size > 1, member.leader, NOWHERE);
        sync_cube();
        member.common = self.matches[me];
        for others in range_stepped(0u32, select(member.size > 1, count, 0u32), SCAN) {
            #[unroll]
            for i in 0..SCAN {
                let other = (others + i) as usize;
                member.common = select(
                    self.leaders[other] == member.leader,
                    member.common.min(self.matches[other]),
                    member.common,
                );
            }
        }
        member.probe = div_ceil(member.common, scalars.batch.page_size);
        member.kind = member.leader;
    }
}
