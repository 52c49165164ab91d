//! Which options a random attention problem has, and a short list of seeds in which every two meet.

use fastrand::Rng;
use std::collections::HashSet;
use std::sync::LazyLock;

/// A recipe has one entry of each line.
const AXES: &[&[&str]] = &[
    &["bf16 queries", "f16 queries", "fp8 queries"],
    &["16-bit cache", "e4m3 cache", "e5m2 cache", "nvfp4 cache"],
    &["equal sizes", "unequal sizes", "values in keys", "rope cache", "shuffled"],
    &["dense", "rows", "packed", "table", "pooled table", "csr"],
    &["few rows", "some rows", "many rows"],
    &["no position", "host position", "device positions"],
    &["no key offset", "host key offset", "device key offsets"],
    &["causal", "right window", "open right"],
];
/// A recipe has each of these or not.
const FLAGS: &[&str] = &[
    "ragged",
    "left window",
    "cap",
    "relative bias",
    "alibi",
    "bias",
    "mask",
    "tree",
    "sinks",
    "custom",
    "lse",
    "device scales",
    "rope",
    "invariant",
    "shared pages",
    "query lengths",
    "chunks",
    "spans",
    "distance bias",
    "by request",
    "token scales",
];
/// These are drawn less often, since they rule out the fastest copies.
const RARE_FLAGS: &[&str] = &["odd sizes", "first slots", "key stride", "second type"];

pub struct Recipe(Vec<(&'static str, bool)>);

impl Recipe {
    /// Any that the contract allows.
    pub fn draw(seed: u64) -> Self {
        let mut rng = Rng::with_seed(!seed);
        loop {
            let mut entries: Vec<_> = AXES.iter().map(|axis| (axis[rng.usize(..axis.len())], true)).collect();
            entries.extend(FLAGS.iter().map(|flag| (*flag, rng.u8(..5) < 2)));
            entries.extend(RARE_FLAGS.iter().map(|flag| (*flag, rng.u8(..5) < 1)));
            if let Some(recipe) = Some(Self(entries)).filter(Self::is_allowed) {
                return recipe;
            }
        }
    }

    fn is_allowed(&self) -> bool {
        let has_any = |names: &[&str]| names.iter().any(|name| self.has(name));
        let suits_layout = match self.has("shuffled") {
            true => self.is_paged() && !has_any(&["odd sizes", "second type"]),
            false => !(self.has("nvfp4 cache") || self.has("values in keys") && self.has("second type")),
        };
        let has_fp8 =
            has_any(&["e4m3 cache", "e5m2 cache"]) || (self.has("second type") && !self.has("rope cache"));
        suits_layout && (has_fp8 || !self.has("token scales"))
    }

    pub fn is_paged(&self) -> bool {
        ["table", "pooled table", "csr"].iter().any(|name| self.has(name))
    }

    /// The same, with none of these flags.
    pub fn without(mut self, flags: &[&str]) -> Self {
        self.0.retain(|entry| !flags.contains(&entry.0));
        self
    }

    pub fn has(&self, name: &str) -> bool {
        let is_known = AXES.iter().chain(&[FLAGS, RARE_FLAGS]).any(|names| names.contains(&name));
        assert!(is_known, "no option is called {name:?}");
        self.0.contains(&(name, true))
    }

    fn pairs(&self) -> impl Iterator<Item = [(&'static str, bool); 2]> {
        (0..self.0.len()).flat_map(move |i| (0..i).map(move |j| [self.0[i], self.0[j]]))
    }
}

/// Chosen greedily.
pub fn covering_seeds() -> &'static [u64] {
    static SEEDS: LazyLock<Vec<u64>> = LazyLock::new(|| {
        // By seed, the pairs that no chosen one has.
        let mut new = Vec::from_iter((0..2000).map(|seed| Vec::from_iter(Recipe::draw(seed).pairs())));
        let choose = || {
            let best = (0..new.len()).max_by_key(|seed| new[*seed].len())?;
            let met = HashSet::<_>::from_iter(new[best].clone());
            new.iter_mut().for_each(|pairs| pairs.retain(|pair| !met.contains(pair)));
            (!met.is_empty()).then_some(best as u64)
        };
        Vec::from_iter(std::iter::from_fn(choose))
    });
    &SEEDS
}

#[test]
fn every_allowed_pair_of_options_occurs() {
    let met: HashSet<_> =
        covering_seeds().iter().flat_map(|seed| Vec::from_iter(Recipe::draw(*seed).pairs())).collect();
    let mut axes: Vec<Vec<_>> =
        AXES.iter().map(|axis| axis.iter().map(|name| (*name, true)).collect()).collect();
    axes.extend(FLAGS.iter().chain(RARE_FLAGS).map(|flag| vec![(*flag, true), (*flag, false)]));
    let mut absent = Vec::new();
    for (i, axis) in axes.iter().enumerate() {
        for (a, b) in axis.iter().flat_map(|a| axes[..i].concat().into_iter().map(move |b| (*a, b))) {
            absent.extend((!met.contains(&[a, b])).then_some([a.0, b.0]));
        }
    }
    let refused = [
        ["equal sizes", "nvfp4 cache"],
        ["unequal sizes", "nvfp4 cache"],
        ["values in keys", "nvfp4 cache"],
        ["rope cache", "nvfp4 cache"],
        ["dense", "nvfp4 cache"],
        ["dense", "shuffled"],
        ["rows", "nvfp4 cache"],
        ["rows", "shuffled"],
        ["packed", "nvfp4 cache"],
        ["packed", "shuffled"],
        ["token scales", "nvfp4 cache"],
        ["odd sizes", "nvfp4 cache"],
        ["odd sizes", "shuffled"],
        ["second type", "nvfp4 cache"],
        ["second type", "values in keys"],
        ["second type", "shuffled"],
    ];
    assert_eq!(absent, refused);
}
