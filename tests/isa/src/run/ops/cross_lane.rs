//! Moves between lanes that do not go through LDS.

use super::decoder::{Action, Decoder};
use crate::run::wave::{WAVE, Wave};
use anyhow::ensure;

/// In runs of `run` lanes, the odd runs of the first register change places with the even runs of the second.
fn swap(it: &Decoder, run: usize) -> Action {
    let [a, b] = it.places(0);
    // These say what an inactive lane gives, and here none may be.
    let _ = (it.has("fi"), it.has("bound_ctrl"));
    Action::Compute(Box::new(move |wave| {
        let (old_a, old_b, exec) = (a.lanes(wave), b.lanes(wave), wave.exec());
        ensure!(exec == 0 || exec == u64::MAX, "lanes diverged at a wave-wide operation");
        a.set(wave, |lane| if lane & run != 0 { old_b[lane - run] } else { old_a[lane] }.into());
        b.set(wave, |lane| if lane & run == 0 { old_a[lane + run] } else { old_b[lane] }.into());
        Ok(())
    }))
}

pub fn decode(it: &Decoder) -> Option<Action> {
    let [to, from, lane] = it.places(0);
    let named = move |wave: &Wave| lane.scalar(wave) as usize % WAVE;
    Some(match it.name {
        "readfirstlane_b32" => Action::compute(move |wave| {
            to.set_scalar(wave, from.lanes(wave)[wave.exec().trailing_zeros() as usize % WAVE].into());
        }),
        "readlane_b32" => {
            Action::compute(move |wave| to.set_scalar(wave, from.lanes(wave)[named(wave)].into()))
        }
        "writelane_b32" => Action::compute(move |wave| {
            let value = from.scalar(wave) as u32;
            wave.set_vector(to.first, 0, 1 << named(wave), |_| value);
        }),
        "swap_b32" => Action::compute(move |wave| {
            let (a, b) = (to.wide(wave), from.wide(wave));
            to.set(wave, |lane| b[lane]);
            from.set(wave, |lane| a[lane]);
        }),
        "permlane16_swap_b32" => swap(it, 16),
        "permlane32_swap_b32" => swap(it, 32),
        _ => return None,
    })
}
