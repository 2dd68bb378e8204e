load("@rules_cc//cc:cc_library.bzl", "cc_library")
load(":defs.bzl", "emulated_test")

package(default_visibility = ["//:__subpackages__"])

# The builds of .bazelrc, known by their --platform_suffix.
[config_setting(
    name = build,
    values = {"platform_suffix": build},
) for build in [
    "asan",
    "tsan",
]]

cc_library(
    name = "emulator",
    testonly = True,
    srcs = glob(["src/*"]),
    hdrs = glob(["include/**"]),
    # Fast and uninstrumented in every build.
    copts = [
        "-O2",
        "-fno-sanitize=all",
    ],
    includes = ["include"],
    linkopts = ["-pthread"],
    linkstatic = True,
    tags = ["manual"],  # Or //... would compile it a second time, as PIC.
    target_compatible_with = [
        "@platforms//cpu:x86_64",
        "@platforms//os:linux",
    ] + select({
        ":tsan": ["@platforms//:incompatible"],
        "//conditions:default": [],
    }),
)

# Not //tests:support, which brings in the library.
cc_library(
    name = "fixtures",
    testonly = True,
    srcs = ["test_main.cc"],
    hdrs = [
        "child_process.hpp",
        "fixtures.cuh",
    ],
    copts = ["-O0"],
    defines = ["DOCTEST_CONFIG_SUPER_FAST_ASSERTS"],
    linkstatic = True,
    tags = ["manual"],
    visibility = ["//visibility:private"],
    deps = ["@doctest//doctest"],
)

[emulated_test(
    name = suite,
    src = suite + ".cu",
    deps = [":fixtures"],
) for suite in [
    "faults_test",
    "libraries_test",
    "runtime_test",
]]
