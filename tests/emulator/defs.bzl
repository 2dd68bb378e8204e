"""Runs CUDA tests on the CPU."""

load("@rules_cc//cc:cc_library.bzl", "cc_library")
load("@rules_cc//cc:cc_test.bzl", "cc_test")

def emulated_test(name, src, hdrs = [], deps = [], data = [], copts = [], size = "small", **kwargs):
    """Compiles a .cu file as C++ against the emulator: for the race checker, or for ASan under --config=asan.

    Args:
      name: of the test.
      src: the .cu file.
      hdrs: headers that only this test includes; .cuh files are allowed.
      deps: libraries, one of which must supply main.
      data: files that the test reads.
      copts: further compiler options.
      size: as for cc_test.
      **kwargs: passed to cc_test.
    """
    cc_library(name = name + "_headers", testonly = True, textual_hdrs = hdrs)
    cc_test(
        name = name,
        srcs = [src],
        size = size,
        data = data,
        deps = [name + "_headers", "//tests/emulator"] + deps,
        # g++ does not know `#pragma unroll`.
        copts = ["-xc++", "-Wno-unknown-pragmas"] + select({
            "//tests/emulator:asan": [],
            # The emulator stands in for libtsan. -O0 compiles three times faster, and keeps every access in the source.
            "//conditions:default": ["-O0", "-fsanitize=thread", "--param=tsan-instrument-func-entry-exit=0", "-Wno-tsan"],
        }) + copts,
        # The checker looks for shared memory and constants in the main program only.
        linkstatic = True,
        **kwargs
    )
