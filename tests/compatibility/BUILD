load("@rules_cc//cc:cc_binary.bzl", "cc_binary")
load("@rules_cc//cc:cc_test.bzl", "cc_test")

filegroup(
    name = "release1_files",
    srcs = glob(["release1/files/**"]),
    visibility = ["//tests:__pkg__"],
)

[cc_test(
    name = "release1_" + program,
    size = "small",
    srcs = ["release1/programs/%s.cc" % program],
    args = args,
    copts = ["-O0"],
    data = [":release1_files"],
    tags = ["unsanitized"],
    deps = ["//:jagrec"],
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
    srcs = glob(
        ["release1/examples/%s_cli/*" % example],
        exclude = ["**/rank_of_mpi.cc"],
    ),
    copts = ["-O0"],
    # The sandbox has no other "examples/...".
    includes = ["release1"],
    deps = [
        "//:jagrec",
        "@cli11",
    ],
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
