#include <stdexcept>

#include "benchmarks/side_by_side/contenders.hpp"
#include "benchmarks/side_by_side/served.hpp"

namespace benchmarks {
namespace {

jagrec::TransformerEncoderLayer<> encoder(Index width) { return {width, 4, {.dim_feedforward = 4 * width}}; }

}  // namespace

jagrec::Dict<jagrec::AnyTensor<>> encoder_weights(Index width) { return jagrec::state_dict(encoder(width)); }

Contender dense_operation(const std::string& name, const jagrec::Tensor<float>& rows, Index length, const Cpu& cpu) {
  const Index width = rows.size(1);
  const jagrec::Tensor<float> input = to(rows, cpu).reshape({jagrec::dynamic, length, width});
  const auto compiled = [&](const auto& model) -> Contender {
    const auto served = serve<jagrec::Tensor<float>>(model, input);
    return {[=](Index /*turn*/) { served->run(input); }, [served] { return leaves_of(served->result); }};
  };
  if (name == "exp") return compiled([](const auto& x) { return jagrec::exp(x); });
  if (name == "sigmoid") return compiled([](const auto& x) { return jagrec::sigmoid(x); });
  if (name == "gelu") return compiled([](const auto& x) { return jagrec::gelu(x); });
  if (name == "mask") return compiled([](const auto& x) { return jagrec::masked_fill(x, x < 0, -1); });
  if (name == "softmax") return compiled([](const auto& x) { return jagrec::softmax(x, -1); });
  if (name == "softmax, middle axis") return compiled([](const auto& x) { return jagrec::softmax(x, 1); });
  if (name == "layer_norm") return compiled(to(jagrec::LayerNorm<>(width), cpu));
  if (name == "sum, middle axis") return compiled([](const auto& x) { return jagrec::sum(x, 1); });
  if (name == "transpose") return compiled([](const auto& x) { return jagrec::transpose(x, 1, 2); });
  if (name == "matmul") return compiled([](const auto& x) { return jagrec::matmul(x, jagrec::transpose(x, 1, 2)); });
  if (name == "encoder layer") return compiled(to(encoder(width), cpu));
  throw std::invalid_argument("no such operation: " + name);
}

}  // namespace benchmarks
