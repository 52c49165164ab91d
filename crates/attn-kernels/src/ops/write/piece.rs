//! A thread's piece of some rows of a token: how it is read, weighted and turned.

use super::blueprint::{PartType, RopeType, SegmentType, Step, WriteArgs};
use crate::abi::number::element_of;
use attn_spec::{DType, Pairing};
use cubecl::prelude::*;

/// Where a run stands in RoPE. One that is not turned stands for the last that is.
#[derive(CubeType)]
struct Pair {
    is_turned: bool,
    /// Its first angle, and whether it has the second elements of their pairs.
    angle: u32,
    is_second: bool,
    /// The first column of the run that has its partners.
    other: u32,
}

#[cube]
impl Pair {
    fn of(
        column: u32,
        #[comptime] rope: RopeType,
        #[comptime] segment: SegmentType,
        #[comptime] run: usize,
    ) -> Pair {
        let (half, from) = comptime![(rope.size / 2, segment.turned_from.unwrap())];
        let is_turned = if rope.size == segment.pieces() * segment.format.piece_values {
            true.runtime()
        } else {
            column - from < rope.size
        };
        let at = (column - from).min(rope.size - run as u32);
        if rope.pairing == Pairing::Halves {
            Pair { is_turned, angle: at % half, is_second: at >= half, other: from + (at + half) % rope.size }
        } else {
            Pair { is_turned, angle: at / 2, is_second: at % 2 == 1, other: from + (at ^ (run as u32 % 2)) }
        }
    }
}

/// What is the same for the piece in every head. Each value becomes `own * keep + partner * take`.
#[derive(CubeType)]
struct Mix {
    keep: Array<f32>,
    take: Array<f32>,
    /// For each run, 1 if it is turned at all.
    is_turned: Array<u32>,
}

#[cube]
impl Mix {
    fn new(
        column: u32,
        position: u32,
        args: &WriteArgs,
        #[comptime] step: Step,
        #[comptime] part: PartType,
    ) -> Mix {
        let (run, values) = comptime![(args.bp.run as usize, step.segment.format.piece_values as usize)];
        let mut mix = Mix {
            keep: Array::<f32>::new(values),
            take: Array::<f32>::new(values),
            is_turned: Array::<u32>::new(values / run),
        };
        #[unroll]
        for n in 0..values / run {
            let first = column + (n * run) as u32;
            let weights = weights(first, args, step, part);
            #[unroll]
            for i in 0..run {
                mix.keep[n * run + i] = weights[i];
            }
            if step.segment.turned_from.is_some() {
                mix.turn(n, first, position, args, step, part);
            }
        }
        mix
    }

    /// For the `n`th run, which starts at the column `first`.
    fn turn(
        &mut self,
        #[comptime] n: usize,
        first: u32,
        position: u32,
        args: &WriteArgs,
        #[comptime] step: Step,
        #[comptime] part: PartType,
    ) {
        let rope = comptime![args.bp.rope.unwrap()];
        let (run, in_halves) = comptime![(args.bp.run as usize, rope.pairing == Pairing::Halves)];
        let pair = Pair::of(first, rope, step.segment, run);
        self.is_turned[n] = pair.is_turned as u32;
        let (sharers, count) = comptime![if in_halves { (1usize, run) } else { (2, run.div_ceil(2)) }];
        let table = args.rows.index(rope.table);
        let start = table.start(0u32, 0u32, position);
        let cosines = table.read(start, pair.angle, rope.size.runtime(), count);
        let sines = table.read(start, rope.size / 2 + pair.angle, rope.size.runtime(), count);
        let weights = weights(pair.other, args, step, part);
        #[unroll]
        for i in 0..run {
            let (cos, sin) = (
                element_of(&cosines, i / sharers, table.ty.dtype),
                element_of(&sines, i / sharers, table.ty.dtype),
            );
            let is_second = if !in_halves && run > 1 { (i % 2 == 1).runtime() } else { pair.is_second };
            self.keep[n * run + i] *= select(pair.is_turned, cos, 1.0f32);
            self.take[n * run + i] =
                weights[comptime![partner_in_run(i, rope, run)]] * select(is_second, sin, -sin);
        }
    }
}

/// Where the partner of element `i` lies in its run. In runs of eight, neighbours' are the run itself.
fn partner_in_run(i: usize, rope: RopeType, run: usize) -> usize {
    if rope.pairing == Pairing::Neighbours && run > 1 { i ^ 1 } else { i }
}

