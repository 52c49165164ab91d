//! A model in words, for whoever schedules the kernel.

use super::model::Model;
use crate::code::Class;

impl Model {
    /// The figures, and what each wave was found to do.
    pub fn summary(&self) -> String {
        let stalls: Vec<_> =
            self.stalls.iter().map(|(cause, cycles)| format!("{cause} {cycles:.0}")).collect();
        let mut text = format!(
            "modelled: {:.0} cycles a tile, {} a trip; MFMA use {:.1}%; {:.1} KiB in flight, at most {:.1}\n\
             cycles without an MFMA: {}\n",
            self.cycles,
            self.tiles,
            100.0 * self.mfma_use,
            self.bytes_in_flight / 1024.0,
            self.peak_in_flight / 1024.0,
            stalls.join(", "),
        );
        for (n, (role, _)) in self.waves.iter().enumerate() {
            let count = |test: fn(Class) -> bool| role.count(|instruction| test(instruction.class));
            text += &format!(
                "wave {n}: loop at {:x}, lag {}, priority {}; {} instructions: {} MFMA, {} transcendental, {} packed, \
                 {} vector, {} LDS, {} loads, {} scalar, {} branches, {} barriers\n",
                role.trip[0].address,
                role.lag,
                role.priority,
                role.trip.len(),
                count(|class| class == Class::Matrix),
                count(|class| class == Class::Transcendental),
                count(|class| class == Class::Packed),
                count(|class| class == Class::Vector),
                count(|class| matches!(class, Class::Lds(_))),
                count(|class| matches!(class, Class::Load(_))),
                count(|class| matches!(class, Class::Scalar | Class::ScalarLoad | Class::Wait)),
                count(|class| class == Class::Branch),
                count(|class| class == Class::Barrier),
            );
        }
        text
    }

    /// A late trip of each wave, on one clock: when each instruction issues, and how long it waited for what.
    pub fn trace(&self) -> String {
        let trips = self.waves.iter().map(|(role, issues)| issues.len() / role.trip.len());
        let nth = trips.min().unwrap_or(0).saturating_sub(1);
        let late = self.waves.iter().map(|(role, issues)| (role, &issues[nth * role.trip.len()..]));
        let start = late.clone().filter_map(|(_, issues)| Some(issues.first()?.at)).min().unwrap_or(0);
        let mut text = String::new();
        for (n, (role, issues)) in late.enumerate() {
            text += &format!("\nwave {n}\n cycle  waited for           address\n");
            for (instruction, issue) in role.trip.iter().zip(issues) {
                let stall = issue.stall.map_or(String::new(), |cause| format!("{:6} {cause}", issue.waited));
                text += &format!(
                    "{:6}  {stall:20} {:7x}  {}\n",
                    issue.at - start,
                    instruction.address,
                    instruction.text
                );
            }
        }
        text
    }
}
