load("@rules_cc//cc:cc_binary.bzl", "cc_binary")

# For check.py, which the `onnx` step of .ci/run runs.
cc_binary(
    name = "mixed_model",
    testonly = True,
    srcs = ["mixed_model.cc"],
    copts = ["-O0"],
    tags = ["manual"],
    deps = [
        "//:compiled",
        "@nlohmann_json//:json",
    ],
)
