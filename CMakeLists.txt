cmake_minimum_required(VERSION 3.26)
project(gcdm_fast LANGUAGES CXX)

set(GCDM_CUDA ON CACHE BOOL "Build the CUDA kernels if nvcc is found")
set(GCDM_CUDA_ARCHITECTURES "" CACHE STRING "Such as 80;90. Empty: each generation from 75 on")
set(GCDM_WERROR OFF CACHE BOOL "Fail on a compiler warning or a register spill")
set(GCDM_SANITIZE OFF CACHE BOOL "Stop on a bad memory access or undefined behaviour in the C++")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
include_directories(csrc)
set(cxx_options -Wall -Wextra -fno-math-errno -ffp-contract=fast -fno-signed-zeros
    -fno-trapping-math $<$<BOOL:${GCDM_WERROR}>:-Werror>)
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${cxx_options}>")
if(GCDM_SANITIZE)
  set(sanitizers -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all)
  add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${sanitizers};-O1;-g1;-fno-omit-frame-pointer>")
  add_link_options(${sanitizers})
endif()

find_package(Python 3.12 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
pybind11_add_module(_native NO_EXTRAS
  csrc/binding/kernels.cpp csrc/binding/module.cpp csrc/binding/network.cpp
  csrc/binding/training.cpp csrc/cpu/cpu.cpp csrc/network/kernels.cpp csrc/network/network.cpp
  csrc/training/layers.cpp)

find_package(OpenMP COMPONENTS CXX)
if(OpenMP_CXX_FOUND)
  target_link_libraries(_native PRIVATE OpenMP::OpenMP_CXX)
endif()

# The kernels are compiled once for each instruction set, with `flags`.
function(add_cpu_kernels name flags)
  add_library(cpu_${name} OBJECT csrc/network/dots.cpp ${ARGN})
  target_compile_definitions(cpu_${name} PRIVATE GCDM_RUNNER=run_${name} GCDM_STEPS=steps_${name}
    GCDM_DOTS=dots_${name} GCDM_TRAINING=kernels_${name})
  target_compile_options(cpu_${name} PRIVATE ${flags})
  target_link_libraries(_native PRIVATE cpu_${name})
endfunction()

set(all_kernels csrc/cpu/kernels.cpp csrc/network/steps.cpp csrc/training/kernels.cpp)
add_cpu_kernels(baseline "" ${all_kernels})
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  add_cpu_kernels(avx2 "${avx2}" ${all_kernels})
  add_cpu_kernels(avx2_vnni "${avx2};-mavxvnni")
  add_cpu_kernels(avx512 "${avx512}" ${all_kernels})
  add_cpu_kernels(avx512_vnni "${avx512};-mavx512vnni")
  add_cpu_kernels(avx512_bf16 "${avx512};-mavx512bf16;-DGCDM_BFLOAT16" csrc/training/kernels.cpp)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_cpu_kernels(neon_dot -march=armv8.2-a+dotprod)
endif()

include(CheckCXXSymbolExists)
check_cxx_symbol_exists(makecontext ucontext.h HAS_FIBERS)
if(HAS_FIBERS)
  target_sources(_native PRIVATE csrc/cuda/simulator.cpp)
  target_compile_definitions(_native PRIVATE GCDM_CUDA_SIMULATOR)
  # A misaligned 16-byte access, which a GPU would fault on, stops the simulator too.
  set_source_files_properties(csrc/cuda/simulator.cpp PROPERTIES
    COMPILE_OPTIONS "-O1;-fsanitize=alignment;-fsanitize-undefined-trap-on-error")
endif()

if(GCDM_CUDA)
  include(CheckLanguage)
  check_language(CUDA)
endif()
if(GCDM_CUDA AND CMAKE_CUDA_COMPILER)
  enable_language(CUDA)
  if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12.0)
    message(WARNING "The CUDA kernels need nvcc 12 or later. Triton will serve GPU tensors.")
    return()
  endif()

  set(architectures ${GCDM_CUDA_ARCHITECTURES})
  if(NOT architectures)
    # Code for x.0 runs on every x.y.
    execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --list-gpu-code OUTPUT_VARIABLE listed)
    string(REGEX MATCHALL "_(75|[89]0|1[0-9]0)\n" architectures "${listed}")
    string(REGEX REPLACE "[_\n]" "" architectures "${architectures}")
  endif()
  list(SORT architectures COMPARE NATURAL)
  list(JOIN architectures ",sm_" machine_code)

  # The slow front end runs twice: for all before Hopper, and for all with its instructions.
  set(older ${architectures})
  set(newer ${architectures})
  list(FILTER older INCLUDE REGEX "^[78].$")
  list(FILTER newer EXCLUDE REGEX "^[78].$")
  foreach(family IN ITEMS older newer)
    if(${family})
      list(GET ${family} 0 first)
      list(JOIN ${family} ",sm_" members)
      list(APPEND codes "--generate-code=arch=compute_${first},code=[compute_${first},sm_${members}]")
    endif()
  endforeach()

  target_sources(_native PRIVATE csrc/cuda/launch.cu csrc/cuda/flushing.cu)
  set_source_files_properties(csrc/cuda/flushing.cu PROPERTIES COMPILE_OPTIONS --ftz=true)
  if(90 IN_LIST architectures)
    target_compile_definitions(_native PRIVATE GCDM_HAS_SM_90)
  endif()
  target_compile_definitions(_native PRIVATE GCDM_CUDA_ARCHITECTURES="sm_${machine_code}")
  set_target_properties(_native PROPERTIES
    CUDA_ARCHITECTURES OFF CUDA_RUNTIME_LIBRARY Static CUDA_VISIBILITY_PRESET hidden)
  set(cuda_options -std=c++20 --expt-relaxed-constexpr --prec-div=false --threads=0 ${codes}
      --ptxas-options=--warn-on-spills,--warn-on-local-memory-usage
      $<$<BOOL:${GCDM_WERROR}>:--Werror=all-warnings>)
  target_compile_options(_native PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${cuda_options}>")
  # Our static runtime must not be confused with the one that torch loads.
  target_link_options(_native PRIVATE LINKER:--exclude-libs,ALL)
endif()
