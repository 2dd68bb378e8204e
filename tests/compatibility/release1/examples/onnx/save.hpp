#pragma once

#include <onnx/onnx_pb.h>

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <jagrec/core/dict.hpp>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>

#include "examples/onnx/element_types.hpp"
#include "examples/onnx/pending_file.hpp"

namespace examples {

using Weights = jagrec::Dict<jagrec::AnyTensor<>>;

enum class WeightPlace : std::uint8_t { inside_if_small, beside };

/// Where the weights go that are not inside the model at `path`.
inline std::filesystem::path data_path(const std::filesystem::path& path) { return path.string() + ".data"; }

/// A file of ONNX's external data: the tensors' bytes, each at the start of a page so that a runtime can map it.
class DataFile {
 public:
  explicit DataFile(const std::filesystem::path& path) : file_(path), location_(path.filename()) {}

  /// Appends `bytes`, and makes `tensor` refer to them.
  void add(onnx::TensorProto& tensor, std::string_view bytes) {
    const auto describe = [&](const char* key, const std::string& value) {
      onnx::StringStringEntryProto& entry = *tensor.add_external_data();
      entry.set_key(key);
      entry.set_value(value);
    };
    append(std::string((page - size_ % page) % page, '\0'));
    tensor.set_data_location(onnx::TensorProto::EXTERNAL);
    describe("location", location_);
    describe("offset", std::to_string(size_));
    describe("length", std::to_string(bytes.size()));
    append(bytes);
  }

  void commit() { file_.commit(); }

 private:
  static constexpr std::size_t page = 4096;

  void append(std::string_view bytes) {
    file_.write(bytes);
    size_ += bytes.size();
  }

  PendingFile file_;
  std::string location_;
  std::size_t size_ = 0;
};

/// Writes `model` with `weights` as its initializers. They go to `data_path(path)` if `place` says so or they exceed
/// 1 GiB, since a protobuf message must be under 2 GiB. If writing fails, the files that were there are unchanged.
inline void save(onnx::ModelProto model, const Weights& weights, const std::filesystem::path& path, WeightPlace place) {
  constexpr jagrec::Index most_bytes_inside = jagrec::Index{1} << 30;
  jagrec::Index total_bytes = 0;
  for (const jagrec::AnyTensor<>& weight : weights.values()) total_bytes += weight.type().bytes();

  PendingFile file(path);
  std::optional<DataFile> data;
  if (place == WeightPlace::beside || total_bytes > most_bytes_inside) data.emplace(data_path(path));
  for (const auto& [name, weight] : weights) {
    const ElementType& element = element_type(weight.dtype());
    const std::string_view bytes(static_cast<const char*>(element.data(weight)), weight.type().bytes());
    onnx::TensorProto& tensor = *model.mutable_graph()->add_initializer();
    tensor.set_name(name);
    tensor.set_data_type(element.onnx);
    for (const jagrec::Index size : weight.shape()) tensor.add_dims(size);
    if (data && !bytes.empty()) {
      data->add(tensor, bytes);
    } else {
      tensor.set_raw_data(std::string(bytes));
    }
  }

  std::string message;
  if (!model.SerializeToString(&message)) throw std::runtime_error(path.string() + ": the graph exceeds 2 GiB");
  file.write(message);
  if (data) data->commit();
  file.commit();
}

}  // namespace examples
