#!/usr/bin/env bash
# gpu-tests.sh [TOOL] [FILTER]: runs the packed tests that need an NVIDIA GPU, in a process each, since most of
# their time goes to compiling kernels. With `memcheck` or `racecheck`, runs a sample under compute-sanitizer.
# With `vulkan`, runs those of wgpu, and with `python` those of that package.
set -uo pipefail
cd "$(dirname "$0")"
export ATTN_TEST_FULL=1 INSTA_WORKSPACE_ROOT=$PWD filter=${1:-} wrapper=
if [ "$filter" = python ]; then
  ATTN_TEST_DEVICE=cuda PYTHONPATH=$PWD/python exec python3 -m pytest -q -rs -m 'not hub' python/tests "${@:2}"
elif [ "$filter" = memcheck ] || [ "$filter" = racecheck ]; then
  wrapper="compute-sanitizer --tool $filter --error-exitcode 1"
  filter=${2:-'vectors::\|driver::\|bad_entries::\|serving::\|shards::\|sparse::\|::nvfp4'}
fi

run_one() {
  if log=$(timeout 300 $wrapper "./$1" --ignored --exact "$2" 2>&1); then
    echo "ok $1 $2"
  else
    echo "FAILED $1 $2"
    echo "$log" | tail -n 20 | cut -c 1-2000 | sed 's/^/    /'
  fi
}
export -f run_one

kinds=cuda_
for need in cpu_avx512f=avx512vl cpu_avx512_bf16=avx512_bf16 cpu_amx=amx_bf16; do
  grep -qw "${need#*=}" /proc/cpuinfo && kinds+="\|${need%=*}" || echo "not run: ${need%=*}, which this processor lacks"
done
[ -z "$wrapper" ] || kinds=cuda_
[ "$filter" != vulkan ] || export kinds='wgpu_\|spirv_' filter=${2:-} ATTN_TEST_ALIGNMENT=256

programs=suite
[ -e adapter ] && programs+=' adapter' || echo "not run: Burn's adapter, which needs a pack made with --burn"

report=$(mktemp)
for program in $programs; do "./$program" --ignored --list | sed -n "s/\(.*\): test$/$program \1/p"; done |
  grep "$kinds" | grep -e "$filter" | xargs -r -P "$(getconf _NPROCESSORS_ONLN)" -n 2 bash -c 'run_one "$0" "$1"' | tee "$report"
passed=$(grep -c '^ok' "$report") failed=$(grep -c '^FAILED' "$report")
rm "$report"
echo "$passed passed, $failed failed"
[ "$passed" -gt 0 ] && [ "$failed" -eq 0 ]
