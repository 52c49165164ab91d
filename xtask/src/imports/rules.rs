//! The rules. Each gives a message for every place that breaks it.

use super::modules::{GLOB, Mention, Module, Modules};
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

/// What follows the name of `enum_name`, or of an alias of it, in a path.
fn member<'a>(module: &Module, mention: &'a Mention, enum_name: &str) -> Option<&'a String> {
    let is_alias = |name| {
        module.imports.iter().any(|(alias, path)| alias == name && path.ends_with(&[enum_name.into()]))
    };
    let [.., owner, member] = &mention.path[..] else { return None };
    (owner == enum_name || is_alias(owner)).then_some(member)
}

/// Outside the kernels' `chip`, only one function may name a variant or a constant of `Arch`: that which lowers a
/// `Target`.
pub fn chip_names(kernels: &Modules, launch: &Modules) -> Vec<String> {
    let Some(home) = kernels.0.values().find(|module| module.items.contains("Arch")) else {
        return vec!["the kernels have no type Arch, whose values this check looks for".into()];
    };
    let variants = home.enums.get("Arch").map_or(&[][..], Vec::as_slice);
    let constants = kernels.0.values().flat_map(|module| &module.constants);
    let constants = Vec::from_iter(constants.filter(|(_, ty)| ty == "Arch").map(|(name, _)| name));
    let names_chip = |module, mention: &Mention| {
        member(module, mention, "Arch").is_some_and(|name| name == GLOB || variants.contains(name))
            || mention.path.last().is_some_and(|name| constants.contains(&name))
    };

    let outside = kernels.0.iter().filter(|(name, _)| name.first().is_none_or(|top| top != "chip"));
    let (mut places, mut lowerings) = (BTreeMap::<_, BTreeSet<_>>::new(), BTreeSet::new());
    for (_, module) in outside.chain(&launch.0) {
        for mention in &module.mentions {
            let function = mention.function.as_ref().map(|name| format!(", in {name},"));
            let place = || format!("{}{}", module.file.display(), function.as_deref().unwrap_or_default());
            if names_chip(module, mention) {
                places.entry(place()).or_default().insert(mention.path.join("::"));
            }
            if function.is_some() && member(module, mention, "Target").is_some() {
                lowerings.insert(place());
            }
        }
    }
    lowerings.retain(|place| places.contains_key(place));
    places.retain(|place, _| lowerings.len() > 1 || !lowerings.contains(place));
    let message =
        |(place, names)| format!("{place} names a chip: {}", Vec::<String>::from_iter(names).join(", "));
    places.into_iter().map(message).collect()
}
