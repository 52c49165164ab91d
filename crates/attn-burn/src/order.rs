//! Keeps the calls on a cache in order. They work in place, so neither Burn nor CubeCL can see that they depend on each other.

use crate::bridge::{Bridge, placeholder};
use crate::call::{Call, Outputs};
use crate::lock::lock;
use crate::queue::Primitive;
use attn_launch::Result;
use burn::backend::StreamId;
use std::sync::{Mutex, atomic::Ordering::Relaxed};

#[derive(Debug)]
pub struct Order {
    bridge: &'static Bridge,
    last: Mutex<Last>,
}

#[derive(Debug)]
struct Last {
    /// Each thread has its own.
    stream: StreamId,
    /// A tensor that stands for the cache's contents: reads share it, and a write uses it up and makes the next.
    token: Option<Primitive>,
    /// The device's failures when it was made. One may have spoilt it.
    told_failures: usize,
}

impl Order {
    pub fn new(bridge: &'static Bridge) -> Self {
        Self { bridge, last: Mutex::new(Last { stream: StreamId::current(), token: None, told_failures: 0 }) }
    }

    /// Has `submit` queue `call` after the earlier ones.
    pub fn queue(
        &self,
        mut call: Call,
        writes: bool,
        submit: impl FnOnce(Call) -> Result<Outputs>,
    ) -> Result<Outputs> {
        let (bridge, mut last) = (self.bridge, lock(&self.last));
        if last.stream != StreamId::current() {
            last.stream.executes(|| bridge.wait())?;
            last.stream = StreamId::current();
            // A clone belongs to this thread.
            last.token = last.token.clone();
        }
        bridge.watched(|| {
            let told_failures = bridge.told_failures.load(Relaxed);
            if std::mem::replace(&mut last.told_failures, told_failures) != told_failures {
                bridge.wait()?;
                last.token = None;
            }
            let token = last.token.take().map_or_else(|| placeholder(&bridge.device), Ok)?;
            last.token = (!writes).then(|| token.clone());
            call.follow(token, writes);
            let mut outputs = submit(call)?;
            if writes {
                last.token = Some(outputs.last_primitive());
            }
            Ok(outputs)
        })
    }
}
