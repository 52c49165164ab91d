//! What the host knows of the status words.

use crate::executor::backend::Watch;
use attn_spec::Status;
use std::sync::Mutex;
use std::time::Instant;

/// The size of the status words.
pub const STATUS_BYTES: usize = 32;

#[derive(Default)]
pub struct Faults {
    pub seen: Mutex<Seen>,
    /// And when it may next be refreshed.
    pub(crate) watch: Mutex<Option<(Box<dyn Watch>, Instant)>>,
}

/// What has been read from the device.
#[derive(Default)]
pub struct Seen {
    /// Since a call last gave it as an error, or the status was taken.
    pub untold: Status,
    /// Since the status was taken.
    pub untaken: Status,
}
