# Read by Bazel 7, which ./bazelw installs and runs without network access.
workspace(name = "jagrec")

load("//third_party:cuda_toolkit.bzl", "cuda_toolkit")
load("//third_party:mpi.bzl", "mpi")
load("//third_party:native_rules.bzl", "native_rules")
load("//third_party:onnx.bzl", "onnx")
load("//third_party:repositories.bzl", "installed_libraries")
load("//third_party:torch.bzl", "torch")

native_rules()

installed_libraries()

cuda_toolkit()

mpi(name = "mpi")

onnx(name = "onnx")

torch(name = "torch")
