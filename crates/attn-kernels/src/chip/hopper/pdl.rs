//! PDL, programmatic dependent launch: a kernel starts while the one before it ends. Where a launch does not ask for
//! that, these instructions do nothing.

use crate::chip::native::native;
use cubecl::prelude::*;

native! {
    /// Waits until the kernel before has ended, and its writes can be read.
    pub Ptx fn await_previous_kernel() { "griddepcontrol.wait;" }

    pub Ptx fn admit_next_kernel() { "griddepcontrol.launch_dependents;" }

    /// Makes this thread's writes readable by a kernel that starts once this one has ended, and has not waited.
    pub Ptx fn flush_writes() { "fence.acq_rel.gpu;" }
}
