"""Small recommenders, in the styles of public repositories. None is written with export in mind.

`MODELS[name]()` returns `(model, make_args)`: a model in eval mode, and a function from a number of samples to the
tuple of its forward's arguments. Weights and arguments both come from torch's global generator.
"""

from . import attention, bags, fields, jagged, library, multitask, plain, quantized, retrieval, sequences

MODELS = {
    build.__name__: build
    for family in (library, retrieval, multitask, attention, sequences, jagged, fields, bags, quantized, plain)
    for build in family.BUILDERS
}
