"""Makes the quality of the hot kernels' machine code a condition of the build."""

load("@cuda_disassembler//:found.bzl", "DISASSEMBLER_FOLDER")
load("//third_party:cuda.bzl", "ARCHITECTURES")

def sass_check(name, compiled, kernels):
    """Fails to build if a kernel uses local memory, or lacks 128-bit loads or stores. Its output lists what it found.

    Args:
      name: of the target.
      compiled: the object of a cuda_binary.
      kernels: a part of each kernel's mangled name.
    """
    script = Label(":check_sass")
    native.genrule(
        name = name,
        srcs = [compiled],
        outs = [name + ".txt"],
        tools = [script],
        cmd = "PATH='%s':$$PATH $(location %s) $< '%s' %s >$@" % (DISASSEMBLER_FOLDER, script, " ".join(ARCHITECTURES), " ".join(kernels)),
        target_compatible_with = [] if DISASSEMBLER_FOLDER else ["@platforms//:incompatible"],
    )
