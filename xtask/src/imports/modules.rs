//! A crate's modules, with the names that each defines, imports and mentions. Macros are read, not expanded.

use anyhow::{Context, Result};
use proc_macro2::{Spacing, TokenStream, TokenTree};
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use syn::visit::{self, Visit};
use syn::{Attribute, Expr, ExprLit, Item, Lit, Meta, UseTree};
use xshell::Shell;

/// The last segment of a glob's path.
pub const GLOB: &str = "*";

#[derive(Clone, Copy, PartialEq)]
pub enum Usage {
    Import,
    MacroCall,
    Other,
}

/// A path as it is written.
pub struct Mention {
    pub path: Vec<String>,
    pub usage: Usage,
}

#[derive(Default)]
pub struct Module {
    pub file: PathBuf,
    pub items: BTreeSet<String>,
    pub macros: BTreeSet<String>,
    /// Each name that a `use` brings in, or [`GLOB`], and the path that it comes from.
    pub imports: Vec<(String, Vec<String>)>,
    pub mentions: Vec<Mention>,
}

/// The modules of a crate, by their paths from its root.
pub struct Modules(pub BTreeMap<Vec<String>, Module>);

impl Modules {
    pub fn read(sh: &Shell, root: &Path, skips_tests: bool) -> Result<Self> {
        let mut reader = Reader { sh, skips_tests, modules: BTreeMap::new() };
        reader.add_file(Vec::new(), root, &root.with_file_name(""))?;
        Ok(Self(reader.modules))
    }
}

struct Reader<'a> {
    sh: &'a Shell,
    skips_tests: bool,
    modules: BTreeMap<Vec<String>, Module>,
}

impl Reader<'_> {
    /// The files of the module's children are in `folder`.
    fn add_file(&mut self, name: Vec<String>, file: &Path, folder: &Path) -> Result<()> {
        let parsed =
            syn::parse_file(&self.sh.read_file(file)?).with_context(|| file.display().to_string())?;
        self.add(name, file, folder, &parsed.items)
    }

    fn add(&mut self, name: Vec<String>, file: &Path, folder: &Path, items: &[Item]) -> Result<()> {
        let mut module = Module { file: file.into(), ..Module::default() };
        for item in items {
            match item {
                _ if self.skips_tests && is_for_tests(item) => {}
                Item::Mod(child) => {
                    let own = child.ident.to_string();
                    let (folder, name) = (folder.join(&own), [&name[..], &[own]].concat());
                    let flat = folder.with_extension("rs");
                    match (&child.content, given_path(&child.attrs).map(|path| file.with_file_name(path))) {
                        (Some((_, items)), _) => self.add(name, file, &folder, items)?,
                        (None, Some(file)) => self.add_file(name, &file, &file.with_file_name(""))?,
                        _ if self.sh.path_exists(&flat) => self.add_file(name, &flat, &folder)?,
                        _ => self.add_file(name, &folder.join("mod.rs"), &folder)?,
                    }
                }
                _ => {
                    module.define(item);
                    module.visit_item(item);
                }
            }
        }
        self.modules.insert(name, module);
        Ok(())
    }
}

/// The value of `#[path = "..."]`.
fn given_path(attributes: &[Attribute]) -> Option<String> {
    let attribute = attributes.iter().find(|attribute| attribute.path().is_ident("path"))?;
    match &attribute.meta.require_name_value().ok()?.value {
        Expr::Lit(ExprLit { lit: Lit::Str(path), .. }) => Some(path.value()),
        _ => None,
    }
}

fn is_for_tests(item: &Item) -> bool {
    let attributes = match item {
        Item::Fn(item) => &item.attrs,
        Item::Impl(item) => &item.attrs,
        Item::Mod(item) => &item.attrs,
        Item::Use(item) => &item.attrs,
        _ => return false,
    };
    attributes.iter().any(|attribute| match &attribute.meta {
        Meta::List(list) if list.path.is_ident("cfg") => {
            let condition = list.tokens.to_string().replace(' ', "");
            condition == "test" || condition.starts_with("all(test,")
        }
        meta => meta.path().is_ident("test"),
    })
}

