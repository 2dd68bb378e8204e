# For projects that use jagrec: see docs/install.md. Tests, examples and benchmarks build with Bazel.
cmake_minimum_required(VERSION 3.21)
project(jagrec VERSION 0.1.0 LANGUAGES CXX)

if(PROJECT_IS_TOP_LEVEL)
  # Installing copies files, so it needs no dependency. find_package looks for them where jagrec is used.
  include(CMakePackageConfigHelpers)
  include(GNUInstallDirs)
  set(package_dir "${CMAKE_INSTALL_DATADIR}/cmake/jagrec")
  set(source_dir "${CMAKE_INSTALL_DATADIR}/jagrec/src")
  configure_package_config_file(cmake/jagrec-config.cmake.in jagrec-config.cmake
    INSTALL_DESTINATION "${package_dir}" PATH_VARS CMAKE_INSTALL_INCLUDEDIR source_dir)
  write_basic_package_version_file(jagrec-config-version.cmake COMPATIBILITY SameMinorVersion ARCH_INDEPENDENT)
  install(DIRECTORY include/ TYPE INCLUDE)
  install(DIRECTORY src/ DESTINATION "${source_dir}")
  install(
    FILES
      cmake/jagrec-targets.cmake
      "${PROJECT_BINARY_DIR}/jagrec-config.cmake"
      "${PROJECT_BINARY_DIR}/jagrec-config-version.cmake"
    DESTINATION "${package_dir}")
  return()
endif()

option(JAGREC_SPARSE_ONLY "Define only jagrec::sparse, which needs neither Eigen nor nlohmann_json" OFF)
include(cmake/jagrec-targets.cmake)
jagrec_add_sparse_target("${PROJECT_SOURCE_DIR}/include" GLOBAL)
if(NOT JAGREC_SPARSE_ONLY)
  jagrec_add_full_target(problem GLOBAL)
  if(problem)
    message(FATAL_ERROR "${problem} For jagrec::sparse alone, set JAGREC_SPARSE_ONLY to ON.")
  endif()
  jagrec_add_compiled_targets("${PROJECT_SOURCE_DIR}/src")
endif()
