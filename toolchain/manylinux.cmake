# Builds for glibc 2.28 with the GCC that the Makefile has installed in $PLAIT_GCC.
set(architecture $ENV{PLAIT_ARCH})
set(CMAKE_CXX_COMPILER $ENV{PLAIT_GCC}/bin/${architecture}-conda-linux-gnu-g++)
if(NOT architecture STREQUAL CMAKE_HOST_SYSTEM_PROCESSOR)
  set(CMAKE_SYSTEM_NAME Linux)
  set(CMAKE_SYSTEM_PROCESSOR ${architecture})
endif()

# Debian's pyconfig.h includes a file from there.
set(CMAKE_CXX_FLAGS_INIT "-idirafter /usr/include")
# RHEL 8's libstdc++ is too old for C++20. libgcc stays shared, as a process needs one unwinder.
set(CMAKE_EXE_LINKER_FLAGS_INIT -static-libstdc++)
set(CMAKE_MODULE_LINKER_FLAGS_INIT
    "-static-libstdc++ -Wl,--version-script=${CMAKE_CURRENT_LIST_DIR}/exports.map")
