#include "examples/leaves.hpp"

#include "python/native/leaves.hpp"

const jagrec::LeafTable<>& jagrec::python::leaves() { return examples::leaves(); }
