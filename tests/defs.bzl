"""Macros for the tests."""

load("@rules_cc//cc:cc_library.bzl", "cc_library")
load("@rules_cc//cc:cc_test.bzl", "cc_test")

# For suites in which optimisation is not what is tested. Builds that are unoptimised stay so.
_QUICK_TO_COMPILE = select({
    "//tests:optimized": ["-O1"],
    "//conditions:default": [],
})

def doctest_suite(name, srcs = [], deps = [], copts = _QUICK_TO_COMPILE, size = "medium", **kwargs):
    """The suite in name.cc. It gets no -m flags, like most users' programs, so kernels are chosen at run time."""
    cc_test(name = name, srcs = [name + ".cc"] + srcs, copts = copts, size = size, deps = [":support", "//:compiled"] + deps, **kwargs)

def doctest_bundle(name, suites, srcs = [], copts = _QUICK_TO_COMPILE, tags = []):
    """Suites as one translation unit, so that the library is compiled once for all. Each is also a manual target.

    Args:
      name: of the test. `name_cases` is that unit as a library, for another program to link.
      suites: from each suite's name to its `srcs`, `deps` and `data`. Their file-local names must differ.
      srcs: what each of the tests links, and the library does not have.
      copts: of the test.
      tags: of the test.
    """
    for suite, attributes in suites.items():
        doctest_suite(name = suite, tags = tags + ["manual"], **(attributes | {"srcs": attributes.get("srcs", []) + srcs}))

    sources = [suite + ".cc" for suite in suites]
    _including(name = name, paths = [native.package_name() + "/" + source for source in sources])

    cc_library(
        name = name + "_cases",
        testonly = True,
        srcs = [name + ".cc"] + _union(suites, "srcs"),
        textual_hdrs = sources,
        copts = copts,
        deps = _union(suites, "deps") + [":support_headers", "//:compiled"],
        alwayslink = True,
        linkstatic = True,
        # .ci/run finds by the first tag which files to lint together.
        tags = ["bundle", "manual"],
    )
    cc_test(
        name = name,
        size = "large",
        srcs = srcs,
        copts = copts,
        data = _union(suites, "data"),
        deps = [":support", name + "_cases"],
        tags = tags,
    )

def check_layers(name, layers, deps = [], testonly = False):
    """Preprocesses each layer's headers, with only that layer and its dependencies to include from.

    Args:
      name: of the target that checks them all.
      layers: from each layer's library to the paths of its headers.
      deps: what else they may include.
      testonly: as for cc_library.
    """
    for layer, headers in layers.items():
        check = name + "/" + layer
        _including(name = check, paths = [path.removeprefix("include/") for path in headers])
        cc_library(name = check, srcs = [check + ".cc"], copts = ["-E"], linkstatic = True, tags = ["manual"], deps = [layer] + deps, testonly = testonly)
    native.filegroup(name = name, srcs = [name + "/" + layer for layer in layers], testonly = testonly)

def _including(name, paths):
    """Generates name.cc, which includes each of the paths."""
    native.genrule(
        name = name + "_source",
        outs = [name + ".cc"],
        cmd = "printf '#include \"%%s\"\\n' %s >$@" % " ".join(paths),
        tags = ["manual"],
    )

def _union(suites, attribute):
    return depset([item for attributes in suites.values() for item in attributes.get(attribute, [])]).to_list()
