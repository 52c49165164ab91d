//! A score and mask function from the user's crate.

#![allow(missing_docs, reason = "CubeCL leaves what it generates undocumented")]

use super::declare::identified_by;
use super::view::View;
use cubecl::{intrinsic, prelude::*};
use std::any::{TypeId, type_name};

/// The score of a key that a row does not see. It is far enough below any maximum to have no weight.
pub const HIDDEN: f32 = -3.402e38;

/// The query and the key that a score belongs to. Positions follow a tree mask, if there is one.
#[derive(CubeType)]
#[non_exhaustive]
pub struct Pair {
    /// The request.
    pub request: u32,
    /// The query head.
    pub head: u32,
    /// The query's number among all the tokens of the batch.
    pub token: u32,
    /// The query's number in its request.
    pub query: u32,
    /// The query's position.
    pub position: i32,
    /// The key's position. A tree can put that of a draft before the sequence, where it wraps: read it `as i32`.
    pub key: u32,
}

/// Changes scores and hides keys, after the built-in cap and biases and together with the built-in masks.
///
/// Both functions are also called for keys that something else hides, or that lie past the request's end.
#[cube]
pub trait Score: 'static {
    /// How many tensors the functions read: the length of `extras`.
    const EXTRAS: usize;

    /// The score that takes the place of `score`.
    fn score(score: f32, pair: &Pair, extras: &Sequence<View>) -> f32;

    /// Whether the query sees the key.
    fn is_visible(pair: &Pair, extras: &Sequence<View>) -> bool;
}

/// Bounds on the [`Pair`]s of a tile of scores. Each range includes its last.
#[derive(CubeType)]
#[non_exhaustive]
pub struct Span {
    /// The request.
    pub request: u32,
    /// The least query head.
    pub first_head: u32,
    /// The greatest.
    pub last_head: u32,
    /// The least number of a query in its request.
    pub first_query: u32,
    /// The greatest.
    pub last_query: u32,
    /// The least position of a query.
    pub first_position: i32,
    /// The greatest.
    pub last_position: i32,
    /// The least position of a key.
    pub first_key: u32,
    /// The greatest.
    pub last_key: u32,
}

/// A [`Score`] that can say what it does to a whole tile. Either answer may always be false.
#[cube]
pub trait TileScore: Score {
    /// Whether it hides every pair. Such a tile is skipped.
    fn hides(span: &Span, extras: &Sequence<View>) -> bool;

    /// Whether it shows every pair, and changes no score. It may then not be called for them.
    fn leaves_untouched(span: &Span, extras: &Sequence<View>) -> bool;
}

#[cube]
fn verdict<S: TileScore>(span: &Span, extras: &Sequence<View>) -> (bool, bool) {
    (S::hides(span, extras), S::leaves_untouched(span, extras))
}

#[cube]
fn visible_score<S: Score>(score: f32, pair: &Pair, extras: &Sequence<View>) -> f32 {
    select(S::is_visible(pair, extras) && score != HIDDEN, S::score(score, pair, extras), HIDDEN)
}

type Expand = fn(&Scope, NativeExpand<f32>, &PairExpand, &SequenceExpand<View>) -> NativeExpand<f32>;

type Judge = fn(&Scope, &SpanExpand, &SequenceExpand<View>) -> (NativeExpand<bool>, NativeExpand<bool>);

/// A [`Score`] as plain data.
#[derive(Clone, Copy)]
pub struct Hook {
    id: TypeId,
    name: &'static str,
    /// [`Score::EXTRAS`].
    pub extras: usize,
    expand: Expand,
    judge: Option<Judge>,
}

impl Hook {
    /// The hook of `S`.
    pub fn of<S: Score>() -> Self {
        Self {
            id: TypeId::of::<S>(),
            name: type_name::<S>(),
            extras: S::EXTRAS,
            expand: visible_score::expand::<S>,
            judge: None,
        }
    }

    /// The same, with what `S` says of tiles.
    pub fn of_tiles<S: TileScore>() -> Self {
        Self { id: TypeId::of::<(S, Span)>(), judge: Some(verdict::expand::<S>), ..Self::of::<S>() }
    }

    /// Whether it has those.
    pub fn judges_tiles(self) -> bool {
        self.judge.is_some()
    }
}

identified_by!(Hook.id);

/// A score, once the user's functions have seen it.
#[cube]
#[allow(unused_variables)]
pub fn apply_hook(score: f32, pair: &Pair, extras: &Sequence<View>, #[comptime] hook: Hook) -> f32 {
    intrinsic!(|scope| (hook.expand)(scope, score, pair, extras))
}

/// Whether the user's functions (hide a tile, leave it untouched).
#[cube]
#[allow(unused_variables)]
pub fn judge_tile(span: &Span, extras: &Sequence<View>, #[comptime] hook: Hook) -> (bool, bool) {
    intrinsic!(|scope| hook.judge.expect("only such a hook is asked")(scope, span, extras))
}
