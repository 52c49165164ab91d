//! A case on `attn-cpu`.

use crate::{Case, Operation, memory};
use attn_cpu::{Cpu, Slice};
use attn_spec::Result;
use std::cell::RefCell;

impl Case {
    /// The buffers of the [outputs](Operation::outputs) before the call.
    pub fn initial_outputs(&self) -> Vec<Vec<u8>> {
        self.operation.outputs().iter().map(|output| self.bytes(&output.buffer).to_vec()).collect()
    }

    /// The buffers of the outputs, according to the CPU.
    pub fn run_on_cpu(&self, cpu: &Cpu) -> Result<Vec<Vec<u8>>> {
        let copies =
            self.operation.outputs().into_iter().map(|output| memory::copy(self.bytes(&output.buffer)));
        let mut outputs = copies.collect::<Result<Vec<_>>>()?;
        self.write_on_cpu(cpu, &mut outputs)?;
        // Of those that lie in one buffer, only the first was lent.
        let ids = Vec::from_iter(self.operation.outputs().iter().map(|output| output.buffer));
        for (n, id) in ids.iter().enumerate() {
            if let Some(first) = ids[..n].iter().position(|other| other == id) {
                outputs[n] = memory::copy(&outputs[first])?;
            }
        }
        Ok(outputs)
    }

    /// Runs the call with `outputs` in place of the case's own.
    pub fn write_on_cpu(&self, cpu: &Cpu, outputs: &mut [Vec<u8>]) -> Result<()> {
        let ids: Vec<_> = self.operation.outputs().iter().map(|output| output.buffer).collect();
        let unlent = RefCell::new(Vec::from_iter(outputs.iter_mut().map(|bytes| Some(&mut bytes[..]))));
        let lend = |id: &usize| match ids.iter().position(|output| output == id) {
            Some(output) => unlent.borrow_mut()[output].take().map_or(Slice::Same, Slice::Mut),
            None => Slice::Shared(self.bytes(id)),
        };
        match &self.operation {
            Operation::Attend { config, batch, operands } => {
                cpu.attend(config, &batch.map(|id| self.bytes(id)), operands.map(lend))
            }
            Operation::Write(write) => cpu.write(write.map(lend)),
            Operation::WriteMla(write) => cpu.write_mla_cache(write.map(lend)),
            Operation::Append(write) => cpu.append(write.map(lend)),
            Operation::Merge(merge) => cpu.merge(merge.map(lend)),
            Operation::Index(index) => cpu.index(index.map(lend)),
            Operation::TopK(top_k) => cpu.top_k(top_k.map(lend)),
            Operation::CopyPages(copy) => {
                // The source comes first, so in one buffer it is lent what the target needs.
                let mut lent = copy.map(lend);
                if copy.source.buffer == copy.target.buffer {
                    std::mem::swap(&mut lent.source.buffer, &mut lent.target.buffer);
                }
                cpu.copy_pages(lent)
            }
        }
    }
}
