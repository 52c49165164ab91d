//! Loading a code object, and launching its kernel.

use super::descriptor::Descriptor;
use super::memory::Memory;
use super::program::{self, Step};
use super::{block, wave::WAVE};
use crate::code::Listing;
use anyhow::{Context, Result, anyhow, ensure};
use object::read::elf::ElfFile64;
use object::{LittleEndian, Object, ObjectSegment, ObjectSymbol};
use std::collections::BTreeMap;
use std::ops::Range;

const LDS_BYTES: u32 = 160 << 10;

/// The shape of a launch.
#[derive(Clone, Copy, Debug)]
pub struct Grid {
    /// Along each axis.
    pub blocks: [u32; 3],
    /// Of a block, along one axis.
    pub threads: u32,
    /// Beyond what the code object declares.
    pub lds_bytes: u32,
    /// Whether the last block, and the last wave of each, runs first.
    pub is_reversed: bool,
}

/// The one kernel of a code object.
pub struct Kernel {
    /// The code object as the device would see it. Code finds its constants there, so it must not move.
    image: Box<[u8]>,
    symbols: BTreeMap<String, Range<usize>>,
    descriptor: Descriptor,
    steps: Vec<Step>,
    entry: usize,
}

fn extent(bytes: &mut [u8]) -> Range<usize> {
    let start = bytes.as_mut_ptr().expose_provenance();
    start..start + bytes.len()
}

impl Grid {
    /// What follows a kernel's own arguments in code objects of version 5: the blocks, then the size of one.
    fn hidden_arguments(&self) -> Vec<u8> {
        [self.blocks.map(u32::to_le_bytes).as_flattened(), &self.block_size()].concat()
    }

    /// The start of HSA's dispatch packet: the size of a block, then that of the grid in threads.
    fn dispatch_packet(&self) -> Vec<u8> {
        let [x, y, z] = self.blocks;
        [
            &[0; 4],
            &self.block_size()[..],
            &[0; 2],
            [x * self.threads, y, z].map(u32::to_le_bytes).as_flattened(),
        ]
        .concat()
    }

    fn block_size(&self) -> Vec<u8> {
        [self.threads as u16, 1, 1].map(u16::to_le_bytes).concat()
    }

    fn order(&self, count: u32) -> impl Iterator<Item = u32> {
        (0..count).map(move |n| if self.is_reversed { count - 1 - n } else { n })
    }
}

impl Kernel {
    /// The instructions are those of `listing`, which a test may have changed.
    pub fn load(code_object: &[u8], listing: &Listing) -> Result<Self> {
        let malformed = |error| anyhow!("not a code object: {error}");
        let file = ElfFile64::<LittleEndian>::parse(code_object).map_err(malformed)?;
        ensure!(
            file.dynamic_relocations().into_iter().flatten().next().is_none(),
            "relocations are not modelled"
        );
        let end = file.segments().map(|segment| segment.address() + segment.size()).max().unwrap_or(0);
        let mut image = vec![0; end as usize].into_boxed_slice();
        for segment in file.segments() {
            let data = segment.data().map_err(malformed)?;
            image[segment.address() as usize..][..data.len()].copy_from_slice(data);
        }
        let symbols: BTreeMap<_, _> = (file.symbols())
            .filter_map(|symbol| {
                let start = symbol.address() as usize;
                Some((symbol.name().ok()?.to_owned(), start..start + symbol.size() as usize))
            })
            .collect();
        let at = symbols.iter().find(|symbol| symbol.0.ends_with(".kd")).context("it has no kernel")?.1.start;
        let descriptor =
            Descriptor::parse(image[at..].first_chunk().context("its descriptor is cut short")?)?;
        let entry = listing.index_of((at as u64).wrapping_add_signed(descriptor.entry_offset));
        let entry = entry.context("the listing lacks its first instruction")?;
        let steps = program::decode(listing, extent(&mut image).start as u64)?;
        Ok(Self { image, symbols, descriptor, steps, entry })
    }

    /// The bytes of one of the code object's variables.
    pub fn variable(&self, name: &str) -> Option<&[u8]> {
        self.image.get(self.symbols.get(name)?.clone())
    }

    /// Runs the blocks one after another. Global addresses are the host's, and one outside `buffers` is an error.
    ///
    /// # Safety
    /// The buffers are memory that can be read and written, and that nothing else uses until this returns.
    pub unsafe fn launch(&mut self, grid: Grid, arguments: &[u8], buffers: &[Range<usize>]) -> Result<()> {
        let lds_bytes = self.descriptor.lds_bytes + grid.lds_bytes;
        let fits = grid.threads.is_multiple_of(WAVE as u32) && grid.threads <= 1024 && lds_bytes <= LDS_BYTES;
        ensure!(fits, "the launch exceeds the device");
        let mut arguments = arguments.to_vec();
        arguments.resize(arguments.len().next_multiple_of(8), 0);
        arguments.extend(grid.hidden_arguments());
        // The compiler may round a load of arguments up.
        arguments.resize(arguments.len().max(self.descriptor.argument_bytes) + 64, 0);
        let mut dispatch = grid.dispatch_packet();
        let own = [extent(&mut dispatch), extent(&mut arguments), extent(&mut self.image)];
        let (buffers, [x, y, z]) = ([buffers, &own].concat(), grid.blocks);

        for n in grid.order(x * y * z) {
            let block = [n % x, n / x % y, n / x / y];
            let start = |number| {
                (number, self.descriptor.start(own[0].start as u64, own[1].start as u64, block, number))
            };
            let waves = grid.order(grid.threads / WAVE as u32).map(|number| start(number as usize)).collect();
            // SAFETY: the caller vouches for its buffers, and ours are not touched until the launch ends.
            let mut memory = unsafe { Memory::new(&buffers, lds_bytes as usize) };
            block::run(&self.steps, self.entry, waves, &mut memory).with_context(|| format!("block {n}"))?;
        }
        Ok(())
    }
}
