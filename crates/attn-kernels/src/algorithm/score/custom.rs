//! The user's own function, if there is one.

use super::position::{Keys, Row};
use crate::abi::{Args, Item, Pair, apply_hook};
use crate::layout::RegisterTile;
use cubecl::prelude::*;

#[cube]
pub fn apply(scores: &mut RegisterTile, row: &Row, keys: &Keys, is_touched: bool, item: &Item, args: &Args) {
    if let Some(hook) = comptime![args.problem.custom] {
        let applies = if hook.judges_tiles() { is_touched } else { true.runtime() };
        if applies {
            #[unroll]
            for n in 0..scores.per_row {
                let pair = Pair {
                    request: row.request,
                    head: row.head,
                    token: row.request * args.scalars.uniform_len + row.token,
                    query: row.query,
                    position: row.position + item.key_offset as i32,
                    key: keys.place(n, item) - keys.lags[n],
                };
                scores.set(row.held, n, apply_hook(scores.get(row.held, n), &pair, &args.extras, hook));
            }
        }
    }
}
