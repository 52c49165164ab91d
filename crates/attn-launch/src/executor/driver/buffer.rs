//! Device memory as an address.

use super::stream::Stream;
use crate::lock::lock;
use attn_spec::{Error, Result};
use std::sync::{Arc, Mutex};

/// Device memory for a [`Driver`](crate::Driver): its own allocation, or yours.
pub struct DeviceBuffer {
    pub(super) address: u64,
    pub(super) bytes: usize,
    pub(super) writable: bool,
    /// The stream that frees it, if that is known.
    pub(super) stream: Option<[usize; 2]>,
    /// What keeps the memory, if it is ours.
    pub(super) allocation: Option<Arc<Allocation>>,
}

/// Memory that is allocated and freed in the order of one stream.
pub(super) struct Allocation {
    address: u64,
    pub stream: Arc<Stream>,
    state: State,
    /// The other streams that have been given calls on it.
    guests: Mutex<Vec<Arc<Stream>>>,
}

/// When a guest must wait for an allocation's own stream.
#[derive(Clone, Copy, PartialEq)]
enum State {
    /// Before its first use, since the memory exists only once that stream has come to it.
    Queued,
    /// Never.
    Ready,
    /// Before every use, since a kernel that trusts the memory may be running there.
    Workspace,
}

impl DeviceBuffer {
    /// Stands for `bytes` of your memory at the device address `address`. It copies and frees nothing.
    ///
    /// # Safety
    ///
    /// The driver's GPU must be able to reach that memory until its streams have run every call that was given
    /// this buffer or a clone, and every graph that captured one. Meanwhile no other stream may write it, nor read it
    /// if it is an output; and while a plan has it as a workspace, nothing else may use it.
    pub unsafe fn from_raw(address: u64, bytes: usize) -> Self {
        Self { address, bytes, writable: true, stream: None, allocation: None }
    }

    /// The device address.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// Another handle to the same memory, which is freed with the last. A loan is refused, since the handle could
    /// outlive it.
    pub fn try_clone(&self) -> Result<Self> {
        if self.stream.is_some() && self.allocation.is_none() {
            return Err(Error::invalid("buffer", "a loan", "an allocation, or one from `from_raw`"));
        }
        Ok(Self { allocation: self.allocation.clone(), ..*self })
    }

    pub(super) fn allocate(stream: &Arc<Stream>, bytes: usize) -> Result<Self> {
        // Kernels read narrow elements a whole word at a time.
        let address = stream.allocate(bytes.max(1).checked_next_multiple_of(16).unwrap_or(bytes))?;
        Ok(Self {
            address,
            bytes,
            writable: true,
            stream: Some(stream.identity()),
            allocation: Some(Arc::new(Allocation {
                address,
                stream: stream.clone(),
                state: State::Queued,
                guests: Mutex::default(),
            })),
        })
    }

    /// Notes that the host has waited for a new buffer's stream.
    pub(super) fn set_ready(&mut self) {
        if let Some(allocation) = self.allocation.as_mut().and_then(Arc::get_mut) {
            allocation.state = State::Ready;
        }
    }
}

impl Allocation {
    /// Lets another stream of the same context use it.
    pub fn admit(&self, guest: &Arc<Stream>) -> Result<()> {
        let mut guests = lock(&self.guests);
        let is_new = !guests.contains(guest);
        if self.state == State::Workspace || (is_new && self.state == State::Queued) {
            guest.follow(&self.stream)?;
        }
        guests.extend(is_new.then(|| guest.clone()));
        Ok(())
    }

    /// Makes it a workspace.
    pub fn claim(&mut self) -> Result<()> {
        self.state = State::Workspace;
        self.follow_guests()
    }

    fn follow_guests(&self) -> Result<()> {
        let mut guests = lock(&self.guests);
        guests.iter().try_for_each(|guest| self.stream.follow(guest))?;
        guests.clear();
        Ok(())
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        if self.follow_guests().is_ok() {
            // SAFETY: this stream allocated it, and frees it after the calls that it and the guests have queued.
            drop(unsafe { self.stream.free(self.address) });
        }
    }
}

impl std::fmt::Debug for DeviceBuffer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} bytes at {:#x}", self.bytes, self.address)
    }
}
