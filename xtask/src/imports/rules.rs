//! The rules. Each gives a message for every place that breaks it.

use super::modules::Modules;
use std::collections::{BTreeMap, BTreeSet};

/// The top modules of attn-kernels, from the lowest.
const LAYERS: [&str; 8] = ["abi", "layout", "chip", "kv", "plan", "algorithm", "pipeline", "ops"];

/// The paths of two sibling modules, of which the first uses the second, and one place where it does.
type Uses = BTreeMap<(Vec<String>, Vec<String>), String>;

/// A module uses whatever its descendants do, and is used when they are.
fn uses(modules: &Modules) -> Uses {
    let mut uses = Uses::new();
    for (user, module) in &modules.0 {
        for mention in &module.mentions {
            let Some(used) = modules.definer(user, mention) else { continue };
            let Some(fork) = user.iter().zip(&used).position(|(a, b)| a != b) else { continue };
            uses.entry((user[..=fork].into(), used[..=fork].into()))
                .or_insert_with(|| format!("{} names {}", module.file.display(), mention.path.join("::")));
        }
    }
    uses
}

/// The siblings that `start` uses, directly or not.
fn reach<'a>(uses: &'a Uses, start: &'a [String]) -> BTreeSet<&'a [String]> {
    let (mut reached, mut next) = (BTreeSet::new(), vec![start]);
    while let Some(module) = next.pop() {
        let used = uses.keys().filter(|pair| pair.0 == module).map(|pair| &pair.1[..]);
        next.extend(used.filter(|used| reached.insert(*used)));
    }
    reached
}

/// Sibling modules must not use each other, directly or through others.
pub fn circles(modules: &Modules) -> Vec<String> {
    let uses = uses(modules);
    let mut circles = BTreeMap::<_, String>::new();
    for ((user, used), place) in
        uses.iter().filter(|((user, used), _)| reach(&uses, used).contains(&user[..]))
    {
        let members = reach(&uses, user).into_iter().filter(|other| reach(&uses, other).contains(&user[..]));
        *circles.entry(Vec::from_iter(members.map(|member| member.join("::")))).or_default() +=
            &format!("\n  {} -> {}: {place}", user.join("::"), used.join("::"));
    }
    circles
        .into_iter()
        .map(|(members, places)| format!("a circle of {}:{places}", members.join(", ")))
        .collect()
}

/// Each top module of the kernels must be a layer, and use only lower ones.
pub fn layers(kernels: &Modules) -> Vec<String> {
    let height = |module: &[String]| LAYERS.iter().position(|layer| module == [*layer]);
    let strays = kernels.0.iter().filter(|(name, _)| name.len() == 1 && height(name).is_none());
    let strays = strays.map(|(_, module)| {
        format!("{} is in none of the layers {}", module.file.display(), LAYERS.join(", "))
    });
    let upward = uses(kernels).into_iter().filter_map(|((user, used), place)| {
        (height(&user)? < height(&used)?)
            .then(|| format!("{} uses {}, a higher layer: {place}", user[0], used[0]))
    });
    strays.chain(upward).collect()
}

/// An `Arch` does not tell which one it is, so only these types could single one out.
const CHIP_NAMES: [&str; 2] = ["Chip", "Target"];

/// Outside `chip`, the kernels must not name a chip.
pub fn chip_names(kernels: &Modules) -> Vec<String> {
    let outside = kernels.0.iter().filter(|(name, _)| name.first().is_none_or(|top| top != "chip"));
    let mentions =
        outside.flat_map(|(_, module)| module.mentions.iter().map(move |mention| (module, mention)));
    mentions
        .filter(|(_, mention)| mention.path.iter().any(|name| CHIP_NAMES.contains(&name.as_str())))
        .map(|(module, mention)| {
            format!("{} names a chip: {}", module.file.display(), mention.path.join("::"))
        })
        .collect()
}
