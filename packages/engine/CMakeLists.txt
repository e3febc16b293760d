cmake_minimum_required(VERSION 3.18)
project(throughline_kernels LANGUAGES CXX)

find_package(Threads REQUIRED)
file(GLOB sources CONFIGURE_DEPENDS csrc/*.cpp csrc/ops/*.cpp)

# One whole library per instruction set, so that the linker cannot mix their inline functions.
function(add_kernels isa)
  add_library(${isa} MODULE ${sources})
  set_target_properties(${isa} PROPERTIES
    PREFIX "kernels-" SUFFIX ".so" CXX_VISIBILITY_PRESET hidden UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  target_compile_features(${isa} PRIVATE cxx_std_17)
  target_include_directories(${isa} PRIVATE csrc)
  # The compiler must not fuse on its own: two tile shapes could then round differently.
  target_compile_options(${isa} PRIVATE -O3 -Wall -Wextra -ffp-contract=off -fno-math-errno ${ARGN})
  target_link_libraries(${isa} PRIVATE Threads::Threads)
  install(TARGETS ${isa} LIBRARY DESTINATION llm_engine.libs)
endfunction()

add_kernels(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  add_kernels(avx2 -mavx2 -mfma -mf16c)
  add_kernels(avx512 -mavx2 -mfma -mf16c -mavx512f -mavx512dq -mavx512bw -mavx512vl)
endif()
