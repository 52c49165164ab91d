//! What is particular to the CPU: it checks indices first, and borrows its memory.

use crate::devices::On;
use crate::generate;
use crate::simple::{Simple, one_head};
use crate::support::check;
use attn_cases::{Case, Operation};
use attn_cpu::{Cpu, Isa, Slice};
use attn_launch::{Config, DType};

#[test]
fn refusals_write_nothing() {
    let with = |mut case: Case, damage: &dyn Fn(&mut Operation)| {
        damage(&mut case.operation);
        case
    };
    let sound = || Simple::paged(one_head(), 2, 1, &[&[0], &[1]], &[3, 3]);
    let (mut strided, mut custom) = (sound(), sound());
    strided.operands.q.strides = vec![1, 1, 2];
    custom.operands.extras = vec![custom.operands.q.clone()];
    let cases = [
        Simple::paged(one_head(), 2, 1, &[&[0], &[2]], &[3, 3]).into_case(),
        Simple::paged(one_head(), 2, 1, &[&[0], &[1]], &[3, 17]).into_case(),
        strided.into_case(),
        custom.into_case(),
        with(generate::append(1), &|call| {
            if let Operation::Append(write) = call {
                (write.k_cache.shape[0], write.v_cache.shape[0]) = (1, 1)
            }
        }),
        with(generate::mla_write(0), &|call| {
            if let Operation::WriteMla(write) = call {
                write.cache.shape[0] = 1
            }
        }),
        with(generate::page_copy(0), &|call| {
            if let Operation::CopyPages(copy) = call {
                copy.source.shape[0] = 1
            }
        }),
    ];
    let mut messages = Vec::from_iter(cases.iter().map(|case| {
        let mut outputs = case.initial_outputs();
        let error = case.write_on_cpu(&Cpu::new(), &mut outputs).unwrap_err();
        assert!(outputs == case.initial_outputs(), "{error}");
        error
    }));
    let Simple { buffers, config, batch, operands } = sound();
    let read_only = operands.map(|id| Slice::Shared(&buffers.0[*id]));
    messages.push(Cpu::new().attend(&config, &batch.map(|id| &buffers.0[*id][..]), read_only).unwrap_err());
    insta::assert_snapshot!(String::from_iter(messages.iter().map(|error| format!("{error}\n"))));
}

#[test]
fn keys_and_values_are_appended_to_one_pool() {
    let mut case = generate::append(0);
    let Operation::Append(write) = &mut case.operation else { unreachable!() };
    let values = case.buffers.0[write.v_cache.buffer].clone();
    let pool = &mut case.buffers.0[write.k_cache.buffer];
    (write.v_cache.buffer, write.v_cache.offset) =
        (write.k_cache.buffer, write.v_cache.offset + pool.len() / 2);
    pool.extend(values);
    assert!(case.run_on_cpu(&Cpu::new()).unwrap()[0] == case.reference().unwrap()[0]);
}

/// A matrix unit's blocks of rows then start and end at different tiles of keys.
#[test]
fn long_prompts_have_tall_tiles() {
    let causal = Config::new(DType::BF16, 192, 64, 8).with_causal(true);
    for config in [causal.clone(), causal.with_window_left(37)] {
        let case = generate::plain(config, 389, 400);
        for isa in [Isa::Amx, Isa::NeonBf16, Isa::Scalar].into_iter().filter(|isa| isa.is_available()) {
            check(&isa.to_string(), &case, &*On::Cpu(isa).runner());
        }
    }
}
