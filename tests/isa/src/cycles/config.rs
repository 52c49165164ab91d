//! A compiled tile config, as the tests describe it to `cargo xtask gfx950-cycles`.

use super::model::Launch;
use serde::{Deserialize, Serialize};
use std::path::PathBuf;

/// A row of the table in `docs/gfx950.md`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TileConfig {
    /// Head size, cache type and the rows of a request, with spaces between.
    pub name: String,
    /// That of the keys.
    pub head_size: u32,
    /// The cache's type.
    pub cache: String,
    /// The rows of a tile.
    pub rows: u32,
    /// The keys of a tile.
    pub keys: u32,
    /// How it is launched.
    pub launch: Launch,
    /// Its disassembly.
    pub code: PathBuf,
}
