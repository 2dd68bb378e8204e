#pragma once

#include <algorithm>
#include <cstddef>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "jagrec/formats/torchrec_rows.hpp"
#include "jagrec/io/pieces.hpp"
#include "jagrec/io/safetensors.hpp"
#include "jagrec/ops/embedding_config.hpp"

namespace jagrec {

struct WriteStateDictOptions {
  /// Whether the file is for a model that TorchRec has quantized, whose modules hold fp16 and fp32 tables as bytes too,
  /// and name a feature-processed collection's tensors differently. Tables of int8 and int4 are always written for one.
  bool for_quantized_modules = false;
};

namespace detail {

/// Lists the tables that are not stored as jagrec holds them. Every state dict with bytes in it has this entry, but for
/// those of the first release, whose quantized rows are in jagrec's layout.
inline constexpr std::string_view tables_entry = "jagrec.tables";

/// With a format that TorchRec has, the rows are in its layout. Any others are in jagrec's and get a third dimension,
/// of 1, since TorchRec would take them for its own if they had its shape.
struct WrittenTable {
  std::string name{};
  DataType data_type = DataType::fp32;
  Index embedding_dim = 0;  // May be WeightInfo::unknown_width.
  JAGREC_FIELDS(name, data_type, embedding_dim)

  bool is_in_torchrec_layout() const { return embedding_dim > 0 && torchrec_has(data_type); }
};

/// What TorchRec's quantized FeatureProcessedEmbeddingBagCollection calls a tensor. Other names stay as they are.
inline std::string quantized_module_name(const std::string& path) {
  std::string name = '.' + path;
  const auto rename = [&](std::string_view from, std::string_view to) {
    if (const std::size_t place = name.rfind(from); place != std::string::npos) name.replace(place, from.size(), to);
  };
  rename("._embedding_bag_collection.embedding_bags.", ".embedding_bags.");
  rename("._feature_processors.", ".feature_processor.");
  return name.substr(1);
}

/// One tensor of a state dict, as its file will have it.
template <Eager B>
class TensorToWrite {
 public:
  TensorToWrite(const std::string& path, const AnyTensor<B>& tensor, const WriteStateDictOptions& options)
      : name_(options.for_quantized_modules ? quantized_module_name(path) : path), tensor_(tensor) {
    const WeightInfo* const known = table_info_of(tensor);
    const WeightInfo* const info = state_of(tensor).parameter.info.get();
    if (known != nullptr && options.for_quantized_modules && !torchrec_has(known->format())) {
      fail(path, "expected a table in a format of torchrec.quant, which are fp32, fp16, int8 and int4, got ",
           known->format());
    }
    const bool is_unknown = info != nullptr && info->width() == WeightInfo::unknown_width && tensor.rank() == 2;
    if (is_unknown || (known != nullptr && (options.for_quantized_modules || is_quantized(known->format())))) {
      table_ = WrittenTable{name_, info->format(), info->width()};
    }
  }

  const std::string& name() const { return name_; }
  const std::optional<WrittenTable>& table() const { return table_; }

  TensorType type() const {
    if (!table_) return tensor_.type();
    if (!table_->is_in_torchrec_layout()) return {DType::uint8, {tensor_.size(0), 1, tensor_.size(1)}};
    return {DType::uint8, {tensor_.size(0), torchrec_row_bytes(table_->data_type, table_->embedding_dim)}};
  }

  void write(WriteBytes write_bytes) const {
    if (!table_ || !table_->is_in_torchrec_layout()) return write_elements(name_, tensor_, write_bytes);
    const Index our_pitch = bytes_per_row(tensor_.type());
    const Index their_pitch = bytes_per_row(type());
    write_elements(name_, tensor_, [&](const void* ours, Index /*bytes*/) {
      for_each_piece(tensor_.size(0), their_pitch, [&](Index first, Index count) {
        std::vector<std::byte> theirs(count * their_pitch);
        for (Index i = 0; i < count; ++i) {
          row_to_torchrec(table_->data_type, table_->embedding_dim,
                          static_cast<const std::byte*>(ours) + (first + i) * our_pitch, &theirs[i * their_pitch]);
        }
        write_bytes(theirs.data(), std::ssize(theirs));
      });
    });
  }

 private:
  std::string name_;
  AnyTensor<B> tensor_;
  std::optional<WrittenTable> table_;
};

}  // namespace detail

/// Writes `state_dict(model)` as a file that Python reads with `safetensors.torch.load_file`, and that has only what
/// TorchRec's `load_state_dict` expects: no counts of bad ids, and quantized rows in its layout. It appears whole or
/// not at all.
template <Eager B>
void write_state_dict(const Dict<AnyTensor<B>>& tensors, const std::filesystem::path& path,
                      const WriteStateDictOptions& options = {}) try {
  std::vector<detail::TensorToWrite<B>> written;
  for (const auto& [name, tensor] : tensors) {
    if (!detail::is_counter(name)) written.emplace_back(name, tensor, options);
  }
  // With the widest elements first, every tensor is aligned without padding.
  std::ranges::stable_sort(written, std::greater(), [](const auto& tensor) { return size_of(tensor.type().dtype); });

  std::vector<std::string> names;
  std::vector<TensorType> types;
  std::vector<detail::WrittenTable> tables;
  for (const detail::TensorToWrite<B>& tensor : written) {
    names.push_back(tensor.name());
    types.push_back(tensor.type());
    if (tensor.table()) tables.push_back(*tensor.table());
  }
  Dict<std::string> metadata{{"format", "pt"}};
  if (!types.empty() && types.back().dtype == DType::uint8) {
    metadata = {{"format", "pt"},
                {std::string(detail::tables_entry), detail::write_json(detail::to_attribute(tables))}};
  }
  detail::write_safetensors({std::move(names), std::move(types)}, metadata, detail::Contents::plain, path,
                            [&](Index i, detail::WriteBytes write) { written[i].write(write); });
} catch (const Error& error) {
  detail::fail(detail::kind_in_file(error), "write_state_dict", path.string(), ": ", error.what());
}

}  // namespace jagrec
