"""Macros for the tests."""

load("@rules_cc//cc:cc_library.bzl", "cc_library")
load("@rules_cc//cc:cc_test.bzl", "cc_test")

def doctest_suite(name, srcs = [], deps = [], **kwargs):
    """The suite in name.cc. It gets no -m flags, like most users' programs, so kernels are chosen at run time."""
    cc_test(name = name, srcs = [name + ".cc"] + srcs, size = "small", deps = [":support"] + deps, **kwargs)

def headers_compile_alone(name, layers):
    """Compiles each header by itself, with only its own layer to include from.

    Args:
      name: of the target that builds them all.
      layers: from each library to the paths of its headers.
    """
    checks = []
    for library, headers in layers.items():
        for path in headers:
            header = path.removeprefix("include/")
            check = "%s/%s" % (name, header.removesuffix(".hpp"))
            native.genrule(name = check + "_source", outs = [check + ".cc"], cmd = "echo '#include <%s>' >$@" % header, tags = ["manual"])
            cc_library(name = check, srcs = [check + ".cc"], linkstatic = True, tags = ["manual"], deps = [library])
            checks.append(check)
    native.filegroup(name = name, srcs = checks, tags = ["manual"])
