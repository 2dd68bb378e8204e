load("@rules_cc//cc:cc_binary.bzl", "cc_binary")
load("@rules_cc//cc:cc_library.bzl", "cc_library")
load("@rules_cc//cc:cc_test.bzl", "cc_test")
load(":defs.bzl", "doctest_bundle", "doctest_suite")

# Tags: `threads` also runs under TSan, and `unsanitized` does not run under ASan.

config_setting(
    name = "optimized",
    values = {"compilation_mode": "opt"},
)

exports_files(["torchrec/answers.jsonl"])

filegroup(
    name = "archives",
    srcs = glob(["torchrec/archives/*"]),
    visibility = ["//tests:__subpackages__"],
)

CHECKPOINTS = glob(["torchrec/checkpoints/**"])

cc_library(
    name = "support_headers",
    testonly = True,
    hdrs = glob(["support/*.hpp"]),
    defines = [
        "DOCTEST_CONFIG_SUPER_FAST_ASSERTS",
        # Under clang, doctest would name cases by their lines, which repeat in a bundle.
        "DOCTEST_COUNTER=__COUNTER__",
    ],
    visibility = ["//tests:__subpackages__"],
    deps = [
        "//:jagrec",
        "@doctest//doctest",
        "@nlohmann_json//:json",
    ],
)

cc_library(
    name = "support",
    testonly = True,
    srcs = [
        "support/allocations.cc",
        "support/main.cc",
    ],
    copts = ["-O0"],
    linkstatic = True,
    tags = ["manual"],  # Or //... would compile it a second time, as PIC.
    deps = [":support_headers"],
)

cc_library(
    name = "replay_cases",
    testonly = True,
    textual_hdrs = glob(["torchrec/*.hpp"]),
    visibility = ["//tests:__subpackages__"],
    deps = [
        ":support_headers",
        "@nlohmann_json//:json",
    ],
)

cc_library(
    name = "sharding_cases",
    testonly = True,
    textual_hdrs = [
        "dist/on_ranks.hpp",
        "dist/sharding_cases.hpp",
        "dist/zoo.hpp",
    ],
    visibility = ["//tests:__subpackages__"],
    deps = [":support_headers"],
)

cc_library(
    name = "op_cases",
    testonly = True,
    data = ["torchrec/ops.jsonl"] + glob(["torchrec/models/*"]),
    textual_hdrs = [
        "examples/model_cases.hpp",
        "ops/op_cases.hpp",
        "ops/reference.hpp",
    ],
    visibility = ["//tests:__subpackages__"],
    deps = [
        ":support_headers",
        "//examples:models",
    ],
)

cc_binary(
    name = "op_reference",
    testonly = True,
    srcs = ["ops/print_reference.cc"],
    copts = ["-O0"],
    tags = ["manual"],
    deps = [
        ":op_cases",
        "//:compiled",
    ],
)

doctest_bundle(
    name = "serial_suites",
    copts = ["-O0"],
    suites = {
        "core/fork_test": {},
        "core/tensor_test": {},
        "datasets/criteo_test": {},
        "datasets/movielens_test": {},
        "deploy/deltas_test": {},
        "deploy/quantize_dense_test": {},
        "deploy/quantize_test": {},
        "deploy/reference_test": {"deps": ["@nlohmann_json//:json"]},
        "examples/models_test": {"deps": [":op_cases"]},
        "graph/hints_test": {},
        "graph/symbolic_test": {},
        "graph/tracer_test": {},
        "interop/arrow_test": {
            "data": ["interop/arrow_arrays.jsonl"],
            "deps": ["@nlohmann_json//:json"],
        },
        "interop/dlpack_test": {},
        "interop/eigen_test": {},
        "interop/leaf_op_test": {},
        "io/damage_test": {},
        "io/load_state_dict_test": {},
        "io/model_file_test": {
            "data": [
                "//tests/compatibility:release1_files",
            ],
            "deps": ["@nlohmann_json//:json"],
        },
        "io/op_versions_test": {"deps": ["@nlohmann_json//:json"]},
        "io/quantized_state_dict_test": {},
        "io/state_dict_test": {"data": CHECKPOINTS + glob(["torchrec/distributed/*"])},
        "nn/sequences_test": {"data": ["torchrec/sequences.safetensors"]},
        "ops/every_op_test": {
            "data": ["//:docs/op-reference.md"],
            "deps": [":op_cases"],
        },
        "ops/own_names_test": {},
        "passes/fuse_test": {},
        "passes/narrow_reads_test": {},
        "passes/replace_leaf_test": {},
        "pt2/archive_test": {"data": [":archives"]},
        "pytree/pytree_test": {},
        "runtime/c_api_test": {"deps": ["//:c"]},
        "runtime/flat_run_test": {},
        "runtime/plan_test": {},
        "runtime/random_serving_test": {},
        "runtime/workspace_test": {},
        "sparse/properties_test": {"srcs": ["sparse/naive_batch.hpp"]},
        "sparse/narrow_offsets_test": {},
        "sparse/types_test": {},
        "torchrec/formats_test": {
            "data": ["torchrec/formats.jsonl"],
            "deps": [":replay_cases"],
        },
        "torchrec/ir_test": {
            "data": ["torchrec/ir.jsonl"],
            "deps": [":replay_cases"],
        },
        "train/gradients_test": {},
        "train/id_admission_test": {},
        "user_cases/reports_test": {"data": [":serve_file"]},
    },
)

