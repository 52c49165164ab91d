//! The options that add random steps to a command's workloads.

use attn_cases::Workload;

#[derive(clap::Args)]
pub struct Draws {
    /// Take so many random steps of real models, after any workloads that are named.
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1000))]
    draw: Option<u16>,
    /// Which steps those are.
    #[arg(long, default_value_t = 0, requires = "draw")]
    seed: u32,
}

impl Draws {
    pub fn workloads(&self) -> impl Iterator<Item = Workload> {
        (0..self.draw.unwrap_or(0)).map(|index| Workload::draw(self.seed, index))
    }

    /// `names`, and then those of the draws.
    pub fn after(&self, names: &[String]) -> Vec<String> {
        names.iter().cloned().chain(self.workloads().map(|workload| workload.name)).collect()
    }
}
