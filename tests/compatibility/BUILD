load("@rules_cc//cc:cc_binary.bzl", "cc_binary")
load("@rules_cc//cc:cc_library.bzl", "cc_library")
load("@rules_cc//cc:cc_test.bzl", "cc_test")

filegroup(
    name = "release1_files",
    srcs = glob(["release1/files/**"]),
    visibility = ["//tests:__pkg__"],
)

genrule(
    name = "release1_source",
    srcs = glob(
        [
            "release1/examples/*_cli/*.cc",
            "release1/programs/*.cc",
        ],
        exclude = ["**/rank_of_mpi.cc"],
    ),
    outs = ["release1.cc"],
    cmd = "$(location as_one_unit) $(SRCS) >$@",
    tags = ["manual"],
    tools = ["as_one_unit"],
)

# Header-only, as that release was.
cc_library(
    name = "release1_programs",
    testonly = True,
    srcs = ["release1.cc"] + glob(["release1/examples/*_cli/*.hpp"]),
    copts = ["-O0"],
    # The sandbox has no other "examples/...".
    includes = ["release1"],
    linkstatic = True,
    tags = ["manual"],  # Or //... would compile it a second time, as PIC.
    deps = [
        "//:jagrec",
        "@cli11",
    ],
    alwayslink = True,
)

[cc_test(
    name = "release1_" + program,
    size = "small",
    args = args,
    data = [":release1_files"],
    linkopts = ["-Wl,--defsym=main=%s_main" % program],
    linkstatic = True,
    tags = ["unsanitized"],
    deps = [":release1_programs"],
) for program, args in {
    "api_tour": [],
    "first_program": [],
    "readme": [],
    "state_dicts": [
        "check",
        "tests/compatibility/release1/files/state_dict.safetensors",
    ],
}.items()]

[cc_binary(
    name = "release1_" + example,
    testonly = True,
    linkopts = ["-Wl,--defsym=main=%s_main" % example],
    deps = [":release1_programs"],
) for example in [
    "dlrm",
    "two_tower",
]]

# The release's examples, built on today's headers; and then today's examples.
# buildifier: disable=native-sh-test
[sh_test(
    name = name,
    srcs = ["release1/run_examples"],
    args = ["$(rootpath %s)" % program for program in programs],
    data = programs + [":release1_files"],
    tags = ["unsanitized"],
) for name, programs in {
    "release1_commands_test": [
        "//examples:dlrm",
        "//examples:two_tower",
    ],
    "release1_examples_test": [
        ":release1_dlrm",
        ":release1_two_tower",
    ],
}.items()]
