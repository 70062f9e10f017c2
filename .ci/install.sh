# The steps that install plait as users do: on each kind of Python and system, from each source.

# The tests run on a wheel that is built from the sdist, so one build serves both.
wheel_from_sdist() {
  make sdist
  mkdir build/sdist/source
  tar --extract --touch --file build/sdist/*.tar.gz --directory build/sdist/source \
    --strip-components=1
  make wheel FROM=build/sdist/source
}

await_wheel() {
  if [[ -v "background[build]" ]]; then finish build; fi
}

install_wheel() {
  await_wheel
  make build/venv/plait.stamp
}

# conda_python FOLDER SPEC [OPTION...]
conda_python() {
  rm -rf "$1"
  micromamba create --quiet --yes --no-pyc --override-channels --channel conda-forge \
    --prefix "$PWD/$1" "${@:2}"
}

# try_with PYTHON WHEEL: installs it there, tries it as a new user would, and adds pytest.
try_with() {
  python tests/packages.py "$2"
  uv pip install --quiet --python "$1" "$2"
  "$1" tests/installed.py bare
  uv pip install --quiet --python "$1" pytest pytest-timeout
}

# build_for NAME VERSION: puts that Python, and a wheel that is quick to build, in build/NAME.
build_for() {
  local folder=build/$1
  conda_python "$folder/python" "python=${2%t}" "python_abi=*=*_cp${2/./}"
  make "$folder/venv/wheel.stamp" BUILD="$folder" PYTHON="$PWD/$folder/python/bin/python" \
    OPTIMIZE=no NATIVE_TESTS=OFF
}

# try_on NAME PYTEST_ARGUMENT...
try_on() {
  try_with "build/$1/python/bin/python" "build/$1"/wheel/*.whl
  "build/$1/python/bin/python" -m pytest -q "${@:2}"
}

try_wheel() {
  local empty=$PWD/build/empty
  python tests/packages.py build/wheel/*.whl build/sdist/*.tar.gz
  python -m venv --clear --without-pip "$empty"
  local install=(pip --python "$empty/bin/python" install --quiet --no-compile)
  "${install[@]}" build/wheel/*.whl
  "$empty/bin/python" tests/installed.py bare
  # Linking torch saves unpacking and compiling it again. pip then adds only what torch requires.
  ln --symbolic "$PWD"/build/venv/lib/*/site-packages/{torch,torchgen,functorch,torch-*.dist-info} \
    "$empty"/lib/*/site-packages
  "${install[@]}" "$(grep -o 'torch==[0-9.]*' pyproject.toml)"
  "$empty/bin/python" tests/installed.py torch
}

step_wheel() {
  install_wheel
  start wheel try_wheel
}

ahead_nogil() {
  build_for nogil 3.14t
}

step_nogil() {
  finish nogil
  PLAIT_TEST_PATIENCE=100 try_on nogil tests/group/test_free_threading.py
}

ahead_newest() {
  build_for newest 3.15
}

# The tests that are left out need an extra.
step_newest() {
  finish newest
  local python=build/newest/python/bin/python
  try_with "$python" build/newest/wheel/*.whl
  uv pip install --quiet --python "$python" matplotlib
  "$python" -m pytest -q tests/group/test_{conformance,objects}.py tests/cli tests/formats tests/launch \
    --ignore=tests/{launch/test_launchers,cli/test_synth,formats/test_msccl}.py \
    -k "not (torch or synth or against or same_peer or examples_in_the_help) \
      and (shm-2 or not test_conformance)"
}

step_between() {
  local version
  for version in 3.12 3.13 3.14; do
    build_for "$version" "$version"
    try_on "$version" tests/group/test_conformance.py -k "shm-2 and (awkward or dtype)"
  done
}

# wrap_python FOLDER COMMAND...: has that Python, and each that it starts, run under the command.
wrap_python() {
  local bin=$PWD/$1/bin real
  real=$(realpath "$bin/python")
  rm "$bin/python"
  printf '#!/bin/sh\nPYTHONEXECUTABLE="%s" exec %s "%s" "$@"\n' "$bin/python" "${*:2}" "$real" \
    >"$bin/python"
  chmod +x "$bin/python"
}

require_old_glibc() {
  "$1" -c 'import os; assert (libc := os.confstr("CS_GNU_LIBC_VERSION")) == "glibc 2.28", libc'
}

# The compiler's sysroot holds a whole glibc 2.28, with its loader.
step_old_glibc() {
  await_wheel
  local python=build/old-glibc/bin/python libraries
  libraries=$(realpath build/gcc-*/"$(uname -m)"-conda-linux-gnu/sysroot/lib64)
  conda_python build/old-glibc python=3.11 libstdcxx # NumPy needs one
  wrap_python build/old-glibc "$libraries"/ld-linux-*.so.? --inhibit-cache \
    --library-path "$libraries:$PWD/build/old-glibc/lib"
  require_old_glibc "$python"
  try_with "$python" build/wheel/*.whl
  "$python" -m pytest -q tests/group/test_conformance.py -k "(shm-2 or tcp-3) and (awkward or dtype)"
}

ahead_arm_python() {
  conda_python build/arm-python/python python=3.11 --platform linux-aarch64
  make build/arm-python/venv/wheel.stamp BUILD=build/arm-python ARCH=aarch64 \
    OPTIMIZE=no NATIVE_TESTS=OFF
}

step_arm_python() {
  finish arm_python
  local python=build/arm-python/python/bin/python
  wrap_python build/arm-python/python "$(command -v qemu-aarch64)" \
    -L "$PWD/build/gcc-aarch64/aarch64-conda-linux-gnu/sysroot"
  require_old_glibc "$python"
  try_with "$python" build/arm-python/wheel/*.whl
  PLAIT_TEST_EVERY_CASE=1 PLAIT_TEST_PATIENCE=600 "$python" -m pytest -q --timeout=900 \
    tests/group/test_conformance.py -k "(shm-2 or tcp-2) and (awkward or dtype or strides or barrier)"
}

# try_source NAME SOURCE: pip builds it, with the system's compiler. Other steps try optimized builds.
try_source() {
  local python=$PWD/build/$1/bin/python
  local -x CMAKE_ARGS="-DCMAKE_CXX_FLAGS_RELEASE=-DNDEBUG -DPLAIT_LINK_TIME_OPTIMIZATION=OFF"
  CMAKE_ARGS+=" -DPLAIT_WIDE_KERNELS=OFF"
  python -m venv --clear --without-pip "build/$1"
  pip --python "$python" install --quiet --no-compile --no-cache-dir "$2"
  "$python" tests/installed.py bare
}

step_sources() {
  await_wheel
  start from-git try_source from-git "git+file://$PWD" # what is committed
  try_source from-sdist "$PWD"/build/sdist/*.tar.gz
  finish from-git
  local wheels
  wheels=$(cibuildwheel --platform linux --print-build-identifiers)
  grep cp314t-manylinux_x86_64 <<<"$wheels" && grep cp311-manylinux_aarch64 <<<"$wheels"
}
