#pragma once

#include <algorithm>
#include <cmath>
#include <jagrec/datasets/criteo.hpp>
#include <jagrec/jagrec.hpp>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace dlrm {

/// The state dict of TorchRec's DLRM or DLRM_DCN for Criteo, whose shapes tell which it is and how large.
class TorchRecCheckpoint {
 public:
  explicit TorchRecCheckpoint(jagrec::Dict<jagrec::AnyTensor<>> tensors) : tensors_(std::move(tensors)) {
    // DLRMTrain puts "model." before every name, and DistributedDataParallel "module.".
    const std::string first_table = std::string(bags) + "t_cat_0.weight";
    std::vector<std::string> prefixes;
    std::string other;
    for (const auto& [name, type] : jagrec::left_out_of(tensors_)) {
      if (name.find(bags) != std::string::npos)
        throw std::runtime_error((name + ": expected floats or quantized bytes, got ").append(type));
    }
    for (const std::string& name : tensors_.keys()) {
      if (name.ends_with(first_table)) prefixes.push_back(name.substr(0, name.size() - first_table.size()));
      if (other.empty() && name.find("embedding_bags.") != std::string::npos) other = ", which has " + name;
    }
    if (prefixes.empty())
      throw std::runtime_error(first_table + ": expected this tensor, got a state dict without it" + other);
    if (prefixes.size() > 1)
      throw std::runtime_error("expected one model, got \"" + prefixes[0] + "\" and \"" + prefixes[1] + '"');
    prefix_ = prefixes.front();
  }

  bool has_cross_net() const { return has(cross_layer(0)); }

  /// Its tables are deferred, and so cost nothing before `load_into` replaces them. Those that TorchRec has quantized
  /// are bytes, and need the `format` that they are in.
  template <class B>
  jagrec::EmbeddingBagCollection<B> tables(std::optional<jagrec::DataType> format, const B& backend) const {
    std::vector<jagrec::EmbeddingBagConfig> configs;
    for (const std::string& key : jagrec::criteo_keys()) {
      const std::string path = std::string(bags) + "t_" + key + ".weight";
      const jagrec::AnyTensor<>& weight = matrix(path);
      const bool is_bytes = weight.dtype() == jagrec::DType::uint8;
      if (is_bytes && !format) {
        throw std::runtime_error(prefix_ + path +
                                 ": expected floats, got quantized bytes; give their format with --dtype");
      }
      configs.push_back({.name = "t_" + key,
                         .num_embeddings = weight.shape()[0],
                         .embedding_dim = is_bytes ? layer_sizes("dense_arch.model").back() : weight.shape()[1],
                         .feature_names = {key},
                         .data_type = is_bytes ? *format : format_of(weight.dtype())});
    }
    return jagrec::EmbeddingBagCollection<B>::deferred(std::move(configs), {}, backend);
  }

  jagrec::DLRMConfig config() const {
    std::vector<jagrec::Index> top = layer_sizes("over_arch.model.0");
    top.push_back(1);
    return {jagrec::criteo_dense_features, layer_sizes("dense_arch.model"), std::move(top)};
  }

  jagrec::CrossNetOptions cross_net() const {
    jagrec::CrossNetOptions cross{.low_rank = matrix(cross_layer(0)).shape()[0]};
    while (has(cross_layer(cross.num_layers))) ++cross.num_layers;
    return cross;
  }

  /// Throws, naming the tensor, if one is missing, left over, of the wrong shape or not finite.
  template <class Net, class B>
  void load_into(Net& net, const B& backend, std::optional<jagrec::RowLayout> layout) const {
    jagrec::load_state_dict(net, tensors_, {.prefix = prefix_, .backend = backend, .assign = true, .layout = layout});
    for (const auto& [name, tensor] : tensors_) {
      if (name.starts_with(prefix_) && !is_finite(tensor)) {
        throw std::runtime_error(name + ": expected finite weights, got a NaN or an infinity");
      }
    }
  }

 private:
  static constexpr std::string_view bags = "sparse_arch.embedding_bag_collection.embedding_bags.";

  static std::string cross_layer(jagrec::Index layer) {
    return "inter_arch.crossnet.V_kernels." + std::to_string(layer);
  }

  static jagrec::DataType format_of(jagrec::DType dtype) {
    if (dtype == jagrec::DType::float16) return jagrec::DataType::fp16;
    return dtype == jagrec::DType::bfloat16 ? jagrec::DataType::bf16 : jagrec::DataType::fp32;
  }

  template <class T>
  static bool all_finite(const jagrec::AnyTensor<>& tensor) {
    if (tensor.dtype() != jagrec::dtype_of<T>) return true;
    const T* const first = tensor.as<T>().data();
    return std::all_of(first, first + tensor.numel(),
                       [](T number) { return std::isfinite(static_cast<double>(number)); });
  }

  static bool is_finite(const jagrec::AnyTensor<>& tensor) {
    return all_finite<float>(tensor) && all_finite<double>(tensor) && all_finite<jagrec::Float16>(tensor) &&
           all_finite<jagrec::BFloat16>(tensor);
  }

  bool has(const std::string& path) const { return tensors_.contains(prefix_ + path); }

  const jagrec::AnyTensor<>& matrix(const std::string& path) const {
    if (!has(path)) throw std::runtime_error(prefix_ + path + ": expected this tensor, got a state dict without it");
    const jagrec::AnyTensor<>& tensor = tensors_[prefix_ + path];
    if (tensor.rank() != 2 || tensor.numel() == 0) {
      throw std::runtime_error(prefix_ + path + ": expected a matrix of at least one element");
    }
    return tensor;
  }

  std::vector<jagrec::Index> layer_sizes(const std::string& mlp) const {
    std::vector<jagrec::Index> sizes;
    const auto next_layer = [&] { return mlp + "._mlp." + std::to_string(sizes.size()) + "._linear."; };
    while (sizes.empty() || has(next_layer() + "weight") || has(next_layer() + "bias"))
      sizes.push_back(matrix(next_layer() + "weight").shape()[0]);
    return sizes;
  }

  jagrec::Dict<jagrec::AnyTensor<>> tensors_;
  std::string prefix_;
};

}  // namespace dlrm
