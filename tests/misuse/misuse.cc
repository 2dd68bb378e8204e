// Mistakes that must not compile. tests/misuse/check builds each `#if` alone, and looks for the words after it in the
// compiler's message. With none chosen, the file compiles.

#include <jagrec/cuda/backend.cuh>
#include <jagrec/graph/trace.hpp>
#include <jagrec/ops/elementwise.hpp>
#include <jagrec/runtime/compile.hpp>
#include <jagrec/sparse.hpp>

template <class B>
struct Model {
  jagrec::Tensor<float, B> weight;
#if FORGOTTEN_FIELD  // jagrec_fields_must_list_every_member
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

#if OPERATOR_NOT_CONST  // with a const operator()
  auto operator()(const jagrec::Tensor<float, B>& x) {
#elif PARAMETER_WITHOUT_BACKEND  // give its type the B of the model
  auto operator()(const jagrec::Tensor<float>& x) const {
#else
  auto operator()(const jagrec::Tensor<float, B>& x) const {
#endif
#if READS_TRACED_DATA  // a traced tensor has no data
    if (x.data()[0] > 0) return weight;
#elif READS_TRACED_SIZE            // a traced tensor has no data and no fixed size
      if (x.size(0) > 1) return weight;
#elif CONSTANT_ON_ANOTHER_BACKEND  // give every tensor the B of the model
    return x + jagrec::Tensor<float>{1};
#endif
    return x;
  }
};

jagrec::Exported<> trace_model() { return jagrec::trace(Model<jagrec::Cpu>{}, jagrec::Tensor<float>()); }

using Cuda = jagrec::Cuda;

#if RESULT_ON_ANOTHER_BACKEND  // name the backend in the result
void serve(const jagrec::Program<Cuda>& program) { program.run<jagrec::Tensor<float>>(); }
#elif TENSOR_ON_ANOTHER_BACKEND  // move it with to(value, backend)
void serve(const Model<Cuda>& model) { model(jagrec::Tensor<float>()); }
#elif BAGS_ON_ANOTHER_BACKEND    // move it with to(value, backend)
void serve(const jagrec::EmbeddingBagCollection<Cuda>& bags, const jagrec::KeyedJaggedTensor<int>& ids) { bags(ids); }
#elif IDS_ON_ANOTHER_BACKEND     // move it with to(value, backend)
void serve(const jagrec::EmbeddingCollection<Cuda>& tables, const jagrec::KeyedJaggedTensor<int>& ids) { tables(ids); }
#endif
