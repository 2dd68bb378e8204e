"""Makes the quality of the hot kernels' machine code a condition of the build."""

load("@cuda_disassembler//:found.bzl", "DISASSEMBLER_FOLDER")
load("//third_party:cuda.bzl", "ARCHITECTURES")

def sass_check(name, compiled, kernels):
    """Fails to build if a kernel uses local memory, lacks 128-bit loads or stores, or has too long a row loop.

    Its output lists what it found.

    Args:
      name: of the target.
      compiled: the object of a cuda_binary.
      kernels: a regular expression for each kernel's mangled name, with the options that check_sass describes.
    """
    script = Label(":check_sass")
    quoted = " ".join(["'%s'" % kernel for kernel in kernels])
    native.genrule(
        name = name,
        testonly = True,
        tags = ["manual"],
        srcs = [compiled],
        outs = [name + ".txt"],
        tools = [script],
        cmd = "PATH='%s':$$PATH $(location %s) $< '%s' %s >$@" % (DISASSEMBLER_FOLDER, script, " ".join(ARCHITECTURES), quoted),
        target_compatible_with = [] if DISASSEMBLER_FOLDER else ["@platforms//:incompatible"],
    )
