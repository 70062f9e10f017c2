# The steps that build the C++ in a way of their own.

configure() {
  cmake -S . -B "build/$1" -G Ninja --log-level=WARNING "${@:2}"
}

ahead_tidy() {
  configure tidy -DPython_EXECUTABLE="$(command -v python)" -DCMAKE_BUILD_TYPE=Debug \
    -DPLAIT_LINK_TIME_OPTIMIZATION=OFF
  ls build/tidy/CMakeFiles/{engine,_engine,kernels,portable_kernels}.dir/Unity/*.cxx \
    native/bindings/module.cpp |
    xargs -P "$(nproc)" -n 1 clang-tidy -p build/tidy --quiet
}

step_tidy() {
  finish tidy
}

ahead_address() {
  configure address -DPython_EXECUTABLE="$(command -v python)" -DCMAKE_CXX_COMPILER=g++ \
    -DPLAIT_SANITIZE=address,undefined -DPLAIT_NATIVE_TESTS=ON
  cmake --build build/address
}

step_address() {
  finish address
  start address build/address/tests/native/native_tests
  local site=$PWD/build/address/site
  rm -rf "$site" && mkdir "$site" && cp -r src/plait "$site"
  cp build/address/_engine*.so "$site/plait"
  # The other tests of groups are about values, and reach little C++ that these do not.
  local groups=(tests/group/test_{array_kinds,conformance,messages,objects,reshard,running_ahead,shared_arrays}.py)
  if [[ -n ${PLAIT_TEST_EVERY_CASE:-} ]]; then groups=(tests/group); fi
  # Python itself leaks by design, and is not built with the sanitizers.
  LD_PRELOAD="$(g++ -print-file-name=libasan.so) $(g++ -print-file-name=libstdc++.so)" \
    ASAN_OPTIONS=detect_leaks=0 PLAIT_TEST_SANITIZER=address PYTHONPATH=$site \
    python -m pytest -q --numprocesses=auto --dist=worksteal \
    -k "not (vanished_host or the_corpus or exiting_without or task_farm)" \
    -m "processes and not resources" "${groups[@]}" tests/faults tests/multicast
}

ahead_thread() {
  configure thread -DCMAKE_CXX_COMPILER=g++ -DPLAIT_SANITIZE=thread -DPLAIT_PYTHON=OFF \
    -DPLAIT_NATIVE_TESTS=ON -DPLAIT_WIDE_KERNELS=OFF
  cmake --build build/thread
}

step_thread() {
  finish thread
  start thread env TSAN_OPTIONS=halt_on_error=1 setarch --addr-no-randomize \
    build/thread/tests/native/native_tests threads
}

ahead_arm() {
  configure arm -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
    -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ -DCMAKE_BUILD_TYPE=Release -DPLAIT_PYTHON=OFF \
    -DPLAIT_NATIVE_TESTS=ON -DPLAIT_LINK_TIME_OPTIMIZATION=OFF
  cmake --build build/arm --target native_tests
}

step_arm() {
  finish arm
  start arm qemu-aarch64 -L /usr/aarch64-linux-gnu build/arm/tests/native/native_tests
}

ahead_fuzz() {
  configure fuzz -DCMAKE_CXX_COMPILER=clang++ -DPLAIT_PYTHON=OFF -DPLAIT_NATIVE_TESTS=ON \
    -DPLAIT_SANITIZE=fuzzer-no-link,address,undefined -DPLAIT_WIDE_KERNELS=OFF
  cmake --build build/fuzz --target fuzzers
}

fuzz() {
  local log=build/fuzz/$1.log
  if ! setarch --addr-no-randomize "build/fuzz/tests/native/fuzz_$1" -seed=1 \
    -max_total_time="${FUZZ_SECONDS:-3}" -artifact_prefix=build/fuzz/ &>"$log"; then
    tail -n 100 "$log"
    return 1
  fi
  echo "$1: $(tail -n 1 "$log")"
}

step_fuzz() {
  finish fuzz
  export -f fuzz
  basename --suffix=.cpp tests/native/fuzz_*.cpp | sed 's/^fuzz_//' |
    xargs -P "$(nproc)" -n 1 bash -c 'fuzz "$1"' _
}
