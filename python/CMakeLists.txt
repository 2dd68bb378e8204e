# Builds the extension jagrec._native. pip runs this file, through scikit-build-core: see pyproject.toml.
cmake_minimum_required(VERSION 3.21)
project(jagrec_python LANGUAGES CXX)

set(JAGREC_COMPILED_LIBRARY "" CACHE FILEPATH
  "A static library of src/, built from this checkout with -fPIC, to link in place of compiling those sources")

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(Threads REQUIRED)

# The build requirements are Python packages with headers inside.
execute_process(COMMAND "${Python_EXECUTABLE}" -c "import sys; print(*filter(None, sys.path), sep=';', end='')"
  OUTPUT_VARIABLE package_folders COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind CONFIG REQUIRED HINTS ${package_folders})
find_path(EIGEN_HEADERS Eigen/Core HINTS ${package_folders} PATH_SUFFIXES cmeel.prefix/include/eigen3 eigen3 REQUIRED)
find_path(JSON_HEADERS nlohmann/json.hpp HINTS ${package_folders} PATH_SUFFIXES nlohmann_json/include REQUIRED)
find_path(DLPACK_HEADERS dlpack/dlpack.h HINTS ${package_folders} PATH_SUFFIXES tvm_ffi/include REQUIRED)

cmake_path(GET PROJECT_SOURCE_DIR PARENT_PATH root)
add_library(headers INTERFACE)
target_compile_features(headers INTERFACE cxx_std_20)
target_compile_definitions(headers INTERFACE JAGREC_SEPARATE_COMPILATION)
target_compile_options(headers INTERFACE -fno-semantic-interposition)
target_include_directories(headers INTERFACE "${root}/include" "${root}/src")
target_include_directories(headers SYSTEM INTERFACE "${EIGEN_HEADERS}" "${JSON_HEADERS}" "${DLPACK_HEADERS}")
target_link_libraries(headers INTERFACE Threads::Threads)

# Only what a request runs is worth the time that optimising takes.
function(add_objects name level)
  add_library(${name} OBJECT ${ARGN})
  target_compile_options(${name} PRIVATE ${level})
  target_link_libraries(${name} PRIVATE headers)
  set_target_properties(${name} PROPERTIES POSITION_INDEPENDENT_CODE ON)
endfunction()

nanobind_add_module(_native NB_STATIC NB_SUPPRESS_WARNINGS NOMINSIZE native/module.cc)
set_target_properties(nanobind-static PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_compile_options(_native PRIVATE -O1)
target_link_libraries(_native PRIVATE headers)
target_link_options(_native PRIVATE "LINKER:--version-script=${PROJECT_SOURCE_DIR}/native/exports.map")

add_objects(importer -O0 native/importer.cc native/leaf_api.cc)
set_target_properties(importer PROPERTIES UNITY_BUILD ON) # So that the library is parsed once.
target_link_libraries(_native PRIVATE $<TARGET_OBJECTS:importer>)
add_dependencies(_native importer)

if(NOT JAGREC_COMPILED_LIBRARY)
  add_objects(library -O2 "${root}/src/kernels.cc" "${root}/src/runtime.cc")
  add_library(compiled STATIC $<TARGET_OBJECTS:library>)
  add_dependencies(_native compiled)
  set(JAGREC_COMPILED_LIBRARY $<TARGET_FILE:compiled>)
endif()
# Of an inline function's copies the linker keeps the first, so the optimised library goes before the objects.
target_link_options(_native PRIVATE "LINKER:--whole-archive,${JAGREC_COMPILED_LIBRARY},--no-whole-archive")
set_property(TARGET _native APPEND PROPERTY LINK_DEPENDS "${JAGREC_COMPILED_LIBRARY}")

install(TARGETS _native LIBRARY DESTINATION jagrec)
