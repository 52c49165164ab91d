//! Applying a function of up to three words in every lane, under the modifiers that such instructions share.

use super::decoder::{Action, Decoder};
use super::selectors::{Dpp, Field, Source};

/// The function gets the sources, and the lane's number. One that `accumulates` has its result as a third source.
pub fn action(
    it: &Decoder,
    accumulates: bool,
    function: impl Fn([u32; 3], usize) -> u32 + Send + 'static,
) -> Option<Action> {
    let ([to], [a, b, c], dpp) = (it.places(0), Source::all(it, 1)?, Dpp::of(it));
    let field = Field::named(it, "dst_sel")?;
    let kept = match it.text("dst_unused") {
        None | Some("UNUSED_PAD") => 0,
        Some("UNUSED_PRESERVE") => u32::MAX,
        Some(_) => return None,
    };
    Some(Action::compute(move |wave| {
        let (a, b, old) = (a.lanes(wave), b.lanes(wave), to.lanes(wave));
        let c = if accumulates { old } else { c.lanes(wave) };
        let (a, mask) = dpp.as_ref().map_or((a, wave.exec()), |dpp| dpp.apply(&a, wave.exec()));
        wave.set_vector(to.first, 0, mask, |lane| {
            field.put(old[lane] & kept, function([a[lane], b[lane], c[lane]], lane))
        });
    }))
}
