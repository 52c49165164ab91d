#!/usr/bin/env bash
# gpu-tests.sh [TOOL] [FILTER]: runs the packed tests that need an NVIDIA GPU, in a process each, since most of
# their time goes to compiling kernels. With `memcheck` or `racecheck`, runs a sample under compute-sanitizer.
set -uo pipefail
cd "$(dirname "$0")"
export ATTN_TEST_FULL=1 filter=${1:-} wrapper=
if [ "$filter" = memcheck ] || [ "$filter" = racecheck ]; then
  wrapper="compute-sanitizer --tool $filter --error-exitcode 1"
  filter=${2:-'vectors::\|driver::\|bad_entries::\|serving::\|shards::\|::nvfp4'}
fi

run_one() {
  if log=$(timeout 300 $wrapper ./suite --ignored --exact "$1" 2>&1); then
    echo "ok $1"
  else
    echo "FAILED $1"
    echo "$log" | tail -n 20 | cut -c 1-2000 | sed 's/^/    /'
  fi
}
export -f run_one

kinds=cuda_
grep -qw avx512vl /proc/cpuinfo && kinds+='\|cpu_avx512f' || echo "not run: cpu_avx512f, which this processor lacks"
grep -qw avx512_bf16 /proc/cpuinfo && kinds+='\|cpu_avx512_bf16' || echo "not run: cpu_avx512_bf16, likewise"
[ -z "$wrapper" ] || kinds=cuda_

report=$(mktemp)
./suite --ignored --list | sed -n 's/: test$//p' | grep "$kinds" | grep -e "$filter" |
  xargs -r -P "$(nproc)" -n 1 bash -c 'run_one "$0"' | tee "$report"
passed=$(grep -c '^ok' "$report") failed=$(grep -c '^FAILED' "$report")
rm "$report"
echo "$passed passed, $failed failed"
[ "$passed" -gt 0 ] && [ "$failed" -eq 0 ]
