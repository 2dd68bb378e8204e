# The targets, for both a source tree and an installed package. The first two are imported, so a project that links
# them can export its own, and gets no warnings from their headers. Further arguments go to add_library.

function(jagrec_add_sparse_target include_dir)
  if(TARGET jagrec::sparse)
    return()
  endif()
  find_package(Threads REQUIRED)
  add_library(jagrec::sparse INTERFACE IMPORTED ${ARGN})
  target_include_directories(jagrec::sparse INTERFACE "${include_dir}")
  target_compile_features(jagrec::sparse INTERFACE cxx_std_20)
  target_link_libraries(jagrec::sparse INTERFACE Threads::Threads)
endfunction()

# Adds jagrec::jagrec, or sets the variable to a sentence that says what is missing.
function(jagrec_add_full_target problem_variable)
  set(${problem_variable} "" PARENT_SCOPE)
  if(TARGET jagrec::jagrec)
    return()
  endif()

  set(missing "")
  if(NOT TARGET Eigen3::Eigen)
    # With no version, since Eigen 5 refuses a request for 3.4.
    find_package(Eigen3 QUIET NO_MODULE)
    if(NOT Eigen3_FOUND OR Eigen3_VERSION VERSION_LESS 3.4)
      list(APPEND missing "Eigen 3.4 or newer (Debian: libeigen3-dev)")
    endif()
  endif()
  if(NOT TARGET nlohmann_json::nlohmann_json)
    find_package(nlohmann_json QUIET NO_MODULE)
    if(NOT nlohmann_json_FOUND)
      list(APPEND missing "nlohmann_json (Debian: nlohmann-json3-dev)")
    endif()
  endif()
  if(missing)
    list(JOIN missing " and " missing)
    set(${problem_variable}
      "jagrec::jagrec cannot find ${missing}. Install what is missing, or add its prefix to CMAKE_PREFIX_PATH."
      PARENT_SCOPE)
    return()
  endif()

  add_library(jagrec::jagrec INTERFACE IMPORTED ${ARGN})
  target_link_libraries(jagrec::jagrec INTERFACE jagrec::sparse Eigen3::Eigen nlohmann_json::nlohmann_json)
endfunction()

# Adds jagrec::compiled and jagrec::c, after jagrec::jagrec. The project that links one builds it, with its own compiler
# and flags, so unlike the others they are not imported.
function(jagrec_add_compiled_targets source_dir)
  if(TARGET jagrec::compiled)
    return()
  endif()
  add_library(jagrec_compiled STATIC EXCLUDE_FROM_ALL
    "${source_dir}/kernels.cc" "${source_dir}/runtime.cc" "${source_dir}/training.cc")
  target_compile_definitions(jagrec_compiled PUBLIC JAGREC_SEPARATE_COMPILATION)
  target_link_libraries(jagrec_compiled PUBLIC jagrec::jagrec)
  set_target_properties(jagrec_compiled PROPERTIES POSITION_INDEPENDENT_CODE ON)
  # The kernels are optimised even where the project has chosen no build type.
  target_compile_options(jagrec_compiled PRIVATE -fno-semantic-interposition "$<$<CONFIG:>:-O2>")
  add_library(jagrec::compiled ALIAS jagrec_compiled)

  get_target_property(include_dir jagrec::sparse INTERFACE_INCLUDE_DIRECTORIES)
  add_library(jagrec_c SHARED EXCLUDE_FROM_ALL "${source_dir}/c_api.cc")
  target_include_directories(jagrec_c SYSTEM INTERFACE "${include_dir}")
  target_link_libraries(jagrec_c PRIVATE jagrec_compiled)
  target_link_options(jagrec_c PRIVATE "LINKER:--version-script=${source_dir}/c_api.map")
  set_target_properties(jagrec_c PROPERTIES OUTPUT_NAME jagrec)
  add_library(jagrec::c ALIAS jagrec_c)
endfunction()
