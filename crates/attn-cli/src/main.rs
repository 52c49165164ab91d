//! The `attn` command.

mod bench;
mod destination;
mod device;
mod draws;
mod loaded;
mod run;
mod timing;
mod tune;
mod workloads;

use clap::{Parser, Subcommand};
use std::io::ErrorKind;
use std::process::ExitCode;

/// Attention kernels for LLM inference.
///
/// Exits with 0 on success, 1 if a result is wrong, and 2 if an input is bad or a device is missing.
#[derive(Parser)]
#[command(name = "attn", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run case files, and compare with the expected tensors that they hold.
    Run(run::Args),
    /// Check, then time, the standard workloads.
    Bench(bench::Args),
    /// Print the workloads and the method of timing them, as JSON.
    Workloads(workloads::Args),
    /// Search for the fastest tiles and splits on this GPU, and write them to a table.
    Tune(tune::Args),
    /// List the devices found and the target that each would use.
    Devices,
}

/// How a command went, from best to worst.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Outcome {
    Success = 0,
    WrongResult = 1,
    Failure = 2,
}

/// Prints an error and its causes on one line.
fn complain(error: &anyhow::Error) -> Outcome {
    let reader_left =
        error.downcast_ref::<std::io::Error>().is_some_and(|error| error.kind() == ErrorKind::BrokenPipe);
    if !reader_left {
        eprintln!("attn: {}", format!("{error:#}").replace(['\n', '\r'], " "));
    }
    Outcome::Failure
}

fn main() -> ExitCode {
    let outcome = match Cli::parse().command {
        Command::Run(args) => run::main(&args),
        Command::Bench(args) => bench::main(&args),
        Command::Workloads(args) => workloads::main(&args),
        Command::Tune(args) => tune::main(&args),
        Command::Devices => device::list(),
    };
    ExitCode::from(outcome.unwrap_or_else(|error| complain(&error)) as u8)
}
