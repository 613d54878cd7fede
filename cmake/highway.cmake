# Compiles Highway into the library, from the copy in third_party/.
include(FetchContent)
FetchContent_Declare(falchion_highway URL "${PROJECT_SOURCE_DIR}/third_party/highway-1.3.0.tar.xz"
                     URL_HASH SHA256=4c1bd706d4a471bc7f491ff9c389208cc480045c4c6151f06b05dbd0a71c6715
                     DOWNLOAD_EXTRACT_TIMESTAMP OFF)
FetchContent_MakeAvailable(falchion_highway)
set(highway "${falchion_highway_SOURCE_DIR}")

# For the few files that include it. A namespace of its own keeps it apart from any other Highway in a user's program.
# Each instruction set that is left on compiles the kernels once more. The baseline, whatever -march says, stands for the
# plain loops.
set(highway_options
    "-isystem${highway}" -Dhwy=falchion_hwy -DHWY_STATIC_DEFINE -DHWY_BASELINE_TARGETS=HWY_BASELINE_SCALAR
    "-DHWY_DISABLED_TARGETS=~(HWY_AVX2|HWY_AVX3|HWY_AVX3_ZEN4|HWY_AVX3_SPR|HWY_NEON_WITHOUT_AES|HWY_BASELINE_SCALAR)")

set(highway_sources "${highway}/hwy/abort.cc" "${highway}/hwy/targets.cc")
target_sources(falchion PRIVATE ${highway_sources})
set_source_files_properties(${highway_sources} src/cpu/vector/kernels.cpp PROPERTIES COMPILE_OPTIONS "${highway_options}")