impl Module {
    fn define(&mut self, item: &Item) {
        let name = match item {
            Item::Const(item) => &item.ident,
            Item::Enum(item) => &item.ident,
            Item::Fn(item) => &item.sig.ident,
            Item::Macro(syn::ItemMacro { ident: Some(name), .. }) => {
                self.macros.insert(name.to_string());
                name
            }
            Item::Macro(call) => {
                let words =
                    Vec::from_iter(call.mac.tokens.clone().into_iter().map(|token| token.to_string()));
                let keywords = ["const", "enum", "fn", "static", "struct", "trait", "type"];
                let definitions = words.windows(2).filter(|pair| keywords.contains(&&*pair[0]));
                return self.items.extend(definitions.map(|pair| pair[1].clone()));
            }
            Item::Static(item) => &item.ident,
            Item::Struct(item) => &item.ident,
            Item::Trait(item) => &item.ident,
            Item::Type(item) => &item.ident,
            Item::Union(item) => &item.ident,
            _ => return,
        };
        self.items.insert(name.to_string());
    }

    fn mention(&mut self, path: Vec<String>, usage: Usage) {
        self.mentions.extend((!path.is_empty()).then_some(Mention { path, usage }));
    }

    fn import(&mut self, prefix: &[String], tree: &UseTree) {
        let joined = |name: &syn::Ident| {
            Vec::from_iter(prefix.iter().cloned().chain((name != "self").then(|| name.to_string())))
        };
        let (alias, path) = match tree {
            UseTree::Path(tree) => {
                return self.import(&[prefix, &[tree.ident.to_string()]].concat(), &tree.tree);
            }
            UseTree::Group(group) => return group.items.iter().for_each(|tree| self.import(prefix, tree)),
            UseTree::Name(tree) => (None, joined(&tree.ident)),
            UseTree::Rename(tree) => (Some(tree.rename.to_string()), joined(&tree.ident)),
            UseTree::Glob(_) => (None, [prefix, &[GLOB.into()]].concat()),
        };
        self.imports.extend(alias.or(path.last().cloned()).map(|name| (name, path.clone())));
        self.mention(path, Usage::Import);
    }
}

fn segments(path: &syn::Path) -> Vec<String> {
    path.segments.iter().map(|segment| segment.ident.to_string()).collect()
}

impl<'ast> Visit<'ast> for Module {
    fn visit_item_use(&mut self, item: &'ast syn::ItemUse) {
        if item.leading_colon.is_none() {
            self.import(&[], &item.tree);
        }
    }

    fn visit_path(&mut self, path: &'ast syn::Path) {
        if path.leading_colon.is_none() {
            self.mention(segments(path), Usage::Other);
        }
        visit::visit_path(self, path);
    }

    fn visit_macro(&mut self, call: &'ast syn::Macro) {
        self.mention(segments(&call.path), Usage::MacroCall);
        self.visit_token_stream(&call.tokens);
    }

    /// Takes any words that `::` joins for a path.
    fn visit_token_stream(&mut self, tokens: &TokenStream) {
        let (mut path, mut colons) = (Vec::new(), 0);
        for token in tokens.clone() {
            match &token {
                TokenTree::Punct(mark)
                    if mark.as_char() == ':' && (colons == 1 || mark.spacing() == Spacing::Joint) =>
                {
                    colons += 1;
                    continue;
                }
                TokenTree::Ident(_) if colons == 2 => {}
                _ => self.mention(std::mem::take(&mut path), Usage::Other),
            }
            colons = 0;
            match token {
                TokenTree::Ident(word) => path.push(word.to_string()),
                TokenTree::Group(group) => self.visit_token_stream(&group.stream()),
                _ => {}
            }
        }
        self.mention(path, Usage::Other);
    }

    /// The path in `pub(in path)` imports nothing.
    fn visit_vis_restricted(&mut self, _: &'ast syn::VisRestricted) {}
}
