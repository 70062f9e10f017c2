cmake_minimum_required(VERSION 3.21)
project(plait LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
# Each target is one translation unit, since parsing headers is most of the work.
set(CMAKE_UNITY_BUILD ON CACHE BOOL "")
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)

option(PLAIT_PYTHON "Build the Python extension" ON)
option(PLAIT_NATIVE_TESTS "Build the tests and fuzzers in tests/native" OFF)
option(PLAIT_LINK_TIME_OPTIMIZATION "Optimize across files, where the compiler can" ON)
option(PLAIT_WIDE_KERNELS "Build the kernels for AVX2 and AVX-512 too" ON)
set(PLAIT_SANITIZE "" CACHE STRING "Sanitizers, as for -fsanitize=")

if(PLAIT_SANITIZE)
  add_compile_options(-fsanitize=${PLAIT_SANITIZE} -fno-sanitize-recover=all
                      -fno-omit-frame-pointer -g1 -Og -D_GLIBCXX_ASSERTIONS
                      $<$<CXX_COMPILER_ID:GNU>:-Wno-tsan>)
  add_link_options(-fsanitize=${PLAIT_SANITIZE})
elseif(PLAIT_LINK_TIME_OPTIMIZATION)
  include(CheckIPOSupported)
  check_ipo_supported(RESULT link_time_optimization)
endif()

find_package(Threads REQUIRED)
set(warnings -Wall -Wextra -Wno-missing-field-initializers
             $<$<CXX_COMPILER_ID:Clang>:-Werror=thread-safety>)

add_library(kernels STATIC native/kernels/copy_trial.cpp native/kernels/cpu_profile.cpp
                           native/kernels/dispatch.cpp native/kernels/view.cpp)
target_include_directories(kernels PUBLIC native)
target_compile_options(kernels PUBLIC ${warnings})

# One copy of the loops for each instruction set; dispatch.cpp chooses at run time.
function(add_kernels name)
  add_library(${name}_kernels OBJECT native/kernels/vector.cpp)
  target_include_directories(${name}_kernels PRIVATE native)
  target_compile_definitions(${name}_kernels PRIVATE PLAIT_KERNELS=${name}_kernels
                                                     PLAIT_KERNELS_NAME="${name}")
  # Without contraction, every instruction set gives the same bits.
  target_compile_options(${name}_kernels PRIVATE ${warnings} -ffp-contract=off ${ARGN})
  target_sources(kernels PRIVATE $<TARGET_OBJECTS:${name}_kernels>)
endfunction()

add_kernels(portable)
if(PLAIT_WIDE_KERNELS AND CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_compile_definitions(kernels PRIVATE PLAIT_AVX)
  add_kernels(avx2 -mavx2 -mf16c)
  add_kernels(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl)
endif()

# Objects, since a linker would drop from an archive a transport that only registers itself.
file(GLOB_RECURSE engine_sources CONFIGURE_DEPENDS native/engine/*.cpp native/control/*.cpp
     native/transport/*.cpp native/memory/*.cpp native/crypto/*.cpp native/system/*.cpp)
add_library(engine OBJECT ${engine_sources})
target_link_libraries(engine PUBLIC kernels Threads::Threads ${CMAKE_DL_LIBS})

if(PLAIT_PYTHON)
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module NumPy)
  execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
                  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
  find_package(nanobind CONFIG REQUIRED)
  file(GLOB binding_sources CONFIGURE_DEPENDS native/bindings/*.cpp)
  nanobind_add_module(_engine FREE_THREADED NOMINSIZE NOSTRIP NB_SUPPRESS_WARNINGS
                      ${binding_sources})
  # It alone defines the table of NumPy's functions.
  set_source_files_properties(native/bindings/module.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
  target_link_libraries(_engine PRIVATE engine Python::NumPy)
  if(link_time_optimization)
    set_target_properties(kernels engine _engine PROPERTIES INTERPROCEDURAL_OPTIMIZATION ON)
  endif()
  install(TARGETS _engine LIBRARY DESTINATION plait)
endif()

if(PLAIT_NATIVE_TESTS)
  add_subdirectory(tests/native)
endif()

if(PLAIT_NATIVE_TESTS AND NOT PLAIT_SANITIZE)
  add_executable(kernels_benchmark benchmarks/kernels.cpp native/system/system.cpp
                                   native/system/thread_pool.cpp)
  target_link_libraries(kernels_benchmark PRIVATE kernels Threads::Threads)
endif()