/// The norm's weights of the run from `column`, or ones.
#[cube]
fn weights(column: u32, args: &WriteArgs, #[comptime] step: Step, #[comptime] part: PartType) -> Array<f32> {
    let run = comptime![args.bp.run as usize];
    let mut weights = Array::<f32>::new(run);
    #[unroll]
    for i in 0..run {
        weights[i] = 1.0;
    }
    if let Some(weight) = comptime![part.weight.filter(|_| step.is_normed)] {
        let rows = args.rows.index(weight);
        let words = rows.read(rows.start(0u32, 0u32, 0u32), column, step.segment.size.runtime(), run);
        #[unroll]
        for i in 0..run {
            weights[i] = element_of(&words, i, rows.ty.dtype);
        }
    }
    weights
}

/// The words of each head's piece, and of its partners. A piece past the row's end stands for the last.
#[derive(CubeType)]
pub struct Pieces {
    pub exists: bool,
    pub column: u32,
    own: Sequence<Array<u32>>,
    partners: Sequence<Array<u32>>,
    #[cube(comptime)]
    dtype: DType,
    #[cube(comptime)]
    pub step: Step,
}

#[cube]
impl Pieces {
    pub fn read(
        lane: u32,
        token: u32,
        first_head: u32,
        args: &WriteArgs,
        #[comptime] step: Step,
        #[comptime] part: PartType,
    ) -> Pieces {
        let segment = comptime![step.segment];
        let source = args.rows.index(segment.source);
        let (values, run) = comptime![(segment.format.piece_values as usize, args.bp.run as usize)];
        let is_whole = comptime![step.ahead + part.lanes() <= segment.pieces()];
        let exists = if is_whole { true.runtime() } else { lane + step.ahead < segment.pieces() };
        let column = select(exists, lane + step.ahead, segment.pieces() - 1) * segment.format.piece_values;
        let rope = comptime![args.bp.rope.filter(|_| segment.turned_from.is_some())];

        let (mut own, mut partners) = (Sequence::<Array<u32>>::new(), Sequence::<Array<u32>>::new());
        #[unroll]
        for head in 0..part.together {
            let start = source.start(0u32, token, first_head + head);
            own.push(source.read(start, column, segment.size.runtime(), values));
            let mut words = Array::<u32>::new(comptime![values * source.ty.dtype.bytes() / 4]);
            if let Some(rope) = rope {
                #[unroll]
                for n in 0..values / run {
                    let first = Pair::of(column + (n * run) as u32, rope, segment, run).other;
                    source.load(&mut words, n * run, start, first, segment.size.runtime(), run);
                }
            }
            partners.push(words);
        }
        Pieces { exists, column, own, partners, dtype: comptime![source.ty.dtype], step }
    }

    pub fn sum_of_squares(&self, #[comptime] head: usize) -> f32 {
        let mut sum = 0.0f32;
        #[unroll]
        for i in 0..comptime![self.step.segment.format.piece_values as usize] {
            let x = element_of(self.own.index(head), i, self.dtype);
            sum = fma(x, x, sum);
        }
        select(self.exists, sum, 0.0f32)
    }

    /// Each head's values, with the norm's weights, turned to `position`, and if they have a norm, times their `inverses`.
    pub fn values(
        &self,
        position: u32,
        inverses: &Array<f32>,
        args: &WriteArgs,
        #[comptime] part: PartType,
    ) -> Sequence<Array<f32>> {
        let (step, run) = comptime![(self.step, args.bp.run as usize)];
        let rope = comptime![args.bp.rope.filter(|_| step.segment.turned_from.is_some())];
        let mix = Mix::new(self.column, position, args, step, part);
        let mut heads = Sequence::<Array<f32>>::new();
        #[unroll]
        for head in 0..part.together as usize {
            let mut values = Array::<f32>::new(step.segment.format.piece_values as usize);
            #[unroll]
            for i in 0..values.len() {
                let mut value = element_of(self.own.index(head), i, self.dtype);
                if step.is_normed || rope.is_some() {
                    value *= mix.keep[i];
                }
                if let Some(rope) = rope {
                    let at = comptime![i - i % run + partner_in_run(i % run, rope, run)];
                    let partner = element_of(self.partners.index(head), at, self.dtype);
                    value = select(mix.is_turned[i / run] == 1, fma(partner, mix.take[i], value), value);
                }
                values[i] = if step.is_normed { value * inverses[head] } else { value };
            }
            heads.push(values);
        }
        heads
    }
}
