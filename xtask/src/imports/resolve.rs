//! From a path to the module that defines what it names, through any imports and re-exports.

use super::modules::{GLOB, Mention, Modules, Usage};

/// A module that a path names, or in which it names an item.
struct Found {
    module: Vec<String>,
    is_item: bool,
}

/// The names that are being looked up, with their modules. Globs may lead back to them.
type Trail = Vec<(Vec<String>, String)>;

impl Modules {
    /// `None` for a local variable, or a name from another crate that no module passes on.
    pub fn definer(&self, from: &[String], Mention { path, usage, .. }: &Mention) -> Option<Vec<String>> {
        let found = self.follow(from, path, &mut Trail::new());
        match (&path[..], usage) {
            // `#[macro_use]` needs no import.
            ([name], Usage::MacroCall) if found.as_ref().is_none_or(|found| !found.is_item) => {
                self.0.iter().find(|(_, module)| module.macros.contains(name)).map(|(name, _)| name.clone())
            }
            // A variable may be called like a module.
            ([_], Usage::Other) => found.filter(|found| found.is_item).map(|found| found.module),
            _ => found.map(|found| found.module),
        }
    }

    fn follow(&self, from: &[String], path: &[String], trail: &mut Trail) -> Option<Found> {
        let mut module = from.to_vec();
        for (index, segment) in path.iter().enumerate() {
            match segment.as_str() {
                "crate" => module.clear(),
                "super" => _ = module.pop()?,
                "self" => {}
                GLOB => break,
                name => match self.look_up(&module, name, index + 1 == path.len(), trail) {
                    Some(found) if found.is_item => return Some(found),
                    Some(found) => module = found.module,
                    // A macro made it, or a glob took it from another crate.
                    None => return (index > 0).then_some(Found { module, is_item: true }),
                },
            }
        }
        Some(Found { module, is_item: false })
    }

    /// A module and a function can share a name, and only the end of a path can be the function.
    fn look_up(&self, within: &[String], name: &str, is_last: bool, trail: &mut Trail) -> Option<Found> {
        let (module, step) = (&self.0[within], (within.to_vec(), name.to_owned()));
        let own_item = || Found { module: within.to_vec(), is_item: true };
        let child = [within, &[name.to_owned()]].concat();
        let mut all =
            Vec::from_iter(self.0.contains_key(&child).then_some(Found { module: child, is_item: false }));
        all.extend(module.items.contains(name).then(own_item));
        if !trail.contains(&step) {
            trail.push(step);
            for (_, path) in module.imports.iter().filter(|import| import.0 == name) {
                all.push(self.follow(within, path, trail).unwrap_or_else(own_item));
            }
            for (_, path) in module.imports.iter().filter(|import| import.0 == GLOB) {
                if all.is_empty()
                    && let Some(Found { module, is_item: false }) = self.follow(within, path, trail)
                {
                    all.extend(self.look_up(&module, name, is_last, trail));
                }
            }
            trail.pop();
        }
        all.into_iter().min_by_key(|found| found.is_item != is_last)
    }
}
