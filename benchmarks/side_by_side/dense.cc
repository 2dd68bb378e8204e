#include <stdexcept>

#include "benchmarks/side_by_side/contenders.hpp"
#include "benchmarks/side_by_side/served.hpp"

namespace benchmarks {
namespace {

using Floats = jagrec::Tensor<float>;

jagrec::TransformerEncoderLayer<> encoder(Index width) { return {width, 4, {.dim_feedforward = 4 * width}}; }

}  // namespace

jagrec::Dict<jagrec::AnyTensor<>> encoder_weights(Index width) { return jagrec::state_dict(encoder(width)); }

Contender dense_operation(const std::string& name, const Floats& rows, Index length, const Cpu& cpu) {
  const Index width = rows.size(1);
  const Floats input = to(rows, cpu).reshape({jagrec::dynamic, length, width});
  const auto compiled = [&](const auto& model) -> Contender {
    const auto served = serve<Floats>(model, input);
    return {[=](Index /*turn*/) { served->run(input); }, [served] { return leaves_of(served->result); }};
  };
  if (name == "exp") return compiled([](const auto& x) { return exp(x); });
  if (name == "sigmoid") return compiled([](const auto& x) { return sigmoid(x); });
  if (name == "gelu") return compiled([](const auto& x) { return gelu(x); });
  if (name == "mask") return compiled([](const auto& x) { return masked_fill(x, x < 0, -1); });
  if (name == "softmax") return compiled([](const auto& x) { return softmax(x, -1); });
  if (name == "softmax, middle axis") return compiled([](const auto& x) { return softmax(x, 1); });
  if (name == "layer_norm") return compiled(to(jagrec::LayerNorm<>(width), cpu));
  if (name == "sum, middle axis") return compiled([](const auto& x) { return sum(x, 1); });
  if (name == "transpose") return compiled([](const auto& x) { return transpose(x, 1, 2); });
  if (name == "matmul") return compiled([](const auto& x) { return matmul(x, transpose(x, 1, 2)); });
  if (name == "encoder layer") return compiled(to(encoder(width), cpu));
  throw std::invalid_argument("no such operation: " + name);
}

}  // namespace benchmarks
