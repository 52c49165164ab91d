//! Sums and maxima over the planning kernel's threads.

use crate::abi::PLAN_THREADS;
use cubecl::prelude::*;

/// The threads form so many teams of so many.
pub const TEAM: u32 = PLAN_THREADS.isqrt();

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Reduce {
    Sum,
    Max,
}

/// Room for a number from each thread, and one more. It is aligned, so that one load reads several.
#[cube]
pub fn list<T: CubePrimitive>() -> Shared<[T]> {
    Shared::<[T]>::new_aligned_slice(PLAN_THREADS as usize + 1, 16usize)
}

/// The result of each team, for numbers that are not negative. They pass through a [`list`], which may have been in use until now:
/// WGSL gives each list room of its own, and WebGPU has only 16 KiB.
#[cube]
pub fn by_team(own: f32, numbers: &mut Shared<[f32]>, #[comptime] how: Reduce) -> Shared<[f32]> {
    let mut results = Shared::<[f32]>::new_aligned_slice(TEAM as usize, 16usize);
    sync_cube();
    numbers[UNIT_POS_X as usize] = own;
    sync_cube();
    if UNIT_POS_X < TEAM {
        results[UNIT_POS_X as usize] = of_team(&*numbers, UNIT_POS_X * TEAM, how);
    }
    sync_cube();
    results
}

#[cube]
pub fn over_block(own: f32, #[comptime] how: Reduce) -> f32 {
    of_team(&by_team(own, &mut list::<f32>(), how), 0u32, how)
}

#[cube]
fn of_team(numbers: &Shared<[f32]>, first: u32, #[comptime] how: Reduce) -> f32 {
    let mut result = 0.0f32;
    #[unroll]
    for i in 0..TEAM {
        let number = numbers[(first + i) as usize];
        result = if how == Reduce::Sum { result + number } else { result.max(number) };
    }
    result
}

/// Whether `condition` holds for any thread. The answer may decide which barriers they reach.
#[cube]
pub fn holds_for_any(condition: bool) -> bool {
    let mut answer = Shared::<[u32]>::new_slice(1usize);
    let found = over_block(select(condition, 1.0f32, 0.0f32), Reduce::Max);
    if UNIT_POS_X == 0 {
        answer[0] = found as u32;
    }
    workgroup_uniform_load(&answer[0]) == 1
}