doctest_bundle(
    name = "threaded_suites",
    srcs = [
        "dist/on_ranks.hpp",
        "dist/on_threads.cc",
    ],
    suites = {
        "core/cpu_test": {},
        "core/tuner_test": {},
        "cpu/attention_test": {},
        "cpu/matrix_kernels_test": {},
        "cpu/packed_products_test": {},
        "cpu/pooling_test": {},
        "cpu/top_items_test": {},
        "cpu/update_kernels_test": {},
        "deploy/live_model_test": {},
        "dist/planner_test": {},
        "dist/sharding_test": {
            "data": ["//tests/compatibility:release1_files"],
            "deps": [":sharding_cases"],
        },
        "graph/trace_test": {},
        "nn/map_ids_test": {},
        "nn/sparse_modules_test": {},
        "nn/tables_test": {},
        "ops/dense_test": {},
        "ops/functions_test": {},
        "ops/lost_numbers_test": {},
        "passes/input_needs_test": {"deps": [":sharding_cases"]},
        "runtime/for_serving_test": {"deps": ["//examples:models"]},
        "runtime/serving_test": {},
        "torchrec/replay_test": {
            "data": ["torchrec/answers.jsonl"],
            "deps": [":replay_cases"],
        },
        "train/dropout_test": {},
        "train/map_training_test": {},
        "train/optimizer_test": {"deps": [":sharding_cases"]},
        "train/pipelines_test": {"deps": [":sharding_cases"]},
        "train/sharing_test": {"deps": [":sharding_cases"]},
        "train/training_test": {},
    },
    tags = ["threads"],
)

cc_binary(
    name = "mpi_rank",
    testonly = True,
    srcs = [
        "dist/mpi_rank.cc",
        "support/allocations.cc",
    ],
    copts = ["-O0"],
    deps = [
        ":sharding_cases",
        ":threaded_suites_cases",
        "//:jagrec_mpi",
    ],
)

doctest_suite(
    name = "dist/mpi_test",
    copts = ["-O0"],
    data = [
        ":mpi_rank",
        "@mpi//:mpirun_local",
    ],
    tags = ["unsanitized"],
)

# For torchrec/quantized_test.py.
cc_binary(
    name = "cross_weights",
    testonly = True,
    srcs = ["torchrec/cross_weights.cc"],
    copts = ["-O0"],
    deps = ["//:compiled"],
)

cc_binary(
    name = "serve_file",
    testonly = True,
    srcs = ["user_cases/serve_file.cc"],
    copts = ["-O0"],
    deps = ["//:compiled"],
)

doctest_suite(
    name = "examples/dlrm_test",
    srcs = ["examples/dlrm_sandbox.hpp"],
    copts = ["-O0"],
    data = CHECKPOINTS + [
        "//examples:dlrm",
        "//examples:serve",
    ],
    tags = ["unsanitized"],
    deps = ["//examples:synthetic_log"],
)

doctest_suite(
    name = "examples/dlrm_deltas_test",
    srcs = ["examples/dlrm_sandbox.hpp"],
    copts = ["-O0"],
    data = [
        "//examples:dlrm",
        "//examples:serve",
    ],
    tags = ["unsanitized"],
    deps = ["//examples:synthetic_log"],
)

doctest_suite(
    name = "examples/dlrm_mpi_test",
    srcs = ["examples/dlrm_sandbox.hpp"],
    copts = ["-O0"],
    data = [
        "//examples:dlrm",
        "//examples:dlrm_mpirun",
    ],
    tags = ["unsanitized"],
    deps = ["//examples:synthetic_log"],
)

# It makes network namespaces, which Bazel's sandbox or the machine may forbid. `.ci/run hosts` runs it.
doctest_suite(
    name = "dist/hosts_test",
    srcs = ["examples/dlrm_sandbox.hpp"],
    copts = ["-O0"],
    data = [
        "dist/on_hosts",
        ":mpi_rank",
        "//examples:dlrm_mpi",
        "//examples:dlrm_mpirun",
    ],
    tags = [
        "manual",
        "no-sandbox",
    ],
    deps = ["//examples:synthetic_log"],
)

doctest_suite(
    name = "examples/two_tower_test",
    copts = ["-O0"],
    data = ["//examples:two_tower"],
    tags = ["unsanitized"],
)

doctest_suite(
    name = "examples/next_item_test",
    copts = ["-O0"],
    data = ["//examples:next_item"],
    tags = ["unsanitized"],
)

genrule(
    name = "first_model_program",
    srcs = ["//:docs/writing-a-model.md"],
    outs = ["first_model.cc"],
    cmd = "sed -n '/^```cpp$$/,/^```$$/{/^```/!p;}' $< >$@",
)

cc_test(
    name = "first_model_test",
    size = "small",
    srcs = ["first_model.cc"],
    copts = ["-O0"],
    tags = ["unsanitized"],
    deps = ["//:compiled"],
)
