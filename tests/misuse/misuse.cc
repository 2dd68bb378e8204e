// Mistakes that must not compile. tests/misuse/check builds each `#if` alone, and looks for the words after it in the
// compiler's message. With none chosen, the file compiles.

#include <jagrec/graph/trace.hpp>
#include <jagrec/sparse.hpp>

template <class B>
struct Model {
  jagrec::Tensor<float, B> weight;
#if FORGOTTEN_FIELD  // must list every member
  int forgotten = 0;
#elif FIXED_BACKEND  // mixes backends
  jagrec::Tensor<float, jagrec::Cpu> bias{};
#endif

#ifdef FIXED_BACKEND
  JAGREC_FIELDS(weight, bias)
#elif NO_FIELDS  // list its members with JAGREC_FIELDS
#else
  JAGREC_FIELDS(weight)
#endif

  auto operator()(const jagrec::Tensor<float, B>& x) const {
#if READS_TRACED_DATA  // a traced tensor has no data
    if (x.data()[0] > 0) return weight;
#elif READS_TRACED_SIZE  // a traced tensor has no data and no fixed size
    if (x.size(0) > 1) return weight;
#endif
    return x;
  }
};

jagrec::Exported<> trace_model() { return jagrec::trace(Model<jagrec::Cpu>{}, jagrec::Tensor<float>()); }

#if RESULT_ON_ANOTHER_BACKEND  // name the backend in the result
#include <jagrec/cuda/backend.cuh>
#include <jagrec/passes/compile.hpp>

void serve(const jagrec::Program<jagrec::Cuda>& program) { program.run<jagrec::Tensor<float>>(); }
#endif
