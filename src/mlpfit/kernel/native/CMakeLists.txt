cmake_minimum_required(VERSION 3.21)
project(mlpfit_kernel LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
# Left to fuse multiplications and additions as it likes, the compiler would round differently
# from one instruction set to the next.
add_compile_options(-ffp-contract=off -Wall -Wextra)

# The passes, which need nothing of XLA's. The tests link them into a program of their own.
add_library(passes STATIC instruction_sets.cc passes.cc team.cc)
target_include_directories(passes INTERFACE .)

function(add_instruction_set name lanes)
  add_library(${name} OBJECT vector/routines.cc)
  target_compile_definitions(${name} PRIVATE MLPFIT_LANES=${lanes} MLPFIT_ROUTINES=${name}_routines)
  target_compile_options(${name} PRIVATE ${ARGN})
  target_sources(passes PRIVATE $<TARGET_OBJECTS:${name}>)
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  add_instruction_set(avx2 8 -mavx2 -mfma)
  add_instruction_set(avx512 16 -mavx512f -mfma)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  add_instruction_set(neon 4)
else()
  message(FATAL_ERROR "The kernel has no instruction set for ${CMAKE_SYSTEM_PROCESSOR}.")
endif()

if(SKBUILD AND PROJECT_IS_TOP_LEVEL)
  # XLA's FFI is all headers. They are found without importing jaxlib, which has many needs.
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
            "from importlib.util import find_spec; print(find_spec('jaxlib').submodule_search_locations[0])"
    OUTPUT_VARIABLE jaxlib OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  add_library(mlpfit_kernel MODULE exports.cc handlers.cc)
  target_include_directories(mlpfit_kernel SYSTEM PRIVATE "${jaxlib}/include")
  target_link_libraries(mlpfit_kernel PRIVATE passes)
  install(TARGETS mlpfit_kernel DESTINATION mlpfit/kernel)
endif()
